"""Image features that need no pretraining: whitened patches used as filters (Coates and Ng, 2011)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.arrays import PyTree, map_rows, matmul
from continual_jax.limits import MAX_PATCH_PIXELS, check_limit
from continual_jax.settings import BackboneConfig

# Relative to the data's own contrast and responses, so that the pixels' units have no effect.
_CONTRAST_FLOOR = 0.1
_WHITENING_FLOOR = 0.4
_THRESHOLD = 1.0
_POOL_WIDTH = 0.5
_FITTING_PATCHES = 50_000
_TINY = 1e-30


def fit(images: np.ndarray, config: BackboneConfig, seed: int) -> PyTree:
    """Draws the filters from `images`, `[N,H,W,C]`."""
    check_limit(images[0, ..., 0].size, MAX_PATCH_PIXELS, "pixels an image", "patches is for small images")
    rng = np.random.default_rng([seed, 3])
    size = max(1, min(config.patch_size, *(side // 2 for side in images.shape[1:3])))
    windows = np.lib.stride_tricks.sliding_window_view(images, (size, size), axis=(1, 2))
    count = config.filters or (128 if images.shape[3] == 1 else 256)
    chosen = tuple(rng.integers(n, size=_FITTING_PATCHES) for n in windows.shape[:3])
    patches = windows[chosen].transpose(0, 2, 3, 1).reshape(_FITTING_PATCHES, -1).astype(np.float64)

    patches -= patches.mean(1, keepdims=True)
    contrast = (patches**2).mean(1, keepdims=True)
    if not contrast.any():
        raise ValueError("the patches backbone cannot be fitted: the stream's first images are blank")
    floor = _CONTRAST_FLOOR * contrast.mean()
    patches /= np.sqrt(contrast + floor)
    mean = patches.mean(0)

    # Drawing by contrast keeps blank background out of the filters.
    drawn = patches[rng.choice(len(patches), count, p=contrast[:, 0] / contrast.sum())] - mean
    covariance = np.cov(patches.T)
    covariance += _WHITENING_FLOOR * np.trace(covariance) / len(mean) * np.eye(len(mean))
    filters = np.linalg.solve(covariance, drawn.T)
    filters /= np.sqrt((drawn.T * filters).sum(0)) + _TINY
    filters /= ((patches[:5000] - mean) @ filters).std() + _TINY

    pixels = np.arange(images[0].size, dtype=np.int32).reshape(images.shape[1:])
    places = np.lib.stride_tricks.sliding_window_view(pixels, (size, size), axis=(0, 1))
    rows, columns = (_pooling(n, min(config.grid, n)) for n in places.shape[:2])
    variables = {
        "floor": floor,
        "filters": filters,
        "offsets": mean @ filters,
        "pooling": np.kron(rows, columns),
    }
    variables = {name: np.asarray(value, np.float32) for name, value in variables.items()}
    variables["places"] = places.transpose(0, 1, 3, 4, 2).reshape(-1, len(mean))
    if config.channels < 2 * count:
        cells = map_rows(functools.partial(apply, variables, mirror=config.mirror), images)
        cells = cells.reshape(-1, 2 * count)
        cells -= cells.mean(0)
        basis = np.linalg.eigh(cells.T @ cells)[1]
        variables["channels"] = np.ascontiguousarray(basis[:, -config.channels :])
    return variables


def _pooling(positions: int, cells: int) -> np.ndarray:
    """`[cells, positions]` Gaussian averaging weights. They overlap, so small shifts change little."""
    centres = (np.arange(cells) + 0.5) * positions / cells - 0.5
    weights = np.exp(
        -0.5 * ((np.arange(positions) - centres[:, None]) * cells / positions / _POOL_WIDTH) ** 2
    )
    return weights / weights.sum(1, keepdims=True)


@functools.partial(jax.jit, static_argnames="mirror")
def apply(variables: PyTree, images: jax.Array, mirror: bool) -> jax.Array:
    """`[N,H,W,C]` images -> `[N,D]` features."""

    def encode(image: jax.Array) -> jax.Array:
        patches = image.ravel()[variables["places"]]
        patches -= patches.mean(1, keepdims=True)
        patches *= jax.lax.rsqrt((patches**2).mean(1, keepdims=True) + variables["floor"])
        responses = matmul(patches, variables["filters"]) - variables["offsets"]
        signs = [matmul(variables["pooling"], jax.nn.relu(r - _THRESHOLD)) for r in (responses, -responses)]
        return jnp.sqrt(jnp.concatenate(signs, 1))

    def features(image: jax.Array) -> jax.Array:
        return (encode(image) + encode(image[:, ::-1])) / 2 if mirror else encode(image)

    # One image's responses fit a CPU's cache.
    cells = jax.lax.map(features, images, batch_size=None if jax.default_backend() == "cpu" else 256)
    if "channels" in variables:
        cells = matmul(cells, variables["channels"])
    return cells.reshape(len(images), -1)
