"""Image features that need no pretraining: whitened patches used as filters (Coates and Ng, 2011)."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.backbones import two_layers
from continual_jax.backbones.windows import contrast_floor, pooling, sample_patches
from continual_jax.devices import on_cpu
from continual_jax.limits import MAX_PATCH_PIXELS, check_limit
from continual_jax.numerics import PyTree
from continual_jax.numerics.batching import map_in_chunks, map_rows
from continual_jax.numerics.linalg import matmul
from continual_jax.settings import BackboneConfig

# These two were tuned on validation data. Each is relative, so that the pixels' units have no effect.
_WHITENING_FLOOR = 0.4  # Of the mean eigenvalue. It keeps noise from being scaled up.
_THRESHOLD = 1.0  # In standard deviations of the responses.
_FITTING_PATCHES = 50_000  # Hundreds for each row of their covariance.
_LEAST_FOR_TWO = 16  # Pixels a side.
_TINY = 1e-30


def fit(images: np.ndarray, config: BackboneConfig, seed: int) -> PyTree:
    """Draws the filters from `images`, `[N,H,W,C]`."""
    check_limit(images[0, ..., 0].size, MAX_PATCH_PIXELS, "pixels an image", "patches is for small images")
    rng = np.random.default_rng([seed, 3])
    if _layers(images.shape[1:], config) == 2:
        return two_layers.fit(images, config, rng)
    size = max(1, min(config.patch_size, *(side // 2 for side in images.shape[1:3])))
    count = config.filters or (128 if images.shape[3] == 1 else 256)
    patches = sample_patches(images, size, _FITTING_PATCHES, rng).astype(np.float64)
    patches -= patches.mean(1, keepdims=True)
    contrast, floor = patches.var(1, keepdims=True), contrast_floor(patches)
    patches /= np.sqrt(contrast + floor)
    mean = patches.mean(0)

    # Drawing by contrast keeps blank background out of the filters.
    drawn = patches[rng.choice(len(patches), count, p=contrast[:, 0] / contrast.sum())] - mean
    covariance = np.cov(patches.T)
    covariance += _WHITENING_FLOOR * np.trace(covariance) / len(mean) * np.eye(len(mean))
    filters = np.linalg.solve(covariance, drawn.T)
    filters /= np.sqrt((drawn.T * filters).sum(0)) + _TINY
    filters /= ((patches[:5000] - mean) @ filters).std() + _TINY

    rows, columns = (pooling(n, min(config.grid, n)) for n in np.subtract(images.shape[1:3], size - 1))
    variables = {
        "floor": floor,
        # A filter that sums to 0 sees a patch without its mean.
        "filters": (filters - filters.mean(0)).reshape(size, size, -1, count),
        "offsets": mean @ filters,
        "pooling": np.kron(rows, columns),
    }
    variables = {name: np.asarray(value, np.float32) for name, value in variables.items()}
    if config.channels < 2 * count:
        cells = map_rows(functools.partial(_features, config.mirror, variables), images)
        cells = cells.reshape(-1, 2 * count)
        cells -= cells.mean(0)
        basis = np.linalg.eigh(cells.T @ cells)[1]
        variables["channels"] = np.ascontiguousarray(basis[:, -config.channels :])
    return variables


def _layers(shape: tuple[int, ...], config: BackboneConfig) -> int:
    one_layer = ("patch_size", "grid", "channels")
    shaped = [name for name in one_layer if getattr(config, name) != getattr(BackboneConfig, name)]
    small = min(shape[:2]) < _LEAST_FOR_TWO
    if config.layers == 2 and (shaped or small):
        cause = f"backbone.{shaped[0]} is for one" if shaped else f"two need {_LEAST_FOR_TWO} pixels a side"
        raise ValueError(f"patches cannot have two layers here: {cause}")
    return config.layers or (1 if shaped or small or shape[2] == 1 else 2)


class Patches(NamedTuple):
    """Has the `apply` of a Linen module. `mirror` averages each image's features with its mirror image's."""

    mirror: bool

    def apply(self, variables: PyTree, images: jax.Array) -> jax.Array:
        if "second" in variables:
            return two_layers.features(variables, images)
        return _features(self.mirror, variables, images)


@functools.partial(jax.jit, static_argnums=0)
def _features(mirror: bool, variables: PyTree, images: jax.Array) -> jax.Array:
    """`[N,H,W,C]` images -> `[N,D]` features."""
    filters = variables["filters"]

    def pool(view: tuple[jax.Array, jax.Array]) -> jax.Array:
        image, gains = view
        responses = jax.lax.conv_general_dilated(
            image[None],
            filters,
            (1, 1),
            "VALID",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            precision="highest",
        )
        responses = responses.reshape(len(gains), -1) * gains[:, None] - variables["offsets"]
        signs = [matmul(variables["pooling"], jax.nn.relu(r - _THRESHOLD)) for r in (responses, -responses)]
        return jnp.sqrt(jnp.concatenate(signs, 1))

    def encode(images: jax.Array) -> jax.Array:
        gains = jax.lax.rsqrt(_patch_variances(images, len(filters)) + variables["floor"])
        # One image's responses fit a CPU's cache.
        return map_in_chunks(pool, (images, gains.reshape(len(images), -1)), 1 if on_cpu() else 256)

    images -= images.mean((1, 2, 3), keepdims=True)
    cells = (encode(images) + encode(images[:, :, ::-1])) / 2 if mirror else encode(images)
    if "channels" in variables:
        cells = matmul(cells, variables["channels"])
    return cells.reshape(len(images), -1)


def _patch_variances(images: jax.Array, size: int) -> jax.Array:
    def windows(side: int) -> np.ndarray:
        return np.mean([np.eye(side - size + 1, side, shift, np.float32) for shift in range(size)], axis=0)

    def means(values: jax.Array) -> jax.Array:
        rows, columns = map(windows, values.shape[1:3])
        return jnp.einsum("nhw,ih,jw->nij", values.mean(3), rows, columns, precision="highest")

    return jnp.maximum(means(images**2) - means(images) ** 2, 0)
