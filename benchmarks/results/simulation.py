"""GKDE's Eq. 11 against many KDEs of one known density."""

import jax
import jax.numpy as jnp
import numpy as np

from gkde_jax import kde_log_density
from gkde_jax.theory import kde_bias, kde_variance

ANCHORS, REPEATS = 1500, 20_000
_MODES = np.array([[-1.0, 0.0], [1.5, 0.5]], np.float32)


def _density(z: jax.Array) -> jax.Array:
    return jax.scipy.stats.norm.pdf(z, _MODES).prod(1).mean()


def simulate(bandwidth: float) -> dict[str, float]:
    """The bias and variance at one mode of a mixture of two unit Gaussians."""
    rng, z = np.random.default_rng(0), jnp.asarray(_MODES[:1])
    anchors = _MODES[rng.integers(2, size=(REPEATS, ANCHORS))] + rng.standard_normal(
        (REPEATS, ANCHORS, 2), np.float32
    )
    estimates = np.exp(kde_log_density(z, anchors, bandwidth)[0], dtype=np.float64)
    return {
        "bias": float(estimates.mean() - _density(z[0])),
        "bias_error": float(estimates.std() / REPEATS**0.5),
        "predicted_bias": float(kde_bias(_density, z, bandwidth)[0]),
        "variance": float(estimates.var()),
        "predicted_variance": float(kde_variance(_density, z, bandwidth, ANCHORS)[0]),
    }
