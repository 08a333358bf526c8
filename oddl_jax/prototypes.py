"""The default's test for new data. It stands for each class of each component by a prototype, its mean."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from continual_jax.numerics.linalg import matmul, row_argmin, squared_distances
from continual_jax.numerics.moments import Groups
from oddl_jax.expansion import Assessment, discrepancy
from oddl_jax.memory import Memory

#: With fewer samples, a prototype is too rough to say where its class is.
ESTABLISHED = 4
# A sample is new if the evaluator finds it three times as likely as any component does.
_MARGIN = math.log(3)
# The likelihood falls as this power of the squared distance, like a Student's t. It needs no bandwidth.
_TAIL = 3.0
# Added to squared distances, in units of the columns' ranges, so that a copy has a finite likelihood.
_FLOOR = 1e-4
# A known class is in a new place only if every prototype is this many times as far as its mean there.
_ELSEWHERE = 1.2
# A class surges if its share of the memory is this many times its share so far.
_SURGE = 2


class Comparison(NamedTuple):
    """Squared distances in units of the columns' ranges, and whether the labels agree."""

    distances: jax.Array  # [M,G], from the memory to the prototypes.
    same: jax.Array  # [M,G]
    among: jax.Array  # [M,M], within the memory.
    mates: jax.Array  # [M,M]. A sample is not its own mate.


def compare(prototypes: Groups, memory: Memory, scale: jax.Array) -> Comparison:
    x, means = ((points - memory.x[0]) * scale for points in (memory.x, prototypes.means))
    mates = (memory.y[:, None] == memory.y) & memory.used & ~jnp.eye(len(x), dtype=bool)
    same = (memory.y[:, None] == prototypes.labels) & (prototypes.mass > 0)
    return Comparison(squared_distances(x, means), same, squared_distances(x, x), mates)


def _log_joint(count: jax.Array, total: jax.Array, distance: jax.Array) -> jax.Array:
    distance *= count / (count + 1)  # A mean of n samples adds 1/n of the variance to the distance.
    return jnp.where(count > 0, jnp.log(count / total) - _TAIL * jnp.log(distance + _FLOOR), -jnp.inf)


def explain(prototypes: Groups, active: jax.Array, seen: Comparison) -> tuple[jax.Array, jax.Array]:
    """Each sample's best log p(x, y) under the `active` prototypes, and that one's owner."""
    owners, _, counts, _, _ = prototypes
    totals = jax.ops.segment_sum(counts, owners, len(counts))[owners]
    known = _log_joint((seen.same & active) * counts, totals, seen.distances)
    return known.max(1), owners[row_argmin(-known)]


def assess(
    prototypes: Groups, active: jax.Array, memory: Memory, seen: Comparison
) -> tuple[Assessment, jax.Array]:
    """Returns the assessment, and the component that explains each sample best, or else the newest.

    The two hypotheses in Eq. 17 are routers: the mixture's own, which never answers "new", and the one that
    may also pick the evaluator, which is the memory itself. Both go by the likelihood p(x, y).
    """
    (known, owners), counts, used = explain(prototypes, active, seen), prototypes.mass, memory.used
    # Each side leaves the sample itself out, so a class seen once is as new to its owner as to anyone.
    count = seen.mates.sum(1, dtype=jnp.float32)
    shares = seen.mates / jnp.maximum(count, 1)[:, None]
    to_mean = jnp.maximum((shares * (seen.among - matmul(shares, seen.among) / 2)).sum(1), 0)
    new = _log_joint(count, jnp.asarray(memory.size - 1), to_mean) >= known + _MARGIN
    # A known class in another's place is not new. It is noise, or a matter for `oddl_jax.drift`.
    firm = active & (counts >= ESTABLISHED)
    nearest = jnp.where(firm, seen.distances, jnp.inf).min(1)
    gains = nearest - _ELSEWHERE * to_mean * count / (count + 1)
    # Its mates must agree, because in few dimensions chance moves a mean far enough for single samples.
    elsewhere = (gains > 0) & (matmul(shares, gains) > 0)
    # A class that was rare until now is new too, as at a blurry boundary, if it is in its own place.
    surging = count * (counts * active).sum() > _SURGE * memory.size * (seen.same * counts * active).sum(1)
    at_home = jnp.where(seen.same & firm, seen.distances, jnp.inf).min(1) <= _ELSEWHERE * nearest
    new &= ~(seen.same & firm).any(1) | elsewhere | (surging & at_home)

    # The source samples are the newest component's own. Those whose class it has seen once count as new.
    newest = (prototypes.owners * active).max()
    weights, never = jnp.where(prototypes.owners == newest, counts, 0), jnp.zeros_like
    source, target = (never(counts == 1), counts == 1), (never(new), new)
    estimate = discrepancy(source, target, source_weights=weights, target_weights=used)
    # A memory that is more familiar than those samples is no reason to grow.
    estimate *= new.mean(where=used) * weights.sum() > (weights == 1).sum()
    return Assessment(estimate[None], new.astype(jnp.float32)), jnp.where(new, newest, owners)
