"""Sets the confidence so that, on left-out samples, it matches the accuracy."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit, logit

from continual_jax.compiling import quick_jit
from continual_jax.numerics import Array
from continual_jax.numerics.linalg import row_argmin
from gkde_jax.ridge.confidence import Confidence, link
from gkde_jax.ridge.leave_one_out import Draws, LeftOut, draw, left_out
from gkde_jax.ridge.metric import Noise
from gkde_jax.ridge.predictor import RidgePredictor
from gkde_jax.ridge.regression import Selection
from gkde_jax.ridge.summary import Summary

_TEMPERATURES = np.r_[0.01, 0.05, 0.1, 0.2, np.geomspace(0.3, 16, 32)]
# The least is not 0, so that no class is ever ruled out.
_DOUBTS = np.array([1e-5, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3])
# Few samples give a noisy accuracy, and few a class a biased one. So its log-odds are averaged with those
# at the usual temperature. They count as much with this many samples in all, or with this many a class.
# The bias fades with more classes: with this many it has halved.
_FEW_SAMPLES, _FEW_A_CLASS, _MANY_CLASSES = 5, 8, 10
# A mixture of residuals has thin tails, so it makes too few errors. Their odds rise by this, times `thinned`,
# times the log of the classes.
_THIN_TAILS = 0.25
# A class that lacks a sample makes too many. Their odds fall by this times the share of it that is left out.
# Its mean's error adds up over the features, so with fewer than this many they fall less.
_HANDICAP, _MANY_FEATURES = 4, 48
# The Gaussian residuals of small classes are all alike, so their familiarities are spread out by this share.
_ALIKE = 0.35
# The reach is this times the greater of two distances: a remote sample's to any anchor, and a typical one's
# to its class's mean.
_REACH, _REMOTE = 2.0, 0.98
# With this many samples it is doubled, because new ones pass the columns' ranges, which set the distances.
_TOO_FEW_FOR_RANGES = 64


class _Trial(NamedTuple):
    """How the left-out samples fared."""

    sure: Any  # [T,N], their confidence at each temperature, without any doubt.
    unsure: Any  # [N], and in pure doubt.
    right: Any  # [N]
    samples: LeftOut


def calibrated(
    summary: Summary,
    anchors: Selection,
    fitted: RidgePredictor,
    factor: jax.Array,
    ridge: Array,
    noise: Noise,
) -> RidgePredictor:
    """The predictor with its `confidence`, and the familiarity that `known_samples` have."""
    peaks, sketch_mass, typical, laplace = jax.device_get(
        (summary.anchors.peak, summary.residuals.mass, noise.typical, fitted.laplace)
    )
    counts = np.divide(anchors.mass, peaks[anchors.rows], where=anchors.mass > 0, out=0 * anchors.mass)
    sizes = np.bincount(anchors.columns, counts)
    draws = draw(anchors, sizes[anchors.columns], sketch_mass)
    inputs = jax.device_put((anchors, draws))
    trial = jax.device_get(_tried(summary, fitted, factor, ridge, noise, *inputs))
    # A class's only sample cannot be told without it.
    own_sizes = sizes[anchors.columns[draws.places]]
    fair = own_sizes > 1.01
    temperature, doubt = _usual_temperature(sizes), _DOUBTS[0]
    if fair.any() and len(sizes) > 1:
        lost = np.mean((~draws.in_place / own_sizes)[fair])
        handicap = _HANDICAP * lost * min(1, len(fitted.centre) / _MANY_FEATURES)
        temperature, doubt = _matched(trial, fair, sizes, handicap)
    nearest, familiarity = trial.samples.nearest, trial.samples.familiarity
    remote = np.quantile(nearest, _REMOTE) if nearest.max() < 1e29 else 0
    reach = _REACH * max(remote, typical ** (0.5 if laplace else 1)) or 1e30
    reach *= 1 + _TOO_FEW_FOR_RANGES / sizes.sum()
    known = np.sort(familiarity[fair] if fair.any() else familiarity)
    known += (known - np.median(known)) * np.float32(_ALIKE * np.mean(sketch_mass[draws.slots] == 0))
    numbers = map(np.float32, (temperature, doubt, reach, 0))
    return fitted.replace(confidence=jax.device_put(Confidence(*numbers)), known_samples=known)


@quick_jit
def _tried(
    summary: Summary,
    fitted: RidgePredictor,
    factor: jax.Array,
    ridge: Array,
    noise: Noise,
    anchors: Selection,
    draws: Draws,
) -> _Trial:
    samples, known = left_out(summary, anchors, fitted, factor, ridge, noise, draws), fitted.boost > 0

    logits = link(samples.scores)
    gaps = logits - logits.max(1, where=known, initial=-1e30, keepdims=True)

    def top(temperature: jax.Array) -> jax.Array:
        return 1 / jnp.exp(jnp.where(known, temperature * gaps, -1e30)).sum(1)

    sure = jax.lax.map(top, _TEMPERATURES.astype(np.float32))
    unsure = Confidence(1, 1, None).probabilities(samples.scores, known).max(1)
    right = row_argmin(jnp.where(known, -samples.scores, jnp.inf)) == anchors.columns[draws.places]
    return _Trial(sure, unsure, right, samples._replace(scores=samples.scores[:0]))


def _usual_temperature(sizes: np.ndarray) -> float:
    """The best on validation data grew with the log of the classes. With one sample a class, it errs low."""
    one_shot = 0.45 * math.log(len(sizes) / 2)
    return max((0.6 + 0.65 * math.log(len(sizes))) * (1 - 0.8 / sizes.mean() ** 2), one_shot)


def _matched(trial: _Trial, fair: np.ndarray, sizes: np.ndarray, handicap: float) -> tuple[float, float]:
    """For each doubt, the temperature at which confidence meets accuracy. Returns the likeliest pair."""
    sure, unsure, right = (figures[..., fair] for figures in trial[:3])
    samples, logs = sizes.sum(), np.log(_TEMPERATURES)
    means = sure.mean(1, np.float64)
    bias = min(1, (_FEW_A_CLASS / sizes.mean()) ** 2) / (1 + len(sizes) / _MANY_CLASSES)
    weight = _FEW_SAMPLES / samples + bias
    usual = np.interp(math.log(_usual_temperature(sizes)), logs, means)
    # Jeffreys' estimate, so that no run of successes makes it certain.
    evidence = min(samples, len(right))
    accuracy = (right.mean() * evidence + 0.5) / (evidence + 1)
    odds = (1 + _THIN_TAILS * trial.samples.thinned * math.log(len(sizes))) * max(1 - handicap, 0.4)
    accuracy /= accuracy + (1 - accuracy) * odds
    averaged = expit((logit(accuracy) + weight * logit(min(usual, 0.9999))) / (1 + weight))
    wanted = (averaged - _DOUBTS * unsure.mean()) / (1 - _DOUBTS)
    places = np.interp(wanted, np.maximum.accumulate(means), np.arange(len(logs))).clip(0, len(logs) - 1.001)
    low, part = places.astype(int), places[:, None] % 1
    tops = (1 - part) * sure[low] + part * sure[low + 1]
    tops += _DOUBTS[:, None] * (unsure - tops)
    best = np.log(np.where(right, tops, 1 - tops).clip(1e-3)).mean(1).argmax()
    return math.exp(np.interp(places[best], np.arange(len(logs)), logs)), _DOUBTS[best]
