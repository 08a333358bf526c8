"""The named image networks, each with its own preprocessing."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from continual_jax.backbones.resnet import ResNet18
from continual_jax.backbones.vit import ViT

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_HALF = (0.5,) * 3, (0.5,) * 3


class Recipe(NamedTuple):
    """A network, its weights on the Hugging Face hub, and what their publisher does to an image."""

    network: nn.Module
    repository: str | None
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop: float = 1.0
    resampling: str = "cubic"


RECIPES = {
    "resnet18": Recipe(ResNet18(), "timm/resnet18.a1_in1k", *_IMAGENET, 0.95),
    "slim_resnet18": Recipe(ResNet18(slim=True), None, *_HALF),
    "vit_b16": Recipe(ViT(768, 16, epsilon=1e-12), "google/vit-base-patch16-224", *_HALF, 1.0, "linear"),
    "vit_tiny": Recipe(ViT(192, 16), "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", *_HALF, 0.9),
    "dinov2_small": Recipe(ViT(384, 14, layer_scale=True), "facebook/dinov2-small", *_IMAGENET, 0.875),
}


class ImageNetwork(nn.Module):
    """Takes pixels from 0 to 1, flat or not, and does all preprocessing and augmentation on the device."""

    recipe: str
    shape: tuple[int, ...]
    size: int
    augment: bool = False
    precision: str = "float32"

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        recipe, x = RECIPES[self.recipe], x.reshape(len(x), *self.shape)
        if train and self.augment:
            x = crop_and_flip(self.make_rng("noise"), x)
        # An image that must be enlarged has no margin to spare.
        side = min(self.shape[:2])
        side = max(round(side * recipe.crop), min(side, self.size))
        top, left = ((n - side) // 2 for n in self.shape[:2])
        x = x[:, top : top + side, left : left + side]
        x = jax.image.resize(x, (len(x), self.size, self.size, x.shape[3]), recipe.resampling).clip(0, 1)
        x = (x - jnp.array(recipe.mean, jnp.float32)) / jnp.array(recipe.std, jnp.float32)
        return recipe.network.clone(parent=self, name="network", dtype=jnp.dtype(self.precision))(x, train)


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
