"""The leading bias and variance of a Gaussian KDE (Eq. 11). Both hold as the bandwidth shrinks."""

import math
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

#: A twice differentiable density: `[d]` -> a scalar.
Density = Callable[[jax.Array], jax.Array]


def _covariance(bandwidth: ArrayLike, z: jax.Array) -> jax.Array:
    chex.assert_rank(z, 2)
    bandwidth = jnp.asarray(bandwidth)
    return bandwidth if bandwidth.ndim == 2 else jnp.diag(jnp.broadcast_to(bandwidth**2, z.shape[1]))


def kde_bias(density: Density, z: jax.Array, bandwidth: ArrayLike) -> jax.Array:
    """`tr(H ∇²k(z)) / 2` at each of the `[B,d]` points. The bandwidth is as in `kde_log_density`."""
    return (jax.vmap(jax.hessian(density))(z) * _covariance(bandwidth, z)[None]).sum((1, 2)) / 2


def kde_variance(density: Density, z: jax.Array, bandwidth: ArrayLike, num_anchors: int) -> jax.Array:
    """`R(K) k(z) / (n |H|^½)` at each of the `[B,d]` points, where `R(K) = (4π)^(-d/2)`.

    Example:
      >>> round(float(kde_variance(lambda z: jnp.ones(()), jnp.zeros((1, 1)), 0.1, 10)[0]), 4)
      0.2821
    """
    log_volume = jnp.linalg.slogdet(4 * math.pi * _covariance(bandwidth, z))[1] / 2
    return jnp.exp(jnp.log(jax.vmap(density)(z) / num_anchors) - log_volume)
