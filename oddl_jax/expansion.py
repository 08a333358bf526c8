"""The discrepancy estimate (Eq. 17) and the expansion test (Eq. 18)."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from continual_jax.numerics import Array
from oddl_jax.memory import Memory
from oddl_jax.selection import select_leaving

Loss = Callable[[jax.Array, jax.Array], jax.Array]


def zero_one(a: jax.Array, b: jax.Array) -> jax.Array:
    """1 where two predictions differ."""
    return (a != b).astype(jnp.float32)


def class_distance(a: jax.Array, b: jax.Array) -> jax.Array:
    """The gap between two class numbers, as the paper's authors use it. It depends on the numbering."""
    return jnp.abs(a.astype(jnp.float32) - b.astype(jnp.float32))


@functools.partial(jax.jit, static_argnames="loss")
def discrepancy(
    source: tuple[ArrayLike, ArrayLike],
    target: tuple[ArrayLike, ArrayLike],
    *,
    loss: Loss = zero_one,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
) -> jax.Array:
    """How differently two hypotheses disagree on two sets of samples (Eq. 17).

    `|mean_source L(h(x), h'(x)) - mean_target L(h(x), h'(x))|`. It estimates a lower bound on the
    discrepancy distance of Eq. 1, which is the supremum of this over all pairs.

    Args:
      source: the predictions of `h` and of `h'` on the source samples, each `[...,S]`.
      target: the same on the target samples, each `[...,T]`. Leading axes, such as components, broadcast.
      loss: compares two arrays of predictions, element by element.
      source_weights: `[...,S]` weights or a mask. With no weight at all, that mean is 0.
      target_weights: `[...,T]`, likewise.

    Returns:
      `[...]` estimates.

    Example:
      >>> agree, differ = jnp.array([[0, 1], [0, 1]]), jnp.array([[0, 1], [0, 0]])
      >>> float(discrepancy(agree, differ))
      0.5
    """
    return jnp.abs(_mean_loss(loss, source, source_weights) - _mean_loss(loss, target, target_weights))


def _mean_loss(loss: Loss, pair: tuple[ArrayLike, ArrayLike], weights: ArrayLike | None) -> jax.Array:
    first, second = (jnp.asarray(predictions) for predictions in pair)
    if not first.ndim or first.shape[-1:] != second.shape[-1:] or not first.shape[-1]:
        raise ValueError(
            f"both hypotheses must predict the same samples, got {first.shape} and {second.shape}"
        )
    losses = loss(*jnp.broadcast_arrays(first, second))
    if weights is None:
        return losses.mean(-1)
    losses, weights = jnp.broadcast_arrays(losses, jnp.asarray(weights, jnp.float32))
    total = weights.sum(-1)
    return jnp.where(weights > 0, losses * weights, 0).sum(-1) / jnp.where(total > 0, total, 1)


def should_expand(discrepancies: Array, threshold: float) -> jax.Array | np.bool:
    """Eq. 18: whether the memory is at least `threshold` away from every component. True if there is none."""
    return (discrepancies >= threshold).all()


class Assessment(NamedTuple):
    """How a full memory compares with the mixture.

    Attributes:
      discrepancies: `[K]`, infinite in unused slots.
      diversity: `[M]`, each sample's score (Eq. 19). Higher is newer.
    """

    discrepancies: Array
    diversity: Array


class Decision(NamedTuple):
    """What a full memory leads to. `refused` means that only `max_components` stopped an expansion."""

    expand: jax.Array
    refused: jax.Array
    leaving: jax.Array


@jax.jit
def step_keys(seed: int, samples_seen: Any) -> tuple[jax.Array, ...]:
    """The keys for the assessment and for the selection at one point of the stream."""
    return tuple(jax.random.split(jax.random.fold_in(jax.random.key(seed + 1), samples_seen)))


@functools.partial(jax.jit, static_argnums=0)
def decide(
    config: Any,
    assessment: Assessment,
    memory: Memory,
    num_frozen: int,
    num_components: int,
    key: jax.Array,
) -> Decision:
    """Grows the mixture and clears the memory (Eq. 18), or else makes room in it (Eq. 20)."""
    wanted = (config.max_components > 1) & (
        (num_frozen == 0) | should_expand(assessment[0], config.threshold)
    )
    refused = wanted & (num_frozen > 0) & (num_components >= config.max_components)
    leaving = select_leaving(memory, assessment.diversity, key, config.evict, config.selection)
    return Decision(wanted & ~refused, refused, jnp.where(wanted & ~refused, memory.used, leaving))


def warn_if_refused(refused: Any) -> None:
    if refused:
        warnings.warn("ODDL is at max_components: the last one learns all that is new", stacklevel=2)
