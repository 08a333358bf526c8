"""Merges neighbours by Ward's cost, `|a - b|² m_a m_b / (m_a + m_b)`, many pairs in each round."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from continual_jax.numerics.linalg import dot_products

# A round moves at most this share of the rows. With more, too many would pick partners that move too.
_MOVING = 1 / 8


def is_lone(mass: jax.Array, peak: jax.Array) -> jax.Array:
    """Whether a row is one sample, which must not stay an anchor. A weight of 2 counts as two."""
    return (mass > 0) & (peak == mass) & (mass < 2)


def count_rows(mass: jax.Array, peak: jax.Array, groups: jax.Array, slots: int) -> jax.Array:
    """`[slots,2]`: each group's rows in use, and its lone ones."""
    return jax.ops.segment_sum(
        jnp.stack([mass > 0, is_lone(mass, peak)], 1).astype(jnp.float32), groups, slots
    )


def _cheapest(cost: jax.Array) -> jax.Array:
    """`argmin` of positive columns, as a `min` with the row in the lowest bits: several times quicker."""
    low = (1 << (len(cost) - 1).bit_length()) - 1
    keys = cost.view(jnp.int32) & ~low | jnp.arange(len(cost), dtype=jnp.int32)[:, None]
    return keys.view(jnp.float32).min(0).view(jnp.int32) & low


class Merged(NamedTuple):
    """Each row's weight (0 if it was absorbed), its heaviest sample's, and the row that holds it now."""

    mass: jax.Array
    peak: jax.Array
    homes: jax.Array
    rounds: jax.Array


def merge_neighbours(z: jax.Array, mass: jax.Array, peak: jax.Array, groups: jax.Array, limit: int) -> Merged:
    """Merges within each group until it has at most `limit` rows, and none is lone unless it is the only one.

    Lone rows move first, and then the lightest, which keeps the anchors' sizes even.

    Args:
      z: `[T,D]` points, centred within each group.
      mass: `[T]` weights, and 0 for padding.
      peak: `[T]`, the weight of each row's heaviest sample.
      groups: `[T]`, each below T.
      limit: the most rows that a group keeps.
    """
    rows, count = jnp.arange(len(z), dtype=jnp.int32), max(1, int(len(z) * _MOVING))
    turns, first = rows[:count], mass

    def merge_round(carry: tuple) -> tuple:
        # products[i, p] is row i's mean times point p. A merge averages its rows, so D plays no part here.
        products, (mass, peak, homes, rounds), _ = carry
        lone, (size, lones) = is_lone(mass, peak), count_rows(mass, peak, groups, len(z))[groups].T
        due = (mass > 0) & (size > 1) & jnp.where(lones > 0, lone, size > limit)
        movers = jax.lax.top_k(jnp.where(due, -mass, -jnp.inf), count)[1]
        own, excess, moving = groups[movers], size[movers] - limit, products[movers]
        ahead = ((own[:, None] == own) & (turns[:, None] > turns)).sum(1, dtype=jnp.float32)
        valid, crowded = due[movers] & (lone[movers] | (ahead < excess)), excess > 0
        # With room to spare the denominator is left out, so lone rows pair up and more anchors remain.
        weights = mass[:, None] / jnp.where(crowded, mass[:, None] + mass[movers], 1)
        terms = (
            jnp.c_[moving.T, products[homes, rows]] * jnp.where(first > 0, first / mass[homes], 0)[:, None]
        )
        across, norms = jnp.split(jax.ops.segment_sum(terms, homes, len(z)), [count], axis=1)
        cost = jnp.clip((norms + norms[movers].T - 2 * across) * weights, 1e-36, 1e37)
        allowed = (groups[:, None] == own) & (rows[:, None] != movers) & (mass[:, None] > 0)
        partners = _cheapest(jnp.where(allowed, cost, 1e38))

        # A row that an earlier mover has picked stays where it is. So the first mover always succeeds.
        asked = jnp.where(valid, turns, count)
        turn_of, caller = (jnp.full(len(z), count).at[index].min(asked) for index in (movers, partners))
        stays = (turn_of == count) | (caller < turn_of)
        # A partner takes one row a round, unless its group is crowded and it is much the heavier.
        welcome = (caller[partners] == turns) | (crowded & (mass[partners] >= 2 * mass[movers]))
        moves = ~stays[movers] & stays[partners] & welcome

        targets = rows.at[movers].set(jnp.where(moves, partners, movers))
        total, gaps = jax.ops.segment_sum(mass, targets, len(z)), moving - products[partners]
        # Copies of one sample hide nothing.
        heaviest = jnp.where(abs(gaps).sum(1) > 0, peak[movers], peak[movers] + peak[partners])
        peak = peak.at[partners].max(moves * heaviest)
        products = products.at[partners].add(
            jnp.where(moves, mass[movers] / total[partners], 0)[:, None] * gaps
        )
        return products, Merged(total, peak, targets[homes], rounds + 1), valid.sum(dtype=jnp.float32) > 0

    start = dot_products(z, z), Merged(mass, peak, rows, jnp.int32(0)), True
    return jax.lax.while_loop(lambda carry: carry[2], merge_round, start)[1]
