"""Turns a pool's anchors and scatter into a KDE that is ready to score."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from continual_jax.numerics import Array
from continual_jax.numerics.batching import bucket, map_rows, pad_rows
from continual_jax.numerics.linalg import squared_distances
from continual_jax.scores import Scores, class_table
from gkde_jax import pooled
from gkde_jax.anchors import Anchors, Residuals
from gkde_jax.config import PoolConfig
from gkde_jax.tuning import Choice, choose

#: An owner (a task or a component) and a class.
Group = tuple[int, int]


class FittedPool(NamedTuple):
    """The KDE, what was chosen for it, each owner's classes, and a mask of the classes that any has."""

    kde: pooled.PooledKDE
    choice: Choice
    classes: np.ndarray
    known: np.ndarray

    def whiten(self, x: np.ndarray) -> np.ndarray:
        return map_rows(functools.partial(pooled.whiten, self.kde), x)

    def scores(self, x: np.ndarray) -> Scores:
        # Small batches share one shape, and so one compilation and the very same rounding.
        logits, log_density = map_rows(functools.partial(pooled.pooled_scores, self.kde), x, 512, smallest=16)
        logits = np.where(self.known, logits[:, : len(self.known)], -np.inf)
        # A novel sample may lie between known classes, or far from all of them.
        return Scores.from_logits(logits, self.classes, logits.max(1) + log_density / 2)


def fit_pool(
    anchors: dict[Group, Anchors],
    residuals: dict[Group, Residuals],
    scatter: Array,
    scale: np.ndarray,
    config: PoolConfig,
    choice: Choice | None,
) -> FittedPool:
    """Fits the metric and the weights. The bandwidth and temperature are tuned unless `choice` is given."""
    # A stable sort, so that a restored pool, which is read owner by owner, gives the same table.
    groups = sorted(anchors, key=lambda group: group[0])
    owners, labels = np.array(groups, np.int32).T
    table, num_classes = _table([anchors[group] for group in groups], labels), _padded(int(labels.max()) + 1)
    choice = choice or choose(table, scatter, scale, [residuals[g] for g in groups], num_classes, config)

    metric, whitened = pooled.fit_metric(scatter, scale, choice.shrinkage, table)
    distances = jax.jit(squared_distances)(whitened, whitened)
    weights = pooled.fit_weights(
        distances, table.counts, table.labels, num_classes, choice.sharpness, config.ridge
    )
    boosted = np.asarray(weights) * pooled.class_rarity(table, num_classes) ** choice.balance
    kde = pooled.freeze(metric, whitened, table.counts, boosted, choice.sharpness, choice.temperature)
    classes = class_table([labels[owners == owner] for owner in np.unique(owners)])
    return FittedPool(kde, choice, classes, np.bincount(labels) > 0)


def _table(anchors: list[Anchors], labels: np.ndarray) -> pooled.AnchorTable:
    index = np.repeat(np.arange(len(anchors), dtype=np.int32), [len(a.counts) for a in anchors])
    size = min(bucket(len(index), 512), -(-len(index) // 512) * 512)
    return pooled.AnchorTable(
        points=pad_rows(np.concatenate([a.points for a in anchors]), size),
        counts=pad_rows(np.concatenate([a.counts for a in anchors]), size),
        groups=pad_rows(index, size),
        means=pad_rows(np.asarray([a.mean for a in anchors], np.float32), _padded(len(anchors))),
        labels=pad_rows(labels[index], size),
    )


def _padded(count: int) -> int:
    """Classes and groups are cheap to pad, so their padded counts are few: 16, 128, then multiples of it."""
    return 16 if count <= 16 else bucket(count, 128)
