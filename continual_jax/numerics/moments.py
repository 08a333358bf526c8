"""Running statistics, as pure functions: column ranges, group means and scatter. Weight 0 marks padding."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.numerics import Array
from continual_jax.numerics.linalg import dot_products, matmul

# Narrower panels make slow products, and more of them make slow compilations.
_LEAST_PANEL, _MAX_PANELS = 384, 6
# A value is wild from this many ranges outside its column, far past any tail, if at most this share has it.
WILD, _RARE = 10, 0.02
#: From this many samples on, one is rare too.
ENOUGH_TO_TAME = 16
# The different wild values that can be found on each side of a column, and the share that makes a row wild.
_PEELS, _WILD_ROW = 3, 0.25
# Labels are below this, so that an owner and a label fit one int32.
LABELS = 1 << 16


class Ranges(NamedTuple):
    """Each column's least and greatest value."""

    low: Array
    high: Array

    @classmethod
    def empty(cls, dimension: int) -> Self:
        return cls(*(np.full(dimension, end, np.float32) for end in (np.inf, -np.inf)))

    def including(self, x: Array, mask: Array | None = None) -> "Ranges":
        """With the rows, or the single values, that `mask` marks."""
        low, high = (
            x if mask is None else jnp.where(mask.reshape(len(x), -1), x, end) for end in (np.inf, -np.inf)
        )
        return Ranges(jnp.minimum(self.low, low.min(0)), jnp.maximum(self.high, high.max(0)))

    def fences(self, x: jax.Array, weights: jax.Array, total: Array) -> "Ranges":
        """Where to winsorise `x`: a column's extremes are cut if they are rare and far from its other values.

        `total` is the weight of the stream so far, with `x`.
        """
        outer, few = self.including(x), jnp.maximum(_RARE * weights.sum(), total >= ENOUGH_TO_TAME)

        def peel(_: int, carry: tuple[Ranges, jax.Array]) -> tuple[Ranges, jax.Array]:
            core, wild = carry
            core = self.including(x, (x > core.low) & (x < core.high))
            margin = jnp.where(core.high > core.low, WILD * (core.high - core.low), jnp.inf)
            far = (x > core.high + margin) | (x < core.low - margin)
            rare = matmul(weights, far.astype(jnp.float32)) <= few
            return core, wild | (far & rare)

        def examine() -> Ranges:
            wild = jax.lax.fori_loop(0, _PEELS, peel, (outer, jnp.zeros(x.shape, bool)))[1]
            # A row that is mostly wild is so in the columns that are too sparse to judge too.
            return self.including(x, ~wild & (wild.mean(1, keepdims=True) < _WILD_ROW))

        return jax.lax.cond(
            (outer.high - outer.low > WILD * (self.high - self.low)).any(), examine, lambda: outer
        )

    @property
    def scale(self) -> jax.Array:
        """One over each range, so that units have no effect. It is 0 where its square would overflow."""
        widths = jnp.subtract(self.high, self.low)
        return jnp.where(widths > 1e-18, 1 / widths, 0)


def add_to_means(
    mass: Any, means: Any, x: Any, groups: Any, weights: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Adds each row of `x` to its group's total weight `[G]` and mean `[G,D]`.

    Returns:
      The new weights and means, and rows whose outer products are what `x` adds to the within-group scatter.
      That is Chan's update, with the shift of the mean spread over the rows, so only differences are squared.
    """
    means = jnp.asarray(means)
    total, offsets = mass + jax.ops.segment_sum(weights, groups, len(mass)), x - means[groups]
    divisor = jnp.where(total > 0, total, 1)
    shift = jax.ops.segment_sum((weights / divisor[groups])[:, None] * offsets, groups, len(mass))
    rows = offsets - shift[groups] / (1 + jnp.sqrt(mass / divisor))[groups, None]
    return total, means + shift, jnp.sqrt(weights)[:, None] * rows


def add_outer_products(total: jax.Array, rows: jax.Array) -> jax.Array:
    """`total + rows.T @ rows`, valid in the lower triangle only, which saves nearly half of the work."""
    width = max(_LEAST_PANEL, -(-len(total) // _MAX_PANELS))
    spans = [slice(start, start + width) for start in range(0, len(total), width)]
    panels = [jax.lax.optimization_barrier(rows[:, span].T) for span in spans]
    for i, j in zip(*np.tril_indices(len(spans)), strict=True):
        block = total[spans[i], spans[j]] + dot_products(panels[i], panels[j])
        total = jax.lax.dynamic_update_slice(total, block, (spans[i].start, spans[j].start))
    return total


def first_match(values: jax.Array, among: jax.Array, mask: jax.Array, bound: int = LABELS) -> jax.Array:
    """Where each of `values` first is in the masked `among`, or `len(among)`. All are below `bound`."""
    positions = jnp.where(mask, jnp.arange(len(among), dtype=jnp.int32), len(among))
    return jnp.full(bound, len(among), jnp.int32).at[among].min(positions)[values]


class Groups(NamedTuple):
    """The weight and mean of each group: one class of one owner, which is a task or a component.

    Groups fill the slots in order of arrival. A `size` past the number of slots means that some were lost.
    """

    owners: jax.Array  # [G]
    labels: jax.Array  # [G]
    mass: jax.Array  # [G]
    means: jax.Array  # [G,D]
    size: jax.Array

    @classmethod
    def empty(cls, slots: int, dimension: int) -> Any:
        integers = functools.partial(np.zeros, dtype=np.int32)
        moments = np.zeros(slots, np.float32), np.zeros((slots, dimension), np.float32)
        return cls._make([integers(slots), integers(slots), *moments, integers(())])

    @property
    def num_owners(self) -> jax.Array:
        return self.owners.max() + (self.size > 0)

    def locate(self, owners: jax.Array, labels: jax.Array, real: jax.Array) -> jax.Array:
        """Each row's slot if its group has one, and otherwise G + the group's first row."""
        codes = jnp.append(self.owners, owners) * LABELS + jnp.append(self.labels, labels)
        codes = jnp.where(jnp.append(self.mass > 0, real), codes, -1)
        ordered, positions = jax.lax.sort_key_val(codes, jnp.arange(len(codes), dtype=jnp.int32))
        return positions[jnp.searchsorted(ordered, codes[len(self.mass) :], method="scan_unrolled")]

    def add(
        self, found: jax.Array, x: Array, owners: Array, labels: Array, weights: Array
    ) -> tuple["Groups", jax.Array, jax.Array]:
        """Adds samples where `locate` `found` them. Also returns their slots, and `add_to_means`'s rows."""
        slots = len(self.mass)
        founds = (found == slots + jnp.arange(len(x))) & (weights > 0)
        numbers = self.size + founds.cumsum(dtype=jnp.int32) - 1
        # An index of `slots` is out of bounds, so its row is dropped.
        index, new = (
            jnp.where(found < slots, found, numbers[found - slots]),
            jnp.where(founds, numbers, slots),
        )
        mass, means, rows = add_to_means(self.mass, self.means, x, index, weights)
        return (
            Groups(
                self.owners.at[new].set(owners), self.labels.at[new].set(labels), mass, means, numbers[-1] + 1
            ),
            index,
            rows,
        )
