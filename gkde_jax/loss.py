"""The GKDE training objective: Eq. 4 and 5, or the posterior of Eq. 7."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from continual_jax.devices import with_auto_axes
from gkde_jax.density import check_kde_arguments, log_density

LOSS_FORMS = ("paper", "posterior")


def kde_loss(
    z: ArrayLike,
    labels: ArrayLike,
    anchors: ArrayLike,
    bandwidth: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    priors: ArrayLike | None = None,
    form: str = "paper",
    clip: float = -700.0,
    block_size: int | None = None,
) -> jax.Array:
    """The kernel-density loss of each example.

    With `k_j` the density of class `j` (see `kde_log_density`) and `π_j` its prior:

    - `"paper"`: `-π_y l_y + Σ_{j≠y} π_j l_j`, where `l_j = max(log k_j(z), clip)`. The second term
      rewards ever longer embeddings, so scale `z` to unit length.
    - `"posterior"`: `-log(π_y k_y(z) / Σ_j π_j k_j(z))`.

    Args:
      z: `[B,d]` embeddings.
      labels: `[B]` integers in `[0, C)`. Any other label gives NaN.
      anchors: `[C,N,d]` kernel centres. Pass them through `stop_gradient` to hold them fixed.
      bandwidth: a scalar or `[d]` standard deviation, or the `[d,d]` covariance matrix H.
      mask: `[C,N]`, true for the anchors that count. A class with none takes no part in the loss, and
        its own examples have a posterior loss of 0.
      priors: `[C]` class probabilities. The default is uniform over the classes that have anchors.
      form: `"paper"` or `"posterior"`.
      clip: the paper form's floor on log-densities.
      block_size: as in `kde_log_density`.

    Returns:
      `[B]` losses.

    Example:
      >>> anchors = jnp.array([[[0.0]], [[2.0]]])
      >>> round(float(kde_loss(jnp.zeros((1, 1)), jnp.array([0]), anchors, 1.0)[0]), 4)
      -1.0
    """
    check_kde_arguments(z, anchors, bandwidth, mask, block_size)
    if form not in LOSS_FORMS:
        raise ValueError(f"form must be one of {LOSS_FORMS}, got {form!r}")
    if np.shape(labels) != np.shape(z)[:1] or not jnp.issubdtype(jnp.result_type(labels), jnp.integer):
        raise ValueError(f"expected integer labels of shape {np.shape(z)[:1]}, got {np.shape(labels)}")
    if priors is not None and np.shape(priors) != np.shape(anchors)[:1]:
        raise ValueError(f"expected priors of shape {np.shape(anchors)[:1]}, got {np.shape(priors)}")
    return _loss(z, labels, anchors, bandwidth, mask, priors, clip, form, block_size)


@functools.partial(jax.jit, static_argnames=("form", "block_size"))
def _loss(
    z: jax.Array,
    labels: jax.Array,
    anchors: jax.Array,
    bandwidth: jax.Array,
    mask: jax.Array | None,
    priors: jax.Array | None,
    clip: float,
    form: str,
    block_size: int | None,
) -> jax.Array:
    log_k = log_density(z, anchors, bandwidth, mask, block_size)
    return with_auto_axes(functools.partial(_from_densities, form), z)(log_k, labels, mask, priors, clip)


def _from_densities(
    form: str,
    log_k: jax.Array,
    labels: jax.Array,
    mask: jax.Array | None,
    priors: jax.Array | None,
    clip: float,
) -> jax.Array:
    classes, dtype = log_k.shape[1], log_k.dtype
    present = jnp.ones(classes, bool) if mask is None else mask.any(1)
    priors = 1 / jnp.maximum(present.sum(dtype=dtype), 1) if priors is None else priors.astype(dtype)
    priors, log_k = jnp.where(present, priors, 0)[None], jnp.where(present[None], log_k, 0)
    own = labels[:, None] == jnp.arange(classes)[None]
    if form == "paper":
        loss = (jnp.where(own, -priors, priors) * jnp.maximum(log_k, clip)).sum(1)
    else:
        possible = priors > 0
        joint = jnp.where(possible, log_k + jnp.log(jnp.where(possible, priors, 1)), jnp.finfo(log_k).min)
        loss = -jnp.where(own & possible, jax.nn.log_softmax(joint), 0).sum(1)
    return jnp.where(own.any(1), loss, jnp.nan)
