"""Padding and batching that keep the number of compiled shapes small."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from continual_jax.numerics import Array, PyTree
from continual_jax.run.signals import stop_if_asked

_MAX_THREADS = 8


def map_in_chunks(function: Callable[[PyTree], PyTree], tree: PyTree, chunk: int) -> PyTree:
    """`vmap`, over at most `chunk` rows at a time."""
    if chunk >= len(jax.tree.leaves(tree)[0]):
        return jax.vmap(function)(tree)  # A loop of one step would still copy its slice.
    return jax.lax.map(function, tree, batch_size=chunk if chunk > 1 else None)


def in_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Maps in threads. One stream of small steps leaves a CPU's cores, or an accelerator, mostly idle."""
    if len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        return list(pool.map(function, items))


def bucket(size: int, smallest: int = 1) -> int:
    """Rounds `size` up to 2^k or 1.5 × 2^k."""
    size = max(size, smallest)
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power


def pad_rows(x: Array, size: int, value: float = 0) -> np.ndarray:
    """Lengthens the first axis to `size`, on the host."""
    x = np.asarray(x)
    if len(x) == size:
        return x
    return np.concatenate([x, np.full((size - len(x), *x.shape[1:]), value, x.dtype)])


def joined(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """`np.concatenate`, which does not copy a lone block."""
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def padded_batches(x: np.ndarray, batch_size: int, smallest: int = 1) -> Iterator[tuple[np.ndarray, int]]:
    """Yields zero-padded batches of `x`, each with its number of real rows."""
    # Padding a few rows costs less than compiling another shape.
    size = bucket(len(x)) if len(x) > 64 else 1 << (len(x) - 1).bit_length()
    size = min(batch_size, max(smallest, size))
    for start in range(0, len(x), size):
        batch = x[start : start + size]
        yield pad_rows(batch, size), len(batch)


def map_rows(
    function: Callable[[np.ndarray], PyTree], x: np.ndarray, batch_size: int = 512, smallest: int = 1
) -> PyTree:
    """Applies a jitted row-wise `function` in padded batches, and gathers the results on the host."""
    trees, rows = [], []
    for batch, real in padded_batches(x, batch_size, smallest):
        stop_if_asked()
        trees.append(function(batch))
        rows.append(real)
        # The device runs one batch ahead of the host, and holds no more than that.
        trees[-2:-1] = jax.device_get(trees[-2:-1])

    def gather(*leaves: jax.Array) -> np.ndarray:
        return np.concatenate([np.asarray(leaf)[:n] for leaf, n in zip(leaves, rows, strict=True)])

    return jax.tree.map(gather, *trees)


def rows_by_value(values: np.ndarray) -> dict[int, np.ndarray]:
    """The positions of each integer in `values`, by first appearance, so numbering has no effect."""
    order = np.argsort(values, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(values[order])) + 1) if len(values) else []
    return {int(values[rows[0]]): rows for rows in sorted(groups, key=lambda rows: rows[0])}
