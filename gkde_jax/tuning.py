"""Chooses the bandwidth matrix and the temperature from the model's own state, with no stored samples.

A quarter of the anchors are held out. An anchor is a mean, so it is easier than a sample: adding a residual
of its class makes a realistic probe. The held-out anchors and the residuals are both taken out of the
covariance first, or the least shrinkage would always look best.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.numerics import Array
from continual_jax.numerics.batching import bucket, pad_rows
from continual_jax.numerics.linalg import dot_products, matmul, squared_distances
from gkde_jax.anchors import Residuals
from gkde_jax.config import PoolConfig
from gkde_jax.pooled import AnchorTable, class_rarity, class_scores, fit_metric, fit_weights, unit_rows

# The probes are few, so a shrinkage must make this much fewer errors than the first in order to replace it.
_SHRINKAGE_MARGINS = {0.3: 0.0, 0.8: 0.02, 0.99: 0.02, 0.003: 0.04}
# The mistakes have one valley, so an extreme is tried only if its neighbour leads.
_TRIED_AFTER = {0.99: 0.8, 0.003: 0.3}
_SHARPNESSES = (1.0, 2.0)
_BALANCES = (0.25, 0.5, 0.0)
_TEMPERATURES = np.geomspace(0.25, 64, 25, dtype=np.float32)
# Mixing thins the tails of the noise, so real samples are wrong at these odds relative to the probes.
_REAL_ODDS = 1.3
_MAX_ANCHORS = 1536
_MAX_HELD = 512
_PROBES = 3072


class Choice(NamedTuple):
    shrinkage: float
    sharpness: float
    balance: float
    temperature: float


class _Probes(NamedTuple):
    """Probe i is `anchors[rows[i]] + signs[i] × residuals[noise[i]]`."""

    anchors: Array
    residuals: Array
    rows: Array
    noise: Array
    signs: Array


def choose(
    table: AnchorTable,
    scatter: Array,
    scale: np.ndarray,
    residuals: list[Residuals],
    num_classes: int,
    config: PoolConfig,
) -> Choice:
    """Tries each candidate that `config` leaves open, and returns the one with the fewest errors."""
    margins = _SHRINKAGE_MARGINS if config.shrinkage is None else {config.shrinkage: 0.0}
    shrinkages = list(margins)
    sharpnesses = _SHARPNESSES if config.sharpness is None else (config.sharpness,)
    balances = _BALANCES if config.balance is None else (config.balance,)
    rng = np.random.default_rng(0)
    kept, held = _split(table, rng)
    if len(held) < 4:
        return Choice(shrinkages[0], sharpnesses[0], balances[0], 6.0)

    points, counts, groups, means, labels = map(np.asarray, table)
    # A class's share of the probes is the root of its size, so that a rare one has its say.
    shares = np.sqrt(np.bincount(labels, counts))[labels[held]] / np.bincount(labels[held])[labels[held]]
    rows = np.searchsorted(shares.cumsum(), (np.arange(_PROBES) + 0.5) / _PROBES * shares.sum())
    noises, noise = _draw_noise(residuals, groups[held][rows], rng)
    signs = rng.choice(np.array([-1, 1], np.float32), (_PROBES, 1))
    padded = [pad_rows(a, bucket(len(a), 384)) for a in (points[held], noises)]
    probes = _Probes(padded[0], padded[1], rows, noise, signs)
    offsets = (points[held] - means[groups[held]]) * np.sqrt(counts[held, None])
    removed = np.concatenate([offsets, noises])
    covariance = _without(scatter, pad_rows(removed, bucket(len(removed), 768)))

    size = bucket(len(kept), 384)
    points, counts, groups, kept_labels = (pad_rows(a[kept], size) for a in (points, counts, groups, labels))
    subset = AnchorTable(points, counts, groups, means, kept_labels)
    rarity = class_rarity(subset, num_classes)
    truth = labels[held][rows]
    trials: list[tuple[float, float, float, float, jax.Array]] = []
    for shrinkage in shrinkages:
        if trials and not _worth_trying(shrinkage, min(trials, key=lambda trial: trial[0])[:2]):
            continue
        distances, probe_distances = _distances(covariance, scale, shrinkage, subset, probes)
        for sharpness in sharpnesses:
            weights = fit_weights(distances, counts, kept_labels, num_classes, sharpness, config.ridge)
            scores = class_scores(probe_distances, counts, weights, sharpness)
            mistakes = np.asarray(
                _mistakes(scores, truth, np.stack([rarity**b * (rarity > 0) for b in balances]))
            )
            # Half a standard error keeps chance from deciding when mistakes are rare.
            handicap = margins[shrinkage] * mistakes + (margins[shrinkage] > 0) * (1 + np.sqrt(mistakes)) / 2
            trials += [
                (cost, shrinkage, sharpness, b, scores)
                for cost, b in zip(mistakes + handicap, balances, strict=True)
            ]

    _, shrinkage, sharpness, balance, scores = min(trials, key=lambda trial: trial[0])
    return Choice(
        shrinkage, sharpness, balance, float(_temperature(scores, truth, rarity**balance * (rarity > 0)))
    )


def _worth_trying(shrinkage: float, best: tuple[float, float]) -> bool:
    """Each shrinkage costs a factorisation, so those that the best so far rules out are passed over."""
    mistakes, leader = best
    # So few mistakes can all come from one anchor, and cannot tell the candidates apart.
    return mistakes > _PROBES / _MAX_HELD and _TRIED_AFTER.get(shrinkage, leader) == leader


def _split(table: AnchorTable, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The rows to fit on and the rows to hold out. Every group keeps at least three quarters."""
    groups = np.asarray(table.groups)[np.asarray(table.counts) > 0]
    rank = np.arange(len(groups)) - np.searchsorted(groups, groups)
    kept, held = np.flatnonzero(rank % 4 != 3), np.flatnonzero(rank % 4 == 3)
    if len(kept) > _MAX_ANCHORS:
        kept = kept[np.linspace(0, len(kept) - 1, _MAX_ANCHORS).astype(int)]
    held = held[np.isin(groups[held], groups[kept])]
    return kept, rng.permutation(held)[:_MAX_HELD]


def _draw_noise(
    residuals: list[Residuals], groups: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns some residuals, and for each probe the row of one that comes from its own group."""
    probed, places = np.unique(groups, return_inverse=True)
    share = _MAX_HELD // len(probed) + 1
    blocks = [
        (sums / np.sqrt(np.maximum(terms, 1), dtype=np.float32)[:, None])[:share]
        for sums, terms in (residuals[g] for g in probed)
    ]
    sizes = np.array([len(block) for block in blocks])
    return np.concatenate(blocks), (sizes.cumsum() - sizes)[places] + rng.integers(sizes[places])


@jax.jit
def _without(scatter: jax.Array, rows: jax.Array) -> jax.Array:
    return scatter - matmul(rows.T, rows)


@jax.jit
def _distances(
    covariance: jax.Array, scale: jax.Array, shrinkage: float, table: AnchorTable, probes: _Probes
) -> tuple[jax.Array, jax.Array]:
    metric, anchors = fit_metric(covariance, scale, shrinkage, table)
    # The terms left out here are the same for all of a probe's distances, and cancel in the scores.
    held, noise = metric.whiten(probes.anchors), metric._replace(centre=0).whiten(probes.residuals)
    to_held, shifts = squared_distances(held, anchors), -2 * dot_products(noise, anchors)
    return squared_distances(anchors, anchors), to_held[probes.rows] + probes.signs * shifts[probes.noise]


@jax.jit
def _mistakes(scores: jax.Array, labels: jax.Array, boosts: jax.Array) -> jax.Array:
    """The number of wrong predictions under each row of class `boosts`. A boost of 0 rules a class out."""
    predictions = jnp.where(boosts[:, None] > 0, scores * boosts[:, None], -jnp.inf).argmax(2)
    return ((predictions != labels) | jnp.isnan(scores).any(1)).sum(1)


@jax.jit
def _temperature(scores: jax.Array, labels: jax.Array, boost: jax.Array) -> jax.Array:
    """The factor on the scores at which the mean confidence equals the accuracy."""
    wrong = _mistakes(scores, labels, boost[None])[0] + 1
    accuracy = 1 / (1 + _REAL_ODDS * wrong / (len(labels) + 2 - wrong))
    scores = jnp.where(boost > 0, unit_rows(scores * boost), -jnp.inf)
    confidence = jax.lax.map(lambda t: jax.nn.softmax(t * scores).max(1).mean(), _TEMPERATURES)
    return jnp.interp(accuracy, confidence, _TEMPERATURES)
