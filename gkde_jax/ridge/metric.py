"""Eq. 2's bandwidth matrix: the pooled within-class covariance, shrunk toward the squared ranges."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.compiling import quick_jit
from continual_jax.numerics import Array
from continual_jax.numerics.linalg import cholesky, matmul, whiten
from gkde_jax.ridge.regression import Selection
from gkde_jax.ridge.summary import Summary

# Squared distances are capped at 100 times this quantile, so that a few wild samples cannot widen the kernel.
_TYPICAL = 0.3
# If classes have no spread, as with one sample each, this share of the anchors' total spread stands in.
_LEAST_SPREAD = 1e-4


class Metric(NamedTuple):
    """Maps features to the space in which the kernel is round."""

    centre: jax.Array
    scale: jax.Array
    factor: jax.Array
    #: The bandwidth matrix is `gain` times the scaled scatter, plus `shrinkage` on its diagonal.
    gain: jax.Array
    shrinkage: jax.Array

    def whiten_offsets(self, offsets: jax.Array) -> jax.Array:
        return whiten(offsets * self.scale, self.factor)

    def whiten(self, x: jax.Array) -> jax.Array:
        return self.whiten_offsets(x - self.centre)


class Noise(NamedTuple):
    """How samples lie about their classes' means, once whitened. Distances are squared."""

    means: Any  # [c,D]
    #: A new sample's mean distance to its group's. The samples in the scatter are nearer, for being in it.
    typical: jax.Array
    #: The distance of those from the true means of their anchors' neighbourhoods.
    within_anchors: jax.Array
    gain: jax.Array

    @property
    def variance(self) -> jax.Array:
        return self.typical / self.means.shape[1] + 1e-30


def measure_noise(
    summary: Summary, metric: Metric, inverse: jax.Array, whitened: jax.Array, anchors: Selection
) -> Noise:
    """`inverse` is that of the metric's factor."""
    (_, mass, peak, _), real = summary.anchors, anchors.mass > 0
    # tr H⁻¹ scatter, without a product of two D × D matrices. Near the ranges alone, that form would cancel.
    total = jnp.where(
        metric.shrinkage < 0.995,
        (len(inverse) - metric.shrinkage * (inverse**2).sum()) / jnp.maximum(metric.gain, 1e-30),
        (jnp.diag(summary.scatter) * metric.scale**2).sum(),
    ) * (jnp.trace(summary.scatter) > 0)
    weight = peak.sum() / jnp.sign(peak).sum()  # Of one sample.
    freedom = mass.sum() - weight * jnp.sign(summary.groups.mass).sum()
    leverage = jnp.minimum(metric.gain * weight * total / jnp.maximum(freedom, weight), 0.97)
    typical = total / jnp.maximum(freedom, weight) / (1 - leverage)

    def means_by(index: Array, count: int) -> jax.Array:
        totals = jax.ops.segment_sum(anchors.mass, index, count)[index]
        return jax.ops.segment_sum(
            jnp.where(real, anchors.mass / totals, 0)[:, None] * whitened, index, count
        )

    offsets = whitened - means_by(anchors.groups, len(anchors.slots))[anchors.groups]
    lost = total * anchors.mass.sum() / mass.sum() - matmul(anchors.mass, (offsets**2).sum(1))
    within_anchors = jnp.maximum(lost, 0) / jnp.maximum(
        (anchors.mass - peak[anchors.rows] * real).sum(), weight
    )
    # With one sample a class, the classes' own spread is all there is to go by.
    typical = jnp.where(typical > 0, typical, (whitened**2).sum() / real.sum())
    return Noise(means_by(anchors.columns, len(anchors.classes)), typical, within_anchors, metric.gain)


def fit_metric(
    summary: Summary, scatter: Array, shrinkage: float, anchors: Selection
) -> tuple[Metric, Array, float]:
    """Returns the metric, the whitened anchors, and their mean squared distance to their group's mean.

    Args:
      summary: holds the anchors.
      scatter: `[D,D]`, any multiple of the within-class covariance. Only its lower triangle is read.
      shrinkage: from 0, the covariance itself, to 1, the squared ranges.
      anchors: the ones to use.
    """
    metric = _metric(summary, scatter, jax.device_put(np.float32(shrinkage)))
    whitened, *squares = _whiten_anchors(summary, metric, jax.device_put(anchors))
    (within, total), real = jax.device_get(squares), anchors.mass > 0
    several = real & (np.bincount(anchors.groups, real)[anchors.groups] > 1)
    return (
        metric,
        whitened,
        max(_capped_mean(within[several]), _LEAST_SPREAD * _capped_mean(total[real])) or 1.0,
    )


@quick_jit
def _metric(summary: Summary, scatter: jax.Array, shrinkage: jax.Array) -> Metric:
    scale, (points, mass, *_) = summary.ranges.scale, summary.anchors
    variance = (jnp.diag(scatter) * scale**2).sum() / jnp.maximum(jnp.sign(scale).sum(), 1)
    gain = jnp.where(variance > 0, (1 - shrinkage) / variance, 0)
    factor = cholesky(
        (scatter * scale[:, None] * scale * gain).at[jnp.diag_indices(len(scale))].add(shrinkage)
    )
    return Metric(matmul(jnp.sign(mass), points) / jnp.sign(mass).sum(), scale, factor, gain, shrinkage)


@quick_jit
def _whiten_anchors(summary: Summary, metric: Metric, selection: Selection) -> tuple:
    points, real = summary.anchors.points[selection.rows], selection.mass > 0
    anchors, means = (
        metric.whiten(points) * real[:, None],
        metric.whiten(summary.groups.means[selection.slots]),
    )
    return anchors, ((anchors - means[selection.groups]) ** 2).sum(1), (anchors**2).sum(1)


def _capped_mean(values: np.ndarray) -> float:
    """A winsorised mean. It is 0 if there are no values."""
    return (
        float(np.minimum(values, 100 * np.quantile(values, _TYPICAL) or np.inf).mean())
        if len(values)
        else 0.0
    )
