"""Chooses the bandwidth matrix and the temperature from the summary alone, with no stored samples.

A quarter of the anchors are held out. An anchor is a mean, so it is easier than a sample: adding a residual
of its group makes a realistic probe. The held-out anchors and the residuals are both taken out of the
scatter first, or the least shrinkage would always look best.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.numerics.batching import pad_rows
from continual_jax.numerics.linalg import dot_products, matmul, squared_distances
from gkde_jax.config import PoolConfig
from gkde_jax.ridge import residuals
from gkde_jax.ridge.metric import Metric, fit_metric
from gkde_jax.ridge.regression import Selection, anchor_norms, class_scores, fit_weights, unit_rows
from gkde_jax.ridge.summary import Summary

# The candidates and margins were chosen on validation data. The first of each list is the fallback.
# Probes are few, so a shrinkage replaces the first only if it makes this share fewer errors.
_SHRINKAGE_MARGINS = {0.3: 0.0, 0.8: 0.02, 0.99: 0.02, 0.003: 0.04}
# The error is unimodal in the shrinkage, so an extreme is tried only if its neighbour is the best so far.
_TRIED_AFTER = {0.99: 0.8, 0.003: 0.3}
_SHARPNESSES = (1.0, 2.0)
_BALANCES = (0.25, 0.5, 0.0)
_TEMPERATURES = 0.25, 64.0
# With too few anchors to search: a clear winner among ten classes then gets about 98%.
_FALLBACK_TEMPERATURE = 6.0
# Mixing thins the tails of the noise. On validation data, samples' odds of error were this times the probes'.
_REAL_ODDS = 1.3
# These bound the search's cost at about that of the final fit.
_MAX_KEPT, _MAX_HELD, _PROBES = 1536, 512, 3072


class Choice(NamedTuple):
    shrinkage: float
    sharpness: float
    balance: float
    temperature: float


class _Probes(NamedTuple):
    """Probe i is held-out anchor `rows[i]`, plus `signs[i]` times the residual in `slots[noise[i]]`."""

    held: Selection
    slots: np.ndarray  # Padded with -1.
    rows: np.ndarray
    noise: np.ndarray
    signs: np.ndarray


def choose(summary: Summary, anchors: Selection, config: PoolConfig) -> Choice:
    """Tries each candidate that `config` leaves open, and returns the one with the fewest errors."""
    margins = _SHRINKAGE_MARGINS if config.shrinkage is None else {config.shrinkage: 0.0}
    sharpnesses = _SHARPNESSES if config.sharpness is None else (config.sharpness,)
    balances = _BALANCES if config.balance is None else (config.balance,)
    best, rng = (
        Choice(next(iter(margins)), sharpnesses[0], balances[0], _FALLBACK_TEMPERATURE),
        np.random.default_rng(0),
    )
    kept, held = _split(anchors.groups, rng)
    if len(held) < 4:
        return best

    # A class gets probes in proportion to the root of its weight: between plain and balanced accuracy.
    truth = anchors.columns[held]
    shares = np.sqrt(np.bincount(anchors.columns, anchors.mass))[truth] / np.bincount(truth)[truth]
    rows = np.searchsorted(shares.cumsum(), (np.arange(_PROBES) + 0.5) / _PROBES * shares.sum())
    noise = residuals.draw(jax.device_get(summary.residuals.mass), anchors.groups[held][rows], _MAX_HELD, rng)
    slots, noise = np.unique(noise, return_inverse=True)
    signs = rng.choice(np.array([-1, 1], np.float32), (_PROBES, 1))
    subset, truth = anchors.take(kept), truth[rows]
    boosts = [subset.rarity() ** balance * (subset.rarity() > 0) for balance in balances]
    probes, mass = jax.device_put(
        (_Probes(anchors.take(held), pad_rows(slots, _MAX_HELD, -1), rows, noise, signs), subset.mass)
    )
    scatter, least, winner = _scatter_without(summary, probes.held, probes.slots), np.inf, (0, 0, 0)

    for shrinkage, margin in margins.items():
        # With so few errors, all may come from one anchor, and cannot tell candidates apart.
        if least <= _PROBES / _MAX_HELD or (margin and _TRIED_AFTER.get(shrinkage, best[0]) != best[0]):
            continue
        metric, whitened, spread = fit_metric(summary, scatter, shrinkage, subset)
        among, distances = _probe_distances(summary, metric, whitened, mass, probes)
        for sharpness in sharpnesses:
            weights = fit_weights(among, subset, sharpness / spread, config.ridge)
            scores = jax.device_get(
                _scores(distances, weights, jax.device_put(np.float32(sharpness / spread)))
            )
            for balance, boost in zip(balances, boosts, strict=True):
                # A boost of 0 rules a class out.
                errors = (np.where(boost > 0, scores * boost, -np.inf).argmax(1) != truth).sum()
                # Half a standard error keeps chance from deciding when errors are rare.
                cost = (1 + margin) * errors + (margin > 0) * (1 + np.sqrt(errors)) / 2
                if cost < least and np.isfinite(scores).all():
                    least, best, winner = (
                        cost,
                        Choice(shrinkage, sharpness, balance, best.temperature),
                        (scores, boost, errors),
                    )
    return best._replace(temperature=_temperature(*winner)) if least < np.inf else best


def _split(groups: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The rows to fit on and the rows to hold out, given their sorted groups."""
    rank = np.arange(len(groups)) - np.searchsorted(groups, groups)
    kept, held = np.flatnonzero(rank % 4 != 3), np.flatnonzero(rank % 4 == 3)
    if len(kept) > _MAX_KEPT:
        kept = kept[np.linspace(0, len(kept) - 1, _MAX_KEPT).astype(int)]
    return kept, rng.permutation(held[np.isin(groups[held], groups[kept])])[:_MAX_HELD]


def _over_root(sums: jax.Array, squares: jax.Array, slots: Any) -> jax.Array:
    return (
        sums[slots]
        * jnp.where((slots >= 0) & (squares[slots] > 0), jax.lax.rsqrt(squares[slots]), 0)[:, None]
    )


@jax.jit
def _scatter_without(summary: Summary, held: Selection, slots: jax.Array) -> jax.Array:
    offsets = (summary.anchors.points[held.rows] - summary.groups.means[held.groups]) * held.mass[
        :, None
    ] ** 0.5
    rows = jnp.concatenate([offsets, _over_root(summary.residuals.sums, summary.residuals.mass, slots)])
    return summary.scatter - matmul(rows.T, rows)


@jax.jit
def _probe_distances(
    summary: Summary, metric: Metric, anchors: jax.Array, mass: jax.Array, probes: _Probes
) -> tuple:
    """Squared distances among the anchors, and from the probes to them, less a constant a probe."""
    held = metric.whiten(summary.anchors.points[probes.held.rows])
    noise = metric.whiten_offsets(
        _over_root(summary.residuals.sums, summary.residuals.variance, probes.slots)
    )
    products = (
        dot_products(held, anchors)[probes.rows] + probes.signs * dot_products(noise, anchors)[probes.noise]
    )
    return squared_distances(anchors, anchors), anchor_norms(anchors, mass) - 2 * products


_scores = jax.jit(class_scores)


def _temperature(scores: Any, boost: Any, errors: int) -> float:
    """The factor on the scores at which the mean confidence equals the accuracy, by bisection."""
    accuracy = 1 / (1 + _REAL_ODDS * (errors + 1) / (_PROBES + 1 - errors))  # Laplace's rule of succession.
    scores, (low, high) = unit_rows((scores * boost)[:, boost > 0]), _TEMPERATURES
    gaps = scores - scores.max(1, keepdims=True)
    while high > 1.01 * low:
        middle = (low * high) ** 0.5
        low, high = (middle, high) if (1 / np.exp(middle * gaps).sum(1)).mean() < accuracy else (low, middle)
    return low
