"""A neural component: a classifier (Eq. 12) and a variational autoencoder (Eq. 13)."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from continual_jax.nn.convolution import convolution
from continual_jax.nn.layers import MLP, Classifier

_CONV_CHANNELS = (32, 64, 128)


class ConvEncoder(nn.Module):
    shape: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), *self.shape)
        for channels in _CONV_CHANNELS:
            x = nn.relu(convolution(x, channels, 4, 2, "SAME"))
        return x.reshape(len(x), -1)


class ConvDecoder(nn.Module):
    """Each layer doubles the side by moving channels into space, which is cheaper than transposing."""

    shape: tuple[int, ...]

    @nn.compact
    def __call__(self, z: jax.Array) -> jax.Array:
        height, width = (-(-side // 2 ** len(_CONV_CHANNELS)) for side in self.shape[:2])
        x = nn.Dense(height * width * _CONV_CHANNELS[-1])(z).reshape(len(z), height, width, -1)
        for channels in (*_CONV_CHANNELS[-2::-1], self.shape[2]):
            x = convolution(nn.relu(x), 4 * channels, 3, 1, "SAME").reshape(
                len(z), height, width, 2, 2, channels
            )
            height, width = 2 * height, 2 * width
            x = x.swapaxes(2, 3).reshape(len(z), height, width, channels)
        return x[:, : self.shape[0], : self.shape[1]].reshape(len(z), -1)


class VAE(nn.Module):
    """A Gaussian VAE whose reconstruction term is the squared error."""

    dimension: int
    hidden: int
    latent: int
    #: The image's shape, if the inputs are pixels from 0 to 1. Colour images get convolutions.
    image: tuple[int, ...] | None

    @property
    def in_colour(self) -> bool:
        return self.image is not None and self.image[2] == 3

    def setup(self) -> None:
        colour = self.image if self.in_colour else None
        self.encoder = nn.Sequential(
            [ConvEncoder(colour) if colour else MLP((self.hidden,)), nn.Dense(2 * self.latent)]
        )
        self.decoder = (
            ConvDecoder(colour) if colour else nn.Sequential([MLP((self.hidden,)), nn.Dense(self.dimension)])
        )

    def decode(self, z: jax.Array) -> jax.Array:
        return nn.sigmoid(self.decoder(z)) if self.image else self.decoder(z)

    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        """Each sample's ELBO. Outside training it is taken at the posterior mean, and so is repeatable."""
        mean, log_variance = jnp.split(self.encoder(x), 2, axis=1)
        log_variance = jnp.clip(log_variance, -20, 20)
        z = mean
        if train:
            z += jnp.exp(log_variance / 2) * jax.random.normal(self.make_rng("noise"), mean.shape, mean.dtype)
        divergence = 0.5 * (mean**2 + jnp.exp(log_variance) - 1 - log_variance).sum(1)
        return -((self.decode(z) - x) ** 2).sum(1) - divergence


class Component(nn.Module):
    """A classifier, and a VAE of the classifier's inputs."""

    trunk: nn.Module
    vae: VAE
    num_classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> tuple[jax.Array, jax.Array]:
        """Returns logits `[B,C]` and ELBOs `[B]`."""
        return Classifier(self.trunk, self.num_classes)(x, train), self.vae(x, train)

    def generate(self, key: jax.Array, count: int) -> jax.Array:
        return self.vae.decode(jax.random.normal(key, (count, self.vae.latent), jnp.float32))
