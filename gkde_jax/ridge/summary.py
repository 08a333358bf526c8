"""The default's state: a one-pass summary of the stream, of fixed shape, and how samples enter and merge.

A sample enters the table of anchors as a row of its own, and `merge` later folds it into a weighted mean.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.compiling import quick_jit
from continual_jax.devices import on_cpu
from continual_jax.limits import FEWEST_TO_HIDE, check_covariance
from continual_jax.numerics.batching import BLOCK, bucket
from continual_jax.numerics.moments import (
    LABELS,
    Groups,
    Ranges,
    add_outer_products,
    add_to_means,
    first_match,
)
from gkde_jax.config import PoolConfig
from gkde_jax.ridge import residuals
from gkde_jax.ridge.ward import count_rows, is_lone, merge_neighbours

#: A group's samples wait until there are this many. Merging a few at a time would leave it few anchors.
LEAST_TO_MERGE = 16
# Past this many anchors the regression would need over 4 GB, so groups keep one each.
_MOST_ANCHORS = 10_240
# An anchor in which one sample has more than this share of the weight is nearly that sample.
_DOMINANT = 0.8
# Rows that are compared with each other. They fit a CPU's cache, and an accelerator wants many more.
_CPU_TILE, _ACCELERATOR_TILE = 512, 4096


class Anchors(NamedTuple):
    """Kernel centres. A free row is all zeros."""

    points: jax.Array  # [M,D]
    mass: jax.Array  # [M], the total weight of the samples that each is the mean of.
    peak: jax.Array  # [M], the weight of the heaviest of them.
    groups: jax.Array  # [M]


class Summary(NamedTuple):
    anchors: Anchors
    groups: Groups
    #: `[D,D]`, the samples' scatter about their groups' means. Only the lower triangle is valid.
    scatter: Any
    ranges: Ranges
    residuals: residuals.Residuals
    #: The most anchors that a group keeps. It falls as groups are added.
    limit: Any
    samples_seen: Any


def empty_summary(config: PoolConfig, dimension: int, num_groups: int, block: int = BLOCK) -> Summary:
    """A summary with room for `num_groups` groups, and for `block` samples between two merges."""
    check_covariance(dimension)
    slots = bucket(num_groups, 512)
    rows, zeros = max(config.max_anchors, 2 * slots) + block, functools.partial(np.zeros, dtype=np.float32)
    return Summary(
        Anchors._make([zeros((rows, dimension)), zeros(rows), zeros(rows), np.zeros(rows, np.int32)]),
        Groups.empty(slots, dimension),
        zeros((dimension, dimension)),
        Ranges.empty(dimension),
        residuals.empty(dimension),
        np.int32(config.anchors_per_class),
        np.int32(0),
    )


def add(summary: Summary, locate: Callable, x: Any, owners: Any, labels: Any, weights: Any) -> Summary:
    """Adds a block, to the groups that a function like `Groups.locate` finds. Call `merge` next."""
    x = jnp.where(weights[:, None] > 0, x, x[0])  # So that padding needs no mask. It comes last.
    seen = summary.samples_seen + (weights > 0).sum(dtype=jnp.int32)
    fences = summary.ranges.fences(x, weights, summary.groups.mass.sum() + weights.sum())
    rows, weights = _distinct_rows(x, fences, labels, weights)
    x, owners, labels, real = x[rows], owners[rows], labels[rows], weights > 0
    # A wild value would swamp its column's range and variance for good. A class's only sample is not judged.
    totals = jax.ops.segment_sum(
        jnp.append(summary.groups.mass, weights), jnp.append(summary.groups.labels, labels), LABELS
    )
    x = jnp.where((totals[labels] > weights)[:, None], x.clip(*fences), x)
    ranges = jax.tree.map(functools.partial(jnp.where, real[0]), summary.ranges.including(x), summary.ranges)
    found = locate(summary.groups, owners, labels, real)
    groups, index, offsets = summary.groups.add(found, x, owners, labels, weights)

    # Padding is skipped, in steps that are long enough to pay for a pass over the D × D matrix.
    step = min(len(x), bucket(min(x.shape[1] // 5, BLOCK), 256))
    offsets = jnp.pad(offsets, [(0, -len(x) % step), (0, 0)])

    def add_step(i: jax.Array, total: jax.Array) -> jax.Array:
        return add_outer_products(total, jax.lax.dynamic_slice_in_dim(offsets, i * step, step))

    scatter = jax.lax.fori_loop(0, -(-real.sum() // step), add_step, summary.scatter)
    free = jax.lax.top_k((summary.anchors.mass == 0).astype(jnp.float32), len(x))[1]
    free = jnp.where(real, free, len(summary.anchors.mass))  # Out of bounds, so dropped.
    anchors = jax.tree.map(
        lambda old, new: old.at[free].set(new), summary.anchors, Anchors(x, weights, weights, index)
    )
    return summary._replace(anchors=anchors, groups=groups, scatter=scatter, ranges=ranges, samples_seen=seen)


def _distinct_rows(
    x: jax.Array, ranges: Ranges, labels: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The rows in an order that depends on their values alone, and their weights, with copies joined.

    So a weight of k is the same as k copies, and the mean of two copies never passes for hiding a sample.
    """
    direction = np.random.default_rng(0).standard_normal(x.shape[1], np.float32)
    order = jnp.lexsort(
        (labels, jnp.where(weights > 0, ((x - ranges.low) * ranges.scale * direction).sum(1), jnp.inf))
    )
    previous = jnp.roll(order, 1)
    starts = (
        (abs(x[order] - x[previous]).sum(1) > 0) | (labels[order] != labels[previous]) | (order == order[0])
    )
    runs = starts.cumsum() - 1
    rows = jnp.full_like(order, order[0]).at[jnp.where(starts, runs, len(x))].set(order)
    return rows, jax.ops.segment_sum(weights[order], runs, len(x))


def merge(summary: Summary, config: PoolConfig, least: Any) -> tuple[Summary, jax.Array]:
    """Folds in the lone samples of each group that has `least` of them, and keeps within the anchor budget.

    Returns:
      The summary, and the number of rounds that it took.
    """
    slots = len(summary.groups.mass)

    def sizes(anchors: Anchors) -> jax.Array:
        return count_rows(anchors.mass, anchors.peak, anchors.groups, slots).T

    size, lone = sizes(summary.anchors)
    paired = jnp.maximum(size - lone + lone // 2, size > 0)
    # The limit falls by quarters until the groups fit the budget.
    limit = jax.lax.while_loop(
        lambda limit: (
            (limit > 1)
            & (
                jnp.minimum(paired, limit).sum()
                > jnp.where(limit > 2, config.max_anchors, max(config.max_anchors, _MOST_ANCHORS))
            )
        ),
        lambda limit: jnp.floor(limit * 0.75),
        summary.limit.astype(jnp.float32),
    )
    ready = ((lone >= least) & (not config.keep_samples)) | (size - lone > limit)
    # Samples may wait only while they fit the budget too.
    ready |= jnp.where(ready, jnp.minimum(paired, limit), size).sum() > config.max_anchors

    def unfinished(size: jax.Array, lone: jax.Array) -> jax.Array:
        return jnp.where(ready & (size > 1) & ((lone > 0) | (size > limit)), size, 0)

    def step(carry: tuple) -> tuple:
        summary, rounds = _merge_tile(carry[0], config, carry[1])
        return summary, unfinished(*sizes(summary.anchors)), carry[2] + rounds

    start = summary._replace(limit=limit.astype(jnp.int32)), unfinished(size, lone), jnp.int32(0)
    return jax.lax.while_loop(lambda carry: carry[1].sum() > 0, step, start)[::2]


compiled_merge = quick_jit(merge, static_argnums=1, donate_argnums=0)


def _merge_tile(summary: Summary, config: PoolConfig, sizes: jax.Array) -> tuple[Summary, jax.Array]:
    """Merges as many whole groups as fit a tile, or else the first one's anchors and some of its samples."""
    anchors = summary.anchors
    tile = min(
        len(anchors.mass), max(2 * config.anchors_per_class, _CPU_TILE if on_cpu() else _ACCELERATOR_TILE)
    )
    ends = sizes.cumsum()
    chosen = ((sizes > 0) & ((ends <= tile) | (ends == sizes)))[anchors.groups] & (anchors.mass > 0)
    rank = (2 * anchors.groups + is_lone(anchors.mass, anchors.peak)).astype(jnp.float32)
    rows = jax.lax.top_k(jnp.where(chosen, -rank, -jnp.inf), tile)[1]
    x, mass, peak, groups = (column[rows] for column in anchors)
    mass, firsts = mass * chosen[rows], first_match(groups, groups, chosen[rows], len(sizes))
    merged = merge_neighbours((x - x[firsts]) * summary.ranges.scale, mass, peak, firsts, summary.limit)
    points = add_to_means(jnp.zeros_like(mass), x, x, merged.homes, mass)[1]
    hidden = (peak == mass) & (merged.peak < merged.mass)[merged.homes]
    noise = residuals.add(
        summary.residuals, x - points[merged.homes], mass * hidden, groups, firsts, summary.groups.mass
    )

    kept, rows = merged.mass > 0, jnp.where(chosen[rows], rows, len(anchors.mass))
    new = Anchors(jnp.where(kept[:, None], points, 0), merged.mass, merged.peak * kept, groups * kept)
    anchors = jax.tree.map(lambda old, new: old.at[rows].set(new), anchors, new)
    return summary._replace(anchors=anchors, residuals=noise), merged.rounds


def reveals_samples(summary: Summary) -> bool:
    """Whether an anchor is mostly one sample, or a class is too small to hide its samples."""
    mass, peak, groups, labels = jax.device_get((*summary.anchors[1:], summary.groups.labels))
    sizes = np.bincount(labels[groups[mass > 0]], mass[mass > 0] / peak[mass > 0])
    return bool((peak > _DOMINANT * mass).any() or (sizes[sizes > 0] < FEWEST_TO_HIDE).any())
