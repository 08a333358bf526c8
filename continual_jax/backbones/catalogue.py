"""Which network a backbone's settings stand for."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from continual_jax.backbones.patches import Patches
from continual_jax.backbones.vision import RECIPES, ImageNetwork
from continual_jax.limits import SMALL_SIDE
from continual_jax.nn.layers import MLP
from continual_jax.settings import BackboneConfig, Config


def choose_backbone(shape: tuple[int, ...], config: Config) -> str:
    """The backbone that `auto` stands for, given the shape of one sample."""
    if config.backbone.name != "auto":
        return config.backbone.name
    if len(shape) != 3 or min(shape[:2]) < 8 or shape[2] not in (1, 3):
        return "identity"
    if config.backbone.fine_tune:
        return (shape[2] == 3 and config.FINE_TUNED_BACKBONE) or "identity"
    return "patches" if max(shape[:2]) <= SMALL_SIDE else "dinov2_small"


class _Custom(nn.Module):
    """Gives a caller's module inputs of their own shape, and takes no `train` argument from it."""

    module: nn.Module
    shape: tuple[int, ...]

    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        return self.module(x.reshape(len(x), *self.shape)).reshape(len(x), -1)


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """A caller's function. It may be another framework's, so the library never traces it unasked."""

    function: Callable

    def apply(self, _: Any, x: Any) -> jax.Array:
        return jnp.asarray(self.function(x), jnp.float32).reshape(len(x), -1)


def build_network(config: BackboneConfig, shape: tuple[int, ...], custom: Any) -> Any:
    """Something with a Linen module's `apply`, or None for the identity."""
    name = config.name
    if (name == "patches" or name in RECIPES) and (len(shape) != 3 or min(shape[:2]) < 4):
        raise ValueError(f"the {name} backbone needs images of 4×4 or more, not shape {shape}")
    if name in RECIPES:
        if shape[2] not in (1, 3):
            raise ValueError(f"the {name} backbone needs 1 or 3 channels, not {shape[2]}")
        # 84 is the side of mini-ImageNet, the largest that the slim network is published for.
        size = config.image_size or (224 if RECIPES[name].repository else min(*shape[:2], 84))
        precision = "float32" if config.precision == "mixed" else config.precision
        return ImageNetwork(name, shape, size, RECIPES[name].conventions, config.augment, precision)
    if name == "custom":
        if not callable(custom):
            raise ValueError(
                "the model has a custom backbone: pass its function or Linen module as `backbone`"
            )
        return _Custom(custom, shape) if isinstance(custom, nn.Module) else Function(custom)
    return {"patches": Patches(config.mirror), "mlp": MLP((config.width,) * 2)}.get(name)


def weights_source(config: BackboneConfig) -> str | None:
    """Where the pretrained weights are, if there are any."""
    if config.name not in RECIPES or config.weights == "random":
        return None
    return config.weights or RECIPES[config.name].repository
