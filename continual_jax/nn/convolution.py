"""Convolution and pooling, in the forms whose gradients are quickest on a CPU. Images are `[N,H,W,C]`."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from continual_jax.devices import on_cpu

#: Before and after, for the rows and for the columns.
_Padding = tuple[tuple[int, int], ...]
# The pixels whose part of a kernel's gradient is taken at once. They stay in a core's cache.
_CHUNK_PIXELS = 4096


def convolution(
    x: jax.Array, width: int, size: int, stride: int, padding: int | str, **options: Any
) -> jax.Array:
    """A square `nn.Conv` layer, for use inside a compact module."""
    convolve = _convolve_on_cpu if on_cpu() else None
    return nn.Conv(width, (size, size), stride, padding, conv_general_dilated=convolve, **options)(x)


def max_pool(x: jax.Array, size: int, stride: int) -> jax.Array:
    """Of `x` ≥ 0, padded by half a window. On a CPU, `nn.max_pool`'s gradient is ten times slower."""
    for axis in (1, 2):
        x = jnp.pad(x, [(size // 2 * (i == axis),) * 2 for i in range(4)])
        last = x.shape[axis] - size + 1
        x = functools.reduce(
            jnp.maximum, (jax.lax.slice_in_dim(x, i, i + last, stride, axis) for i in range(size))
        )
    return x


def _convolve_on_cpu(x: jax.Array, kernel: jax.Array, strides: tuple, padding: Any, **_: Any) -> jax.Array:
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], strides, padding)
    # XLA's own is up to 100 times slower on the smallest maps, and 4 times on small windows of pixels.
    small = max(x.shape[1:3]) <= 4 * strides[0] or len(kernel) == 1 or kernel[..., 0].size <= 64
    convolve = _by_product if small else _with_own_gradients
    return convolve(x, kernel, strides[0], tuple(map(tuple, padding)))


def _by_product(x: jax.Array, kernel: jax.Array, stride: int, padding: _Padding) -> jax.Array:
    """One matrix product, without the taps that meet only padding."""
    spans, taps = [], []
    for side, (before, after) in zip(x.shape[1:3], padding, strict=True):
        spans.append(span := (side + before + after - len(kernel)) // stride * stride + 1)
        taps.append(range(max(0, before - span + 1), min(len(kernel), before + side)))
    x, (rows, columns) = jnp.pad(x, [(0, 0), *padding, (0, 0)]), taps
    windows = [x[:, i : i + spans[0] : stride, j : j + spans[1] : stride] for i in rows for j in columns]
    kernel = kernel[rows.start : rows.stop, columns.start : columns.stop]
    product = _flat(jnp.concatenate(windows, -1)) @ _flat(kernel)
    return product.reshape(*windows[0].shape[:3], -1)


def _flat(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])


def _convolve(x: jax.Array, kernel: jax.Array, stride: int, padding: _Padding) -> jax.Array:
    layout = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)


def _gradients(stride: int, padding: _Padding, operands: tuple, g: jax.Array) -> tuple[jax.Array, jax.Array]:
    """As forward convolutions and products. XLA's take up to six times as long, and far more in a loop."""
    if stride > 1:
        folded, unfold = jax.vjp(functools.partial(_fold_stride, stride, padding, g.shape[1:3]), *operands)
        return unfold(_gradients(1, ((0, 0), (0, 0)), folded, g))
    x, kernel = operands
    full = tuple((len(kernel) - 1 - before, len(kernel) - 1 - after) for before, after in padding)
    flipped = jax.lax.optimization_barrier(kernel[::-1, ::-1].swapaxes(2, 3))
    return _convolve(g, flipped, 1, full), _kernel_gradient(x, g, len(kernel), padding)


_with_own_gradients = jax.custom_vjp(_convolve, nondiff_argnums=(2, 3))
_with_own_gradients.defvjp(lambda x, kernel, *rest: (_convolve(x, kernel, *rest), (x, kernel)), _gradients)


def _fold_stride(
    stride: int, padding: _Padding, output: tuple[int, ...], x: jax.Array, kernel: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Operands that give the same `output` at a stride of 1, with blocks of pixels moved into channels."""
    size = -(-len(kernel) // stride)

    def fold(a: jax.Array, sides: list[int], shifts: list[int]) -> jax.Array:
        for axis, (side, shift) in enumerate(zip(sides, shifts, strict=True), 1):
            a = _shifted(a, axis, shift, side * stride)
        blocks = a.reshape(len(a), sides[0], stride, sides[1], stride, -1).swapaxes(2, 3)
        return blocks.reshape(len(a), *sides, -1)

    folded = fold(kernel.reshape(1, *kernel.shape[:2], -1), [size, size], [0, 0])
    sides, shifts = [side + size - 1 for side in output], [before for before, _ in padding]
    return fold(x, sides, shifts), folded.reshape(size, size, -1, kernel.shape[3])


def _shifted(x: jax.Array, axis: int, shift: int, length: int) -> jax.Array:
    """`x` moved along an axis by `shift`, and then cut, or padded with zeros, to `length`."""
    ends = [(shift, length - x.shape[axis] - shift, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
    return jax.lax.pad(x, x.dtype.type(0), ends)


def _kernel_gradient(x: jax.Array, g: jax.Array, size: int, padding: _Padding) -> jax.Array:
    """Shifting `x` sideways and `g` up and down gives every tap in one product, from 2 × `size` copies."""
    (top, _), (left, _) = padding

    def add(total: jax.Array, chunk: tuple) -> tuple[jax.Array, None]:
        across = jnp.concatenate([_shifted(chunk[0], 2, left - j, g.shape[2]) for j in range(size)], 3)
        down = jnp.concatenate([_shifted(chunk[1], 1, i - top, x.shape[1]) for i in range(size)], 3)
        across, down = jax.lax.optimization_barrier((_flat(across), _flat(down)))
        return total + jnp.matmul(across.T, down, preferred_element_type=total.dtype), None

    count = math.gcd(len(x), 1 << (_CHUNK_PIXELS // math.prod(x.shape[1:3]) | 1).bit_length() - 1)
    total = jnp.zeros((size * x.shape[3], size * g.shape[3]), jnp.promote_types(x.dtype, jnp.float32))
    total = jax.lax.scan(add, total, tuple(a.reshape(-1, count, *a.shape[1:]) for a in (x, g)))[0]
    return total.reshape(size, x.shape[3], size, -1).transpose(2, 0, 1, 3).astype(x.dtype)
