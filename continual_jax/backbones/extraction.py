"""Runs a backbone over many inputs, in batches that suit the device."""

import functools
from collections.abc import Iterable, Iterator

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.backbones.backbone import Backbone
from continual_jax.backbones.cache import cached_rows
from continual_jax.backbones.catalogue import Function
from continual_jax.backbones.pixels import PixelScale
from continual_jax.backbones.vision import RECIPES
from continual_jax.devices import library_settings, on_cpu, on_first_device, parallel, replicate
from continual_jax.limits import MAX_MAGNITUDE
from continual_jax.nn.layers import infer
from continual_jax.numerics import Array, PyTree
from continual_jax.numerics.batching import bucket, in_threads, pad_rows
from continual_jax.run.signals import stop_if_asked


def _infer(network: nn.Module, shared: tuple[PyTree, PixelScale | None], x: jax.Array) -> jax.Array:
    variables, scale = shared
    return infer(network, variables, scale.apply(x) if scale else x)


# Hosts extract their shares apart from each other.
_forward = parallel(_infer, local=True)


def host_features(
    backbone: Backbone, batches: Iterable[np.ndarray], cache_dir: str | None = None
) -> np.ndarray:
    """`[N,D]` features of checked inputs. `cache_dir` keeps those of a frozen image network."""

    def extract(x: np.ndarray) -> np.ndarray:
        blocks = list(_blocks(backbone, x))  # The device need not wait for each block to be read.
        return np.concatenate([np.asarray(features)[:count] for features, count in blocks])

    batches = map(backbone.checked, batches)
    if backbone.passes_through:
        blocks = [np.asarray(backbone.prepare(x)) for x in batches]
    elif cache_dir and backbone.fingerprint:
        blocks = [cached_rows(cache_dir, backbone.fingerprint, x, extract) for x in batches]
    else:
        blocks = [extract(x) for x in batches]
    features = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
    _check_magnitude(max(-features.min(), features.max()))
    return features


def device_features(backbone: Backbone, batches: Iterable[np.ndarray], size: int) -> jax.Array:
    """The same as `[size,D]`, with spare rows at the end. A network's features never visit the host."""
    if backbone.passes_through:
        return jax.device_put(pad_rows(host_features(backbone, batches), size))
    features, largest = _zeros(size, backbone.dimension)
    start = 0
    for x in map(backbone.checked, batches):
        for block, count in _blocks(backbone, x):
            span = jax.device_put(np.array([start, count], np.int32))
            (features, largest), start = (
                _write(features, largest, on_first_device(block), span),
                start + count,
            )
    _check_magnitude(jax.device_get(largest))
    return features


@functools.partial(jax.jit, static_argnums=(0, 1))
def _zeros(size: int, dimension: int) -> tuple[jax.Array, jax.Array]:
    return jnp.zeros((size, dimension), jnp.float32), jnp.float32(0)


@functools.partial(jax.jit, donate_argnums=0)
def _write(features: jax.Array, largest: jax.Array, block: jax.Array, span: jax.Array) -> tuple[Array, Array]:
    rows = jnp.arange(len(block))
    block = jnp.where(rows[:, None] < span[1], block, 0)
    return features.at[span[0] + rows].set(block), jnp.maximum(
        largest, jnp.nan_to_num(abs(block), nan=jnp.inf).max()
    )


def _check_magnitude(largest: float) -> None:
    if not largest <= MAX_MAGNITUDE:
        raise ValueError(f"features must be finite and within ±{MAX_MAGNITUDE:g}: scale the inputs down")


def _blocks(backbone: Backbone, x: np.ndarray) -> Iterator[tuple[jax.Array, int]]:
    """Yields padded blocks of a network's features, each with its number of real rows."""
    name, devices = backbone.config.name, jax.local_device_count()
    variables = replicate(backbone.variables, local=True) if devices > 1 else backbone.variables
    # An accelerator scales bytes itself. On the host that takes longer than the network does.
    scale = jax.device_put(backbone.pixels) if x.dtype == np.uint8 and not on_cpu() else None
    # On a CPU, small batches of an image network stay in cache, and threads keep the cores busy.
    threads = on_cpu() and devices == 1 and (name in RECIPES or name == "patches")
    size = min(bucket(len(x)), (64 if name == "patches" else 8) if threads else 256 * devices)

    @library_settings()  # They hold for one thread only.
    def extract(start: int) -> tuple[jax.Array, int]:
        stop_if_asked()
        rows = x[start : start + size]
        if isinstance(backbone.network, Function):
            return backbone.network.apply(None, pad_rows(backbone.prepare(rows), size)), len(rows)
        batch = pad_rows(rows if scale else backbone.prepare(rows), size)
        features = _forward(backbone.network, (variables, scale), jax.device_put(batch))
        return features.block_until_ready() if threads else features, len(rows)

    return (in_threads if threads else map)(extract, range(0, len(x), size))
