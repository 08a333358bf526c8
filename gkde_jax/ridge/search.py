"""Chooses the kernel by coordinate descent on the probes' smoothed errors."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.compiling import quick_jit
from continual_jax.numerics.linalg import unit_rows
from gkde_jax.config import PoolConfig
from gkde_jax.ridge.metric import fit_metric
from gkde_jax.ridge.probes import PROBES_AN_ANCHOR, Probes, make_probes, probe_distances, scatter_without
from gkde_jax.ridge.regression import Selection, kernel_sums, sharpness_of, solve
from gkde_jax.ridge.spheres import fit_spheres
from gkde_jax.ridge.summary import Summary

# Each kernel's ridge for data without noise, and then the ladders to try from there.
_RIDGES: dict[str, Any] = {"gaussian": (0.3, [3.0, 30.0], [0.03]), "laplace": (0.05, [0.7, 7.0])}
# The mean of two samples has half their squared distance to the mean of all.
_SPREAD_OF_PAIRS = 0.5
# With fewer samples a feature, the covariance's small eigenvalues are noise, which the probes do not show.
_SAMPLES_FOR_SHRINKAGE = {0.3: 1, 0.03: 5, 0.003: 5}
# Past this, distances are so alike that a narrower kernel did better on validation data. With many classes
# the probes keep too few anchors of each to show that.
_MANY_FEATURES = 1024
# A candidate must lower the loss by this many standard errors, over the held-out anchors.
_SIGNIFICANT = 1.0
# And by this share, or a third of it further along a ladder.
# The probes flatter the spheres, which need less data than the anchors that are left.
_MARGIN, _SPHERES_MARGIN = 0.03, 0.2
# The loss is an error count, smoothed over this share of the median margin. A log-loss would be swayed by
# wrong labels, and is flat where most probes are wrong.
_SMOOTHING = 0.1


class Choice(NamedTuple):
    """The defaults stand when there is too little data to search. They were chosen on validation data."""

    shrinkage: float = 0.3
    sharpness: float = 1.0
    ridge: float = 0.3
    balance: float = 0.25
    spheres: float = 0.0
    #: The least spread, as a share of the samples' own, for anchors too few to show it.
    least_spread: float = 0.0


class _Trial(NamedTuple):
    choice: Choice
    losses: np.ndarray  # Summed over each held-out anchor's probes.
    errors: int

    def beats(self, other: "_Trial", margin: float) -> bool:
        gains = np.nan_to_num(other.losses, nan=1e9) - self.losses
        least = max(_SIGNIFICANT * gains.std() * len(gains) ** 0.5, margin * self.losses.sum())
        return gains.sum() > least and self.errors < other.errors


def choose(summary: Summary, anchors: Selection, config: PoolConfig) -> Choice:
    """Searches over each setting that `config` leaves open."""
    given = {name: value for name in Choice._fields if (value := getattr(config, name, None)) is not None}
    samples = jax.device_get(summary.groups.mass).sum() / len(summary.scatter)
    sharpness = 2.0 if samples > 2 and len(summary.scatter) > _MANY_FEATURES else 1.0
    start = Choice(0.3 if samples > 2 else 0.8, sharpness, _RIDGES[config.kernel][0])._replace(**given)
    if (probes := make_probes(summary, anchors)) is None:
        return start if "sharpness" in given else start._replace(least_spread=_SPREAD_OF_PAIRS)
    attempt, coarseness = _trials(summary, probes, config.laplace)
    best = attempt(start)

    def descend(name: str, *ladders: Iterable[float], margin: float = _MARGIN) -> None:
        """Follows the first ladder of values that gains, for as long as it does."""
        nonlocal best
        origin = best
        for ladder in ladders if name not in given else ():
            for value in ladder:
                # So few errors may all come from one anchor, and cannot tell candidates apart.
                if best.errors <= PROBES_AN_ANCHOR or value == getattr(origin.choice, name):
                    continue
                trial = attempt(best.choice._replace(**{name: value}))
                if not trial.beats(best, margin if best is origin else margin / 3):
                    break
                best = trial
            if best is not origin:
                return

    # Fine structure shows only at the anchors' own spacing: the loss is flat on the way there.
    if "sharpness" not in given and not config.laplace and (ratio := coarseness(start.shrinkage)) > 8:
        descend("sharpness", [ratio / 8], [ratio])
    # The other settings can stand in for a narrower kernel on the probes, but not on real samples.
    descend("sharpness", [2 * best.choice.sharpness])
    descend("shrinkage", [0.8, 0.99], [s for s, least in _SAMPLES_FOR_SHRINKAGE.items() if samples > least])
    descend("ridge", *_RIDGES[config.kernel][1:])
    descend("sharpness", *(best.choice.sharpness * step ** np.arange(1, 5) for step in (2.0, 0.5)))
    descend("balance", [0.5], [0.0])
    descend("spheres", [2.0, 16.0], margin=_SPHERES_MARGIN)
    return best.choice


def _trials(
    summary: Summary, probes: Probes, laplace: bool
) -> tuple[Callable[[Choice], _Trial], Callable[[float], float]]:
    """A function that tries a choice, and one from a shrinkage to the anchors' spread over their spacing."""
    on_device, held = jax.device_put(probes), probes.held.mass > 0
    scatter = scatter_without(summary, on_device)
    likelihoods = _probe_likelihoods(summary, on_device)

    @functools.cache
    def distances(shrinkage: float) -> tuple[Any, ...]:
        metric, whitened, spread = fit_metric(summary, scatter, shrinkage, probes.kept)
        return *probe_distances(
            summary, metric, whitened, on_device, jax.device_put(np.bool(laplace))
        ), spread

    @functools.cache
    def scores(shrinkage: float, sharpness: float, ridge: float) -> jax.Array:
        among, across, spread = distances(shrinkage)
        return _probe_scores(
            among,
            across,
            on_device.kept,
            jax.device_put(np.array([sharpness_of(sharpness, spread, laplace), ridge], np.float32)),
        )

    def attempt(choice: Choice) -> _Trial:
        settings = jax.device_put((probes.kept.boost(choice.balance), np.float32(choice.spheres)))
        losses, errors = jax.device_get(_judge(scores(*choice[:3]), likelihoods, on_device, *settings))
        return _Trial(choice, losses[held], errors)

    def coarseness(shrinkage: float) -> float:
        among, _, spread = distances(shrinkage)
        real = (probes.kept.mass > 0).sum()
        nearest = np.partition(jax.device_get(among)[: real : 1 + real // 64, :real], 1)[:, 1]
        return spread / max(np.median(nearest), 1e-4 * spread)

    return attempt, coarseness


@quick_jit
def _probe_likelihoods(summary: Summary, probes: Probes) -> jax.Array:
    held, noise = probes.parts(summary)
    return fit_spheres(summary, probes.kept).log_likelihoods(
        held[probes.rows] + probes.signs * noise[probes.noise]
    )


@quick_jit
def _probe_scores(among: jax.Array, across: jax.Array, kept: Selection, kernel: jax.Array) -> jax.Array:
    return kernel_sums(across, solve(among, kept, kernel[0], kernel[1])[1], kernel[0])


@quick_jit
def _judge(
    scores: jax.Array, likelihoods: jax.Array, probes: Probes, boost: jax.Array, weight: float
) -> tuple:
    """Each held-out anchor's smoothed errors, and the count of errors."""
    logits = jnp.where(boost > 0, unit_rows(scores * boost) + weight * likelihoods, -1e30)
    true = probes.truth[:, None] == jnp.arange(len(boost))
    margins = (logits.sum(1, where=true) - jnp.where(true, -1e30, logits).max(1)).clip(-1e3, 1e3)
    losses = jax.nn.sigmoid(-margins / (_SMOOTHING * jnp.median(abs(margins)) + 1e-30))
    losses = jax.ops.segment_sum(losses, probes.rows, len(probes.slots))
    return losses, (~(margins > 0)).sum()
