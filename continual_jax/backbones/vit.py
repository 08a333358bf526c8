"""The Vision Transformer (Dosovitskiy et al., 2021). With layer scale it is also DINOv2's network."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from continual_jax.nn.layers import bfloat16_matmul
from continual_jax.numerics import PyTree

_TRANSPOSED = "transposed"


class ViT(nn.Module):
    """Returns the class token after the last layer norm. Layers are named as in timm.

    `dtype` is that of the dense layers' operands. Their results, and all the rest, are float32.
    """

    width: int
    patch: int
    depth: int = 12
    epsilon: float = 1e-6
    layer_scale: bool = False
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        def dense(name: str, width: int, x: jax.Array) -> jax.Array:
            product = functools.partial(_dot_in_bfloat16, self.get_variable(_TRANSPOSED, name))
            return nn.Dense(width, dot_general=product if self.dtype == jnp.bfloat16 else None, name=name)(x)

        def norm(name: str, x: jax.Array) -> jax.Array:
            return nn.LayerNorm(self.epsilon, name=name)(x)

        def scaled(name: str, x: jax.Array) -> jax.Array:
            return x * self.param(name, nn.initializers.ones, (self.width,)) if self.layer_scale else x

        count, side, patch = len(x), x.shape[1] // self.patch, self.patch
        x = x[:, : side * patch, : side * patch].reshape(count, side, patch, side, patch, 3).swapaxes(2, 3)
        x = dense("patch_embed_proj", self.width, x.reshape(count, side * side, -1))
        token = self.param("cls_token", nn.initializers.zeros, (1, 1, self.width))
        positions = self.param("pos_embed", nn.initializers.normal(0.02), (1, 1 + side * side, self.width))
        x = jnp.concatenate([jnp.repeat(token, count, 0), x], 1) + positions

        for i in range(self.depth):
            name = f"blocks_{i}_"
            mixed = dense(name + "attn_qkv", 3 * self.width, norm(name + "norm1", x))
            query, key, value = mixed.reshape(count, -1, 3, self.width // 64, 64).transpose(2, 0, 3, 1, 4)
            if i == self.depth - 1:  # Only the class token is read out.
                x, query = x[:, :1], query[:, :, :1]
            logits = (query / 8) @ key.swapaxes(2, 3)
            attended = (nn.softmax(logits) @ value).swapaxes(1, 2)
            x += scaled(name + "ls1", dense(name + "attn_proj", self.width, attended.reshape(x.shape)))
            hidden = dense(name + "mlp_fc1", 4 * self.width, norm(name + "norm2", x))
            hidden *= (1 + jax.lax.erf(hidden * 0.5**0.5)) / 2  # GELU. `nn.gelu`'s erfc is slower.
            x += scaled(name + "ls2", dense(name + "mlp_fc2", self.width, hidden))
        return norm("norm", x[:, 0])


def with_transposed_kernels(variables: PyTree) -> PyTree:
    """An image network's variables, with what a gradient through frozen bfloat16 layers would work out."""
    leaves = traverse_util.flatten_dict(variables["params"]["network"]).items()
    transposed = {layer: kernel.T for (layer, *_), kernel in leaves if kernel.dtype == jnp.bfloat16}
    return {**variables, _TRANSPOSED: {"network": transposed}}


def _dot_in_bfloat16(transposed: Any, x: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
    return bfloat16_matmul(x.reshape(-1, len(kernel)), kernel, transposed).reshape(*x.shape[:-1], -1)
