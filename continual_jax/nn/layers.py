"""Small Linen networks."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from continual_jax.devices import parallel
from continual_jax.numerics import PyTree


class MLP(nn.Module):
    """Dense ReLU layers on the flattened input."""

    widths: Sequence[int]

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = x.reshape(len(x), -1)
        for width in self.widths:
            x = nn.relu(nn.Dense(width)(x))
        return x


class Classifier(nn.Module):
    """A trunk and a linear layer. That layer starts at zero, so that adding classes later changes nothing."""

    trunk: nn.Module
    num_classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        return nn.Dense(self.num_classes, kernel_init=nn.initializers.zeros, name="logits")(
            self.trunk(x, train)
        )


def convolution(
    x: jax.Array, width: int, size: int, stride: int, padding: int | str, **options: Any
) -> jax.Array:
    """A square `nn.Conv` layer, for use inside a compact module."""
    convolve = _convolve_by_product if max(x.shape[1:3]) <= 4 else None
    return nn.Conv(width, (size, size), stride, padding, conv_general_dilated=convolve, **options)(x)


def _convolve_by_product(
    x: jax.Array, kernel: jax.Array, strides: tuple[int, int], padding: Any, **_: Any
) -> jax.Array:
    """A convolution as one matrix product. On a CPU, XLA's own is 100 times slower on the smallest maps."""
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], strides, padding)
    x, size = jnp.pad(x, [(0, 0), *padding, (0, 0)]), len(kernel)
    height, width = (side - size + 1 for side in x.shape[1:3])
    windows = [
        x[:, i : i + height : strides[0], j : j + width : strides[1]]
        for i in range(size)
        for j in range(size)
    ]
    return jnp.concatenate(windows, -1) @ kernel.reshape(-1, kernel.shape[-1])


@jax.custom_vjp
def bfloat16_matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """A float32 product of two matrices that are rounded to bfloat16, as are those of its gradients."""
    # A CPU's bfloat16 kernels are used only if no cast, transpose or bias is fused into the product.
    a, b = jax.lax.optimization_barrier((a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)))
    return jax.lax.optimization_barrier(jnp.matmul(a, b, preferred_element_type=jnp.float32))


bfloat16_matmul.defvjp(
    lambda a, b: (bfloat16_matmul(a, b), (a, b)),
    lambda operands, g: (bfloat16_matmul(g, operands[1].T), bfloat16_matmul(operands[0].T, g)),
)


def infer(network: nn.Module, variables: PyTree, x: jax.Array) -> PyTree:
    return network.apply(variables, x)


#: Applies a network for inference, with the rows divided among all devices.
forward = parallel(infer)


def cross_entropy(logits: jax.Array, labels: jax.Array, seen: jax.Array) -> jax.Array:
    """Each example's cross-entropy among the classes that have been `seen`."""
    return optax.softmax_cross_entropy_with_integer_labels(jnp.where(seen, logits, -1e30), labels)
