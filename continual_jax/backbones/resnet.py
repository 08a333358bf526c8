"""ResNet-18 (He et al., 2016), and the slim form that continual-learning papers use on small images."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from continual_jax.nn.convolution import convolution, max_pool


class ResNet18(nn.Module):
    """Layers are named as in timm. The slim form has 20 base channels, a 3×3 stem and no pooling there."""

    slim: bool = False
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        def layer(x: jax.Array, conv: str, norm: str, width: int, size: int, stride: int = 1) -> jax.Array:
            x = convolution(x, width, size, stride, size // 2, use_bias=False, dtype=self.dtype, name=conv)
            return nn.BatchNorm(not train, momentum=0.9, dtype=self.dtype, name=norm)(x)

        width = 20 if self.slim else 64
        x = nn.relu(layer(x, "conv1", "bn1", width, *((3, 1) if self.slim else (7, 2))))
        if not self.slim:
            x = max_pool(x, 3, 2)
        for stage in range(4):
            for block in range(2):
                name, channels, stride = (
                    f"layer{stage + 1}_{block}_",
                    width << stage,
                    2 if stage and not block else 1,
                )
                y = nn.relu(layer(x, name + "conv1", name + "bn1", channels, 3, stride))
                y = layer(y, name + "conv2", name + "bn2", channels, 3)
                if stride > 1:
                    x = layer(x, name + "downsample_0", name + "downsample_1", channels, 1, stride)
                x = nn.relu(x + y)
        return x.mean((1, 2), dtype=jnp.float32)
