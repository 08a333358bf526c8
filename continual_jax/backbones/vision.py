"""The named image networks, each with its own preprocessing."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from continual_jax.backbones.publisher import Conventions
from continual_jax.backbones.resnet import ResNet18
from continual_jax.backbones.vit import ViT

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_HALF = (0.5,) * 3, (0.5,) * 3


class Recipe(NamedTuple):
    """A network, and its usual weights: their conventions, and their place on the Hugging Face hub.

    `weights_hash` is given where publishers differ in their conventions, so that others need their config.
    `small_side` is enough for small images, once the network is adapted to them.
    """

    network: nn.Module
    conventions: Conventions
    repository: str | None = None
    revision: str = ""
    weights_hash: bytes = b""
    small_side: int | None = None


RECIPES = {
    "resnet18": Recipe(
        ResNet18(),
        Conventions(*_IMAGENET, 0.95),
        "timm/resnet18.a1_in1k",
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    ),
    "slim_resnet18": Recipe(ResNet18(slim=True), Conventions(*_HALF)),
    "vit_b16": Recipe(
        ViT(768, 16),
        Conventions(*_HALF, 1.0, "linear", squash=True, epsilon=1e-12),
        "google/vit-base-patch16-224",
        "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
        b"f87be3347f13b3747df3e65f",
    ),
    "vit_tiny": Recipe(
        ViT(192, 16),
        Conventions(*_HALF, 0.9),
        "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        "7d3afdd0cf93ad84d986eb2d6bcc5812ebd0b106",
        b"de89bfe6bcd508f5a4e74dd2",
    ),
    "dinov2_small": Recipe(
        ViT(384, 14, layer_scale=True),
        Conventions(*_IMAGENET, 0.875),
        "facebook/dinov2-small",
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        small_side=140,
    ),
    "dinov2_base": Recipe(
        ViT(768, 14, layer_scale=True),
        Conventions(*_IMAGENET, 0.875),
        "facebook/dinov2-base",
        "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
        small_side=140,
    ),
}


class ImageNetwork(nn.Module):
    """Takes pixels from 0 to 1, flat or not, and does all preprocessing and augmentation on the device."""

    recipe: str
    shape: tuple[int, ...]
    size: int
    conventions: Conventions
    augment: bool = False
    precision: str = "float32"

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        network, conventions, x = (
            RECIPES[self.recipe].network,
            self.conventions,
            x.reshape(len(x), *self.shape),
        )
        if train and self.augment:
            x = crop_and_flip(self.make_rng("noise"), x)
        for axis, length in enumerate(self.shape[:2], 1):
            side = length if conventions.squash else min(self.shape[:2])
            # An image that must be enlarged has no margin to spare.
            side = max(round(side * conventions.crop), min(side, self.size))
            x = jax.lax.slice_in_dim(x, (length - side) // 2, (length - side) // 2 + side, axis=axis)
        x = jax.image.resize(x, (len(x), self.size, self.size, x.shape[3]), conventions.resampling).clip(0, 1)
        x = (x - jnp.array(conventions.mean, jnp.float32)) / jnp.array(conventions.std, jnp.float32)
        options: dict[str, Any] = {"epsilon": conventions.epsilon} if isinstance(network, ViT) else {}
        # Unasked, GPUs would multiply float32 as TF32, and TPUs as bfloat16.
        with jax.default_matmul_precision("highest" if self.precision == "float32" else "default"):
            return network.clone(parent=self, name="network", dtype=jnp.dtype(self.precision), **options)(
                x, train
            )


def crop_and_flip(key: jax.Array, images: jax.Array) -> jax.Array:
    """Shifts each image by up to an eighth of its side, and mirrors half of them."""
    margin = max(1, min(images.shape[1:3]) // 8)

    def augment(key: jax.Array, image: jax.Array) -> jax.Array:
        shift_key, flip_key = jax.random.split(key)
        padded = jnp.pad(image, [(margin, margin), (margin, margin), (0, 0)], "reflect")
        top, left = jax.random.randint(shift_key, (2,), 0, 2 * margin + 1)
        image = jax.lax.dynamic_slice(padded, (top, left, 0), image.shape)
        return jnp.where(jax.random.bernoulli(flip_key), image[:, ::-1], image)

    return jax.vmap(augment)(jax.random.split(key, len(images)), images)
