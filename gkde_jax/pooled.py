"""One KDE for all tasks: a shared full bandwidth matrix (Eq. 2), and least-squares anchor weights.

The bandwidth matrix is the pooled within-class covariance, shrunk toward the columns' squared ranges.
Class c scores `Σ_i w_ic K_H(z - a_i)`, with `w = (K + ridge / counts)⁻¹ onehot`. As the ridge grows this
becomes the plain prior × density of Eq. 8. A small ridge removes the blur that a wide kernel adds.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular

from continual_jax.devices import replicate, shard
from continual_jax.numerics import Array
from continual_jax.numerics.linalg import matmul

# Kernel values below exp(-30) add nothing, and denormal numbers slow the factorisation down.
_MAX_EXPONENT = 30.0
_MIN_RIDGE = 3e-3


class AnchorTable(NamedTuple):
    """Every anchor in one padded table. Padding has a count of 0."""

    points: Array  # [M,D]
    counts: Array  # [M]
    groups: Array  # [M], indexes `means`.
    means: Array  # [G,D], the mean that each group's scatter was taken about.
    labels: Array  # [M]


class Metric(NamedTuple):
    """Maps features to the space in which the bandwidth matrix is the identity."""

    centre: jax.Array | float
    scale: Array
    factor: jax.Array

    def whiten(self, x: Array) -> jax.Array:
        return solve_triangular(self.factor, ((x - self.centre) * self.scale).T, lower=True).T


class PooledKDE(NamedTuple):
    """A fitted model, whose kernel is `exp(-sharpness × squared distance)` once samples are whitened."""

    centre: jax.Array
    whitening: jax.Array  # [D,D]
    anchors: jax.Array  # [M,D], whitened.
    norms: jax.Array  # [M], the anchors' squared lengths.
    counts: jax.Array  # [M]
    weights: jax.Array  # [M,C]
    sharpness: jax.Array
    temperature: jax.Array


def _capped_mean(values: jax.Array, where: Array) -> jax.Array:
    """A mean that one wild sample cannot dominate. It is 0 if there are no values."""
    cap = 100 * jnp.nanquantile(jnp.where(where, values, jnp.nan), 0.3)
    return jnp.nan_to_num(jnp.mean(jnp.where(cap > 0, jnp.minimum(values, cap), values), where=where))


@jax.jit
def fit_metric(
    covariance: Array, scale: Array, shrinkage: float, table: AnchorTable
) -> tuple[Metric, jax.Array]:
    """Returns the metric and the whitened anchors, whose mean squared distance to their group's mean is 1.

    Args:
      covariance: `[D,D]`, any multiple of the within-class covariance. Only its lower triangle is read.
      scale: `[D]`, one over each column's range, and 0 for a constant column.
      shrinkage: from 0, the covariance itself, to 1, the squared ranges.
      table: the anchors.
    """
    covariance = covariance * scale[:, None] * scale
    variance = jnp.trace(covariance) / jnp.maximum((scale > 0).sum(), 1)
    covariance = jnp.where(variance > 0, covariance / variance, 0)
    shrunk = (1 - shrinkage) * covariance + shrinkage * jnp.eye(len(scale), dtype=covariance.dtype)
    factor = jax.lax.linalg.cholesky(shrunk, symmetrize_input=False)
    real = table.counts > 0
    metric = Metric(jnp.mean(table.points, 0, where=real[:, None]), scale, factor)
    anchors = jnp.where(real[:, None], metric.whiten(table.points), 0)

    several = real & (jnp.zeros(len(table.means), int).at[table.groups].add(real)[table.groups] > 1)
    within = _capped_mean(((anchors - metric.whiten(table.means)[table.groups]) ** 2).sum(1), several)
    spread = jnp.maximum(within, 1e-4 * _capped_mean((anchors**2).sum(1), real))
    unit = jnp.where(spread > 0, jax.lax.rsqrt(spread), 1)
    return metric._replace(scale=scale * unit), anchors * unit


@functools.partial(jax.jit, static_argnames="num_classes")
def fit_weights(
    distances: jax.Array, counts: Array, labels: Array, num_classes: int, sharpness: float, ridge: float
) -> jax.Array:
    """Kernel ridge regression of one-hot labels on the anchors, each weighing as much as its samples."""
    real = counts > 0
    targets = jax.nn.one_hot(labels, num_classes, dtype=jnp.float32)
    kernel = jnp.where(real[:, None] & real, jnp.exp(-jnp.minimum(sharpness * distances, _MAX_EXPONENT)), 0)
    diagonal = jnp.eye(len(counts), dtype=bool)

    def solve(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        floor = state[0]
        matrix = jnp.where(diagonal, 1 + floor + ridge / jnp.where(real, counts, 1), kernel)
        factor = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
        return 10 * floor, cho_solve((factor, True), jnp.where(real[:, None], targets, 0))

    # Rounding can leave a nearly singular kernel matrix indefinite. A higher floor then mends it.
    start = jnp.float32(_MIN_RIDGE), jnp.full(targets.shape, jnp.nan, jnp.float32)
    return jax.lax.while_loop(lambda state: jnp.isnan(state[1]).any() & (state[0] < 1e4), solve, start)[1]


@jax.jit
def class_scores(distances: jax.Array, counts: Array, weights: jax.Array, sharpness: float) -> jax.Array:
    """Weighted kernel sums `[B,C]`, over the nearest anchor's kernel so that they never underflow."""
    distances = jnp.where(counts > 0, distances, jnp.inf)
    return matmul(jnp.exp(-sharpness * (distances - distances.min(1, keepdims=True))), weights)


def unit_rows(scores: jax.Array) -> jax.Array:
    """Scales each sample's scores to length 1, because their size says little about its class."""
    return scores / (jnp.linalg.norm(scores, axis=1, keepdims=True) + 1e-30)


def freeze(
    metric: Metric, anchors: jax.Array, counts: Array, weights: Array, sharpness: float, temperature: float
) -> PooledKDE:
    """Readies a model for scoring. Its anchors, which are in task order, are sharded over the devices."""
    whitening, norms = _whitening_and_norms(metric, anchors)
    shared = replicate((metric.centre, whitening, np.float32(sharpness), np.float32(temperature)), local=True)
    return PooledKDE(*shared[:2], *shard((anchors, norms, counts, weights), local=True), *shared[2:])


@jax.jit
def _whitening_and_norms(metric: Metric, anchors: jax.Array) -> tuple[jax.Array, jax.Array]:
    # A product is quicker than a triangular solve for each batch, above all a small one.
    return solve_triangular(metric.factor, jnp.diag(metric.scale), lower=True), (anchors**2).sum(1)


@jax.jit
def whiten(kde: PooledKDE, x: Array) -> jax.Array:
    """`[B,D]` samples in the space in which the kernel is round."""
    return _whiten_columns(kde, x).T


def _whiten_columns(kde: PooledKDE, x: Array) -> jax.Array:
    # With the samples as columns, the model's matrices are read in place and not repacked at each call.
    return matmul(kde.whitening, jax.lax.optimization_barrier((x - kde.centre).T))


@jax.jit
def pooled_scores(kde: PooledKDE, x: Array) -> tuple[jax.Array, jax.Array]:
    """Returns class logits `[B,C]`, and the log of the KDE over all anchors `[B]`, less its constant."""
    z = _whiten_columns(kde, x)
    products = jax.lax.optimization_barrier(matmul(kde.anchors, z))
    distances = (kde.norms[:, None] - 2 * products).T
    logits = kde.temperature * unit_rows(class_scores(distances, kde.counts, kde.weights, kde.sharpness))
    shares = jnp.log(kde.counts / kde.counts.sum())
    return logits, jax.nn.logsumexp(shares - kde.sharpness * distances, 1) - kde.sharpness * (z * z).sum(0)


def class_rarity(table: AnchorTable, num_classes: int) -> np.ndarray:
    """The mean class size over each class's size, `[C]`, and 0 for a class that has no anchors."""
    totals = np.bincount(table.labels, table.counts, num_classes)
    return np.asarray(np.where(totals > 0, totals[totals > 0].mean() / np.maximum(totals, 1), 0), np.float32)
