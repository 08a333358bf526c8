"""Eq. 2's bandwidth matrix: the pooled within-class covariance, shrunk toward the squared ranges."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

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

    def whiten_offsets(self, offsets: jax.Array) -> jax.Array:
        return whiten(offsets * self.scale, self.factor)

    def whiten(self, x: jax.Array) -> jax.Array:
        return self.whiten_offsets(x - self.centre)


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


@jax.jit
def _metric(summary: Summary, scatter: jax.Array, shrinkage: float) -> Metric:
    scale, (points, mass, *_) = summary.ranges.scale, summary.anchors
    variance = (jnp.diag(scatter) * scale**2).sum() / jnp.maximum(jnp.sign(scale).sum(), 1)
    covariance = scatter * scale[:, None] * scale * jnp.where(variance > 0, (1 - shrinkage) / variance, 0)
    factor = cholesky(covariance.at[jnp.diag_indices(len(scale))].add(shrinkage))
    return Metric(matmul(jnp.sign(mass), points) / jnp.sign(mass).sum(), scale, factor)


@jax.jit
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
