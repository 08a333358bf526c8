"""Padding and batching, which keep the number of compiled shapes small."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.numerics import Array, PyTree
from continual_jax.run.signals import stop_if_asked

#: The rows that the defaults learn in one compiled step: enough for their products to run at full speed.
BLOCK = 1024
# Past this, threads that only dispatch work wait for Python's lock.
_MAX_THREADS = 8


def bucket(size: int, smallest: int = 1) -> int:
    """The padded length for `size` rows: 2^k up to 64, then also 1.5 × 2^k, and at most 511 too many."""
    size = max(size, smallest)
    power = 1 << (size - 1).bit_length()
    step = power if size <= 64 else min(power // 4, 512)
    return -(-size // step) * step


def capacity(count: int) -> int:
    """The slots for `count` classes. A slot is cheap and a compilation is not, so 16 is followed by 128."""
    return bucket(count, 16 if count <= 16 else 128)


def pad_rows(x: Array, size: int, value: float = 0) -> np.ndarray:
    """Lengthens the first axis to `size`, on the host."""
    x = np.asarray(x)
    if len(x) == size:
        return x
    return np.concatenate([x, np.full((size - len(x), *x.shape[1:]), value, x.dtype)])


def padded_like(tree: PyTree, template: PyTree) -> PyTree:
    """Pads each array with zeros, along every axis on which its counterpart in `template` is longer."""

    def pad(leaf: Array, wanted: Array) -> Array:
        widths = [(0, max(0, new - old)) for old, new in zip(np.shape(leaf), wanted.shape, strict=True)]
        return np.pad(leaf, widths) if np.any(widths) else leaf

    return jax.tree.map(pad, tree, template)


def copied(tree: PyTree) -> PyTree:
    """A copy on the device. Steps may donate it, while the caller's state stays whole."""
    # One program is many times quicker than a `device_put` for each array.
    return _copy(
        jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf), tree)
    )


_copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))


def map_in_chunks(function: Callable[[PyTree], PyTree], tree: PyTree, chunk: int) -> PyTree:
    """`vmap`, over at most `chunk` rows at a time."""
    if chunk >= len(jax.tree.leaves(tree)[0]):
        return jax.vmap(function)(tree)  # A loop of one step would still copy its slice.
    return jax.lax.map(function, tree, batch_size=chunk if chunk > 1 else None)


def map_in_parts(function: Callable[[PyTree], PyTree], tree: PyTree, most: int) -> PyTree:
    """Applies a row-wise `function` to equal parts of the rows in turn. `most` is a power of 2."""
    size = math.gcd(len(jax.tree.leaves(tree)[0]), most)
    results = jax.lax.map(function, jax.tree.map(lambda a: a.reshape(-1, size, *a.shape[1:]), tree))
    return jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), results)


def in_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    """Maps in threads. One stream of small steps leaves a CPU's cores, or an accelerator, mostly idle."""
    if len(items) < 2:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        yield from pool.map(function, items)


def map_rows(
    function: Callable[[np.ndarray], PyTree], x: Array, batch_size: int = 512, smallest: int = 1
) -> PyTree:
    """Applies a jitted row-wise `function` in padded batches, and gathers the results on the host."""
    x, size, trees = np.asarray(x), min(batch_size, bucket(len(x), smallest)), []
    for start in range(0, len(x), size):
        stop_if_asked()
        trees.append(function(pad_rows(x[start : start + size], size)))
        # The device runs one batch ahead of the host, and holds no more than that.
        trees[-2:-1] = jax.device_get(trees[-2:-1])
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[: len(x)], *trees)


def in_blocks(x: Array, y: Array, weights: Array | None, by_class: bool = False) -> Iterator[PyTree]:
    """Yields `(x, y, weights)` on the device, at most `BLOCK` rows at a time, and those of weight 0 last.

    `by_class` brings each class's rows together, in the order in which the classes first appear.
    """
    xp = np if isinstance(y, np.ndarray) and not isinstance(weights, jax.Array) else jnp
    x, rank, weights = jax.device_put(x), xp.arange(len(y)), xp.ones(len(y)) if weights is None else weights
    y, weights = xp.asarray(y, np.int32), xp.asarray(weights, np.float32)
    if by_class:
        order = xp.argsort(y, stable=True)
        rank = order[xp.searchsorted(y[order], y)]
    order = xp.argsort(xp.where(weights > 0, rank, len(y)), stable=True).astype(np.int32)
    for start in range(0, len(y), BLOCK):
        places = start + np.arange(min(BLOCK, len(y)))
        rows = order[places % len(y)]
        shares = weights[rows] * (places < len(y))
        rows = xp.where(shares > 0, rows, order[0])  # Padding may hold anything, even NaN.
        rows, labels, shares = jax.device_put((rows, y[rows], shares))
        yield _take_rows(x, rows), labels, shares


@jax.jit
def _take_rows(x: jax.Array, rows: jax.Array) -> jax.Array:
    return x[rows].astype(jnp.float32)


def reservoir_slots(rng: np.random.Generator, seen: int, count: int, size: int) -> np.ndarray:
    """Algorithm R: the slots of the `count` samples after the first `seen`. From `size` up means none."""
    slots = seen + np.arange(count)
    slots[slots >= size] = rng.integers(slots[slots >= size] + 1)
    return slots
