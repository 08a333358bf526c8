"""Two layers of whitened patches, as in a convolutional kernel network (Mairal, 2016), fitted without labels.

A layer squares the positive and the negative part of each filter's response, averages over Gaussian windows,
and takes the cube root. The second layer covers only the left and the middle of an image and of its mirror
image. The sum of those two ignores mirroring, and their difference tells left from right.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from continual_jax.backbones.windows import contrast_floor, pooling, sample_patches
from continual_jax.devices import on_cpu
from continual_jax.numerics import PyTree
from continual_jax.numerics.batching import map_in_parts, map_rows
from continual_jax.numerics.linalg import dot_products, matmul, unit_rows
from continual_jax.settings import BackboneConfig

# Sizes, widths and floors were compared on validation data. Pairs are for the first layer and the second.
_SIZES, _WHITENING_FLOORS, _KMEANS_ROUNDS = (4, 2), (0.1, 1.0), (5, 2)
_FILTERS = 2048
# A map of 11 × 11 cells lies between the layers. The last has 2 × 3, and its left two reach over this share.
_CELLS, _LAST_CELLS, _LEFT = 11, (2, 3), 0.7
# The first layer's filters, its channels, and the last one's channels, for each filter of the last.
_FIRST_FILTERS, _FIRST_CHANNELS, _LAST_CHANNELS = 1 / 8, 1 / 16, 9 / 16
# The difference's share of the channels: for photographs, and for text or anything else that faces one way.
_UNORIENTED_SHARE, _ORIENTED_SHARE = 1 / 24, 1 / 2
# Images face one way if the mean difference's χ² for each degree of freedom is past this, and not about 1.
_ORIENTED = 3.0
_FITTING_PATCHES = 30_000
# The images whose responses fit a CPU's cache. The second layer's large filters want several at a time.
_CPU_CHUNKS, _ACCELERATOR_CHUNK = (1, 8), 256
_TINY = 1e-12


def fit(images: np.ndarray, config: BackboneConfig, rng: np.random.Generator) -> PyTree:
    """Fits both layers on `images`, `[N,H,W,C]`."""
    count, views = config.filters or _FILTERS, np.concatenate([images, images[:, :, ::-1]], dtype=np.float32)
    patches = _sample(views, _SIZES[0], rng)
    floor = np.float32(contrast_floor(patches))
    first = _filters(np.asarray(_normalised(patches, floor)), _share(count, _FIRST_FILTERS), 0, rng)
    first["floor"] = floor
    cells = map_rows(functools.partial(_in_chunks, 0, first), views, 128)
    flat = cells.reshape(-1, cells.shape[-1])[::3]
    first["basis"] = _components(flat - flat.mean(0), _share(count, _FIRST_CHANNELS), rng)[0]
    maps = np.asarray(matmul(cells, first["basis"]))

    second = _filters(_sample(maps, _SIZES[1], rng), count, 1, rng)
    plain, mirrored = np.split(map_rows(functools.partial(_in_chunks, 1, second), maps, 128), 2)
    sums, differences = (both.reshape(-1, both.shape[-1]) for both in (plain + mirrored, plain - mirrored))
    channels = _share(count, _LAST_CHANNELS)
    basis, deviations = _components(sums - sums.mean(0), channels, rng)
    oriented = _faces_one_way((differences @ basis[:, :16]).reshape(len(images), -1))
    odd = 0 if config.mirror else _share(channels, _ORIENTED_SHARE if oriented else _UNORIENTED_SHARE)
    for name, kept in {"even": channels - odd, "odd": odd}.items():
        if kept:
            # The classifier scales each column by its range. The rotation keeps that from undoing this
            # whitening, which goes half way.
            rotation = np.linalg.qr(rng.standard_normal((kept, kept), np.float32))[0]
            second[name] = (basis / np.sqrt(deviations))[:, :kept] @ rotation
    return jax.tree.map(lambda array: np.asarray(array, np.float32), {"first": first, "second": second})


def _share(count: int, share: float) -> int:
    return max(2, round(count * share))


def _sample(maps: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    positions = len(maps) * (maps.shape[1] - size + 1) * (maps.shape[2] - size + 1)
    return sample_patches(maps, size, min(_FITTING_PATCHES, 4 * positions), rng)


def _filters(patches: np.ndarray, count: int, layer: int, rng: np.random.Generator) -> PyTree:
    """Spherical k-means, up to sign, on whitened patches. The responses get a deviation of 1."""
    mean = patches.mean(0)
    patches = patches - mean
    values, vectors = np.linalg.eigh(np.float64(patches.T @ patches) / len(patches))
    whitening = np.asarray(
        vectors / np.sqrt(values + _WHITENING_FLOORS[layer] * values.mean() + _TINY), np.float32
    )
    white = patches @ whitening
    lengths = np.linalg.norm(white, axis=1).astype(np.float64) + _TINY
    # Drawing by length keeps blank background out of the filters.
    centres = white[rng.choice(len(white), count, p=lengths / lengths.sum())]
    for _ in range(_KMEANS_ROUNDS[layer]):
        centres = _kmeans_round(white, centres)
    filters = whitening @ np.asarray(unit_rows(centres)).T
    filters /= (patches[:3000] @ filters).std() + _TINY
    return {"filters": filters, "offsets": mean @ filters}


@jax.jit
def _kmeans_round(points: jax.Array, centres: jax.Array) -> jax.Array:
    centres = unit_rows(centres)
    nearest = abs(dot_products(points, centres)).argmax(1)
    lengths = (points * centres[nearest]).sum(1, keepdims=True)
    return centres + jax.ops.segment_sum(points * lengths, nearest, len(centres))


def _components(rows: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The principal axes of centred `rows`, and their deviations. Random axes make up for too few rows."""
    count, wide = min(count, rows.shape[1]), len(rows) < rows.shape[1]
    values, vectors = scipy.linalg.eigh(rows @ rows.T if wide else rows.T @ rows, driver="evd")
    found = min(count, (values > 1e-6 * values[-1]).sum())
    values, vectors = values[::-1][:found], vectors[:, ::-1][:, :found]
    axes = rows.T @ vectors / np.sqrt(values) if wide else vectors
    others = rng.standard_normal((len(axes), count - found), np.float32) / len(axes) ** 0.5
    deviations = np.sqrt(np.append(values, np.full(count - found, values[-1] if found else 1)) / len(rows))
    return np.c_[axes, others - axes @ (axes.T @ others)], deviations


def _faces_one_way(differences: np.ndarray) -> bool:
    """Whether the images differ from their mirror images on average. Too few to tell are taken to."""
    if len(differences) < 64:
        return True
    axes, singular, _ = np.linalg.svd(differences, full_matrices=False)
    kept = axes[:, : len(differences) // 8][:, singular[: len(differences) // 8] > 1e-4 * singular[0]]
    return bool((kept.sum(0) ** 2).sum() > _ORIENTED * kept.shape[1])


def _windows(cells: jax.Array, size: int) -> jax.Array:
    """`[N,H,W,C]` -> each position's patch."""
    height, width = (side - size + 1 for side in cells.shape[1:3])
    return jnp.concatenate(
        [cells[:, i : i + height, j : j + width] for i in range(size) for j in range(size)], 3
    )


def _normalised(patches: Any, floor: Any) -> jax.Array:
    patches = patches - patches.mean(-1, keepdims=True)
    return patches * jax.lax.rsqrt((patches**2).mean(-1, keepdims=True) + floor)


def _layer(variables: PyTree, patches: jax.Array, pool: Callable[[jax.Array], jax.Array]) -> jax.Array:
    rows = patches.reshape(-1, patches.shape[-1])
    # Fused with its neighbours, a product is slower on a CPU.
    rows = jax.lax.optimization_barrier(jnp.c_[rows, -jnp.ones(len(rows), rows.dtype)])
    responses = matmul(rows, variables["filters"])
    energies = jnp.concatenate([pool(part(responses, 0) ** 2) for part in (jnp.maximum, jnp.minimum)], -1)
    return jnp.exp(jnp.log(energies + _TINY) / 3)


def _averaged(weights: np.ndarray, values: jax.Array) -> jax.Array:
    """`[cells,positions]` times each of `[N,positions,F]`, with no transpose."""
    return matmul(jnp.broadcast_to(weights, (len(values), *weights.shape)), values)


def _first_cells(variables: PyTree, images: jax.Array) -> jax.Array:
    patches = _normalised(_windows(images, _SIZES[0]), variables["floor"])
    count, height, width = patches.shape[:3]
    rows, columns = (pooling(n, min(_CELLS, max(2, (n + 1) // 2))) for n in (height, width))

    def pool(values: jax.Array) -> jax.Array:
        values = _averaged(rows, values.reshape(count, height, -1))
        return _averaged(columns, values.reshape(count * len(rows), width, -1))

    cells = _layer(variables, patches, pool)
    cells = matmul(cells, variables["basis"]) if "basis" in variables else cells
    return cells.reshape(count, len(rows), len(columns), -1)


def _last_cells(variables: PyTree, cells: jax.Array) -> jax.Array:
    patches = _windows(cells, _SIZES[1])
    rows, columns = (pooling(n, count) for n, count in zip(patches.shape[1:3], _LAST_CELLS, strict=True))
    columns = columns[:2, : max(1, round(_LEFT * patches.shape[2]))]
    weights = np.kron(rows, columns / columns.sum(1, keepdims=True))

    def pool(values: jax.Array) -> jax.Array:
        return _averaged(weights, values.reshape(len(cells), weights.shape[1], -1))

    return _layer(variables, patches[:, :, : columns.shape[1]], pool)


@functools.partial(jax.jit, static_argnums=0)
def _in_chunks(layer: int, variables: PyTree, inputs: jax.Array) -> jax.Array:
    # As one more row, the offsets cost no pass over the responses.
    filters = jax.lax.optimization_barrier(jnp.r_[variables["filters"], variables["offsets"][None]])
    function = functools.partial((_first_cells, _last_cells)[layer], variables | {"filters": filters})
    return map_in_parts(function, inputs, _CPU_CHUNKS[layer] if on_cpu() else _ACCELERATOR_CHUNK)


@jax.jit
def features(variables: PyTree, images: jax.Array) -> jax.Array:
    """`[N,H,W,C]` images -> `[N,D]` features."""
    maps = _in_chunks(0, variables["first"], jnp.concatenate([images, images[:, :, ::-1]]))
    plain, mirrored = jnp.split(_in_chunks(1, variables["second"], maps), 2)
    parts = {"even": plain + mirrored, "odd": plain - mirrored}
    bases = variables["second"]
    return jnp.concatenate([matmul(parts[k], bases[k]) for k in parts if k in bases], 2).reshape(
        len(images), -1
    )
