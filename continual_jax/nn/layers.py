"""Small Linen networks."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from continual_jax.devices import parallel
from continual_jax.numerics import Array, PyTree


class MLP(nn.Module):
    """Dense ReLU layers on the flattened input."""

    widths: Sequence[int]

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = x.reshape(len(x), -1)
        for width in self.widths:
            x = nn.relu(nn.Dense(width, precision="highest")(x))
        return x


class Classifier(nn.Module):
    """A trunk and a linear layer. That layer starts at zero, so that adding classes later changes nothing."""

    trunk: nn.Module
    num_classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        layer = nn.Dense(
            self.num_classes, precision="highest", kernel_init=nn.initializers.zeros, name="logits"
        )
        return layer(self.trunk(x, train))


@jax.custom_vjp
def bfloat16_matmul(a: jax.Array, b: jax.Array, transposed: jax.Array | None = None) -> jax.Array:
    """A float32 product of two matrices that are rounded to bfloat16, as are those of its gradients.

    The gradient in `a` needs `b.T`. For a frozen `b`, giving that as `transposed` saves making it each time.
    """
    # A CPU's bfloat16 kernels are used only if no cast, transpose or bias is fused into the product.
    a, b = jax.lax.optimization_barrier((a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)))
    return jax.lax.optimization_barrier(jnp.matmul(a, b, preferred_element_type=jnp.float32))


def _bfloat16_gradients(operands: tuple, g: jax.Array) -> tuple:
    a, b, transposed = operands
    return bfloat16_matmul(g, b.T if transposed is None else transposed), bfloat16_matmul(a.T, g), None


bfloat16_matmul.defvjp(lambda *operands: (bfloat16_matmul(*operands), operands), _bfloat16_gradients)


def infer(network: nn.Module, variables: PyTree, x: Array) -> PyTree:
    return network.apply(variables, x)


#: Applies a network for inference, with the rows divided among all devices.
forward = parallel(infer)


def cross_entropy(logits: jax.Array, labels: jax.Array, seen: jax.Array) -> jax.Array:
    """Each example's cross-entropy among the classes that have been `seen`."""
    return optax.softmax_cross_entropy_with_integer_labels(jnp.where(seen, logits, -1e30), labels)
