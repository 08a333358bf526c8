"""A sketch of how samples differ from their anchors. The search adds it to anchors, to make realistic probes.

Each slot sums offsets with Gaussian coefficients, four or more at a time, so anchor + slot is no sample.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

#: So many groups get a block of slots of their own. Later ones share, which makes their probes too easy.
BLOCKS, _SLOTS_A_GROUP = 128, 16
_SLOTS = BLOCKS * _SLOTS_A_GROUP
_MIXED = 4


class Residuals(NamedTuple):
    """Each slot's `Σ g w offset` `[R,D]`, for coefficients g and weights w, and two normalisers `[R]`."""

    sums: jax.Array
    #: `Σ g² w²`. Over its root, a sum is distributed like one offset.
    variance: jax.Array
    #: `Σ g² w`. Over its root, a sum's outer product is an orthogonal part of the weighted scatter.
    mass: jax.Array

    def over_root(self, squares: jax.Array, slots: Any) -> jax.Array:
        """The sums in `slots` over the root of a normaliser. A slot of -1 gives zeros."""
        factors = jnp.where((slots >= 0) & (squares[slots] > 0), jax.lax.rsqrt(squares[slots]), 0)
        return self.sums[slots] * factors[:, None]

    def mean_squares(self, groups: Any, scale: jax.Array) -> jax.Array:
        """The mean squared length of each group's scaled offsets."""
        slots = slot(groups[:, None], np.arange(_SLOTS_A_GROUP))
        return ((self.sums * scale) ** 2).sum(1)[slots].sum(1) / jnp.maximum(
            self.variance[slots].sum(1), 1e-37
        )


def empty(dimension: int) -> Residuals:
    return Residuals._make(np.zeros(shape, np.float32) for shape in [(_SLOTS, dimension), _SLOTS, _SLOTS])


def slot(group: Any, number: Any) -> Any:
    """A group's slots, in rotation."""
    return (group * _SLOTS_A_GROUP + number % _SLOTS_A_GROUP) % _SLOTS


def add(old: Residuals, offsets: Any, weights: Any, groups: Any, firsts: Any, totals: Any) -> Residuals:
    """Adds the offsets that have a weight. A group's rows are adjacent, and start at `firsts`.

    `totals` is each group's weight so far, which turns its rotation.
    """
    ends = (weights > 0).cumsum()
    rank = ends - 1 - (ends - (weights > 0))[firsts]
    # A last batch of fewer is left out. Rows without a weight must not count: padding is in group 0.
    counts = jnp.zeros_like(rank).at[firsts].add(jnp.int32(weights > 0))[firsts]
    batch, complete = rank // _MIXED, counts // _MIXED
    coefficients = jnp.where(
        batch < complete, np.random.default_rng(0).standard_normal(len(rank), np.float32), 0
    )
    slots = slot(groups, batch + (totals[groups] / _MIXED % _SLOTS_A_GROUP).astype(jnp.int32))
    terms = (
        (coefficients * weights)[:, None] * offsets,
        (coefficients * weights) ** 2,
        coefficients**2 * weights,
    )
    return Residuals(*(total.at[slots].add(term) for total, term in zip(old, terms, strict=True)))


def draw(mass: np.ndarray, groups: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """For each of `groups`, one of its fullest slots. About `count` different slots are drawn in all."""
    slots = slot(groups[:, None], np.arange(_SLOTS_A_GROUP))
    slots = np.take_along_axis(slots, np.argsort(-mass[slots], axis=1, kind="stable"), 1)
    choices = np.clip((mass[slots] > 0).sum(1), 1, max(1, count // len(np.unique(groups))))
    return slots[np.arange(len(groups)), rng.integers(choices)]
