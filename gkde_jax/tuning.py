"""Chooses the bandwidth matrix and the temperature from the model's own state, with no stored samples.

A quarter of the anchors are held out. An anchor is a mean, so it is easier than a sample: adding a
residual to it makes a realistic probe. The held-out anchors and the residuals are both taken out of the
covariance first, or the least shrinkage would always look best.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.arrays import Array, bucket, matmul, pad_rows, rows_by_value, squared_distances
from gkde_jax.config import PoolConfig
from gkde_jax.pooled import AnchorTable, class_rarity, class_scores, fit_metric, fit_weights

_SHRINKAGES = (0.6, 0.2, 0.99, 0.003)
_SHARPNESSES = (1.0, 2.0)
_BALANCES = (0.25, 0.5, 0.0)
_TEMPERATURES = np.geomspace(0.25, 64, 49, dtype=np.float32)
# Small samples are noisy, so the first shrinkage stays unless another makes this much fewer errors.
_MARGIN = 0.03
_MAX_ANCHORS = 1536
_PROBES = 1024


class Choice(NamedTuple):
    shrinkage: float
    sharpness: float
    balance: float
    temperature: float


def choose(
    table: AnchorTable,
    scatter: Array,
    scale: np.ndarray,
    residuals: np.ndarray,
    num_classes: int,
    config: PoolConfig,
) -> Choice:
    """Tries each candidate that `config` leaves open, and returns the one with the fewest errors."""
    shrinkages = _SHRINKAGES if config.shrinkage is None else (config.shrinkage,)
    sharpnesses = _SHARPNESSES if config.sharpness is None else (config.sharpness,)
    balances = _BALANCES if config.balance is None else (config.balance,)
    rng = np.random.default_rng(0)
    kept, held = _split(table, rng)
    if len(held) < 4 or not len(residuals):
        return Choice(shrinkages[0], sharpnesses[0], balances[0], 4.0)

    points, counts, groups, means, labels = map(np.asarray, table)
    # Every class gets an equal share of the probes, so that a rare one has its say.
    members = list(rows_by_value(labels[held]).values())
    rows = held[np.stack([np.resize(m, _PROBES // len(members) + 1) for m in members], 1).ravel()[:_PROBES]]
    signs = rng.choice(np.asarray([-1, 1], np.float32), (_PROBES, 1))
    probes = points[rows] + signs * residuals[rng.integers(len(residuals), size=_PROBES)]
    offsets = (points[held] - means[groups[held]]) * np.sqrt(counts[held, None])
    removed = np.concatenate([offsets, residuals])
    covariance = _without(scatter, pad_rows(removed, bucket(len(removed), 256)))

    size = bucket(len(kept), 128)
    points, counts, groups, kept_labels = (pad_rows(a[kept], size) for a in (points, counts, groups, labels))
    subset = AnchorTable(points, counts, groups, means, kept_labels)
    rarity = class_rarity(subset, num_classes)
    trials = []
    for shrinkage in shrinkages:
        distances, probe_distances = _distances(covariance, scale, shrinkage, subset, probes)
        for sharpness in sharpnesses:
            weights = fit_weights(distances, counts, kept_labels, num_classes, sharpness, config.ridge)
            scores = class_scores(probe_distances, counts, weights, sharpness)
            trials += [_judge(scores, labels[rows], rarity, balance) for balance in balances]

    errors, temperatures = np.array(jax.device_get(trials)).T
    errors[len(errors) // len(shrinkages) :] *= 1 + _MARGIN
    best = int(errors.argmin())
    return Choice(
        *list(itertools.product(shrinkages, sharpnesses, balances))[best], float(temperatures[best])
    )


def _split(table: AnchorTable, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The rows to fit on and the rows to hold out. Every group keeps at least three quarters."""
    groups = np.asarray(table.groups)[np.asarray(table.counts) > 0]
    rank = np.arange(len(groups)) - np.searchsorted(groups, groups)
    kept, held = np.flatnonzero(rank % 4 != 3), np.flatnonzero(rank % 4 == 3)
    if len(kept) > _MAX_ANCHORS:
        kept = kept[np.linspace(0, len(kept) - 1, _MAX_ANCHORS).astype(int)]
    held = held[np.isin(groups[held], groups[kept])]
    return kept, rng.permutation(held)[:_PROBES]


@jax.jit
def _without(scatter: jax.Array, rows: jax.Array) -> jax.Array:
    return scatter - matmul(rows.T, rows)


@jax.jit
def _distances(
    covariance: jax.Array, scale: jax.Array, shrinkage: float, table: AnchorTable, probes: jax.Array
) -> tuple[jax.Array, jax.Array]:
    metric, anchors = fit_metric(covariance, scale, shrinkage, table)
    return squared_distances(anchors, anchors), squared_distances(metric.whiten(probes), anchors)


@jax.jit
def _judge(
    scores: jax.Array, labels: jax.Array, rarity: jax.Array, balance: float
) -> tuple[jax.Array, jax.Array]:
    """The error rate, and the temperature at which the mean confidence equals the accuracy."""
    scores = jnp.where(rarity > 0, scores * rarity**balance, -jnp.inf)
    errors = (scores.argmax(1) != labels).sum()
    confidence = jax.lax.map(lambda t: jax.nn.softmax(t * scores).max(1).mean(), _TEMPERATURES)
    accuracy = 1 - (errors + 1) / (len(labels) + 2)
    temperature = jnp.interp(accuracy, confidence, _TEMPERATURES)
    return jnp.where(jnp.isnan(scores).any(), jnp.inf, errors / len(labels)), temperature
