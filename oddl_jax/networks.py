"""A neural component: a classifier (Eq. 12) and a variational autoencoder (Eq. 13)."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from continual_jax.networks import MLP, Classifier


class VAE(nn.Module):
    """A Gaussian VAE whose reconstruction term is the squared error."""

    dimension: int
    hidden: int
    latent: int
    #: Squashes the output to the range 0 to 1.
    pixels: bool

    def setup(self) -> None:
        self.encoder = nn.Sequential([MLP((self.hidden,)), nn.Dense(2 * self.latent)])
        self.decoder = nn.Sequential([MLP((self.hidden,)), nn.Dense(self.dimension)])

    def decode(self, z: jax.Array) -> jax.Array:
        return nn.sigmoid(self.decoder(z)) if self.pixels else self.decoder(z)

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
