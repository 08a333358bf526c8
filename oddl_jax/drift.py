"""The default's test for a changed meaning: known labels that turn up where other classes were.

Eq. 17's hypotheses are the mixture, which has a label at its own prototype, and an evaluator, which has it at
the prototype nearest to its later samples in the memory. Each sample votes on whether the evaluator is right.
The votes add up in Page's CUSUM tests: one for the whole stream, and one for each class's place.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.numerics.linalg import matmul, row_argmin
from continual_jax.numerics.moments import LABELS, Groups
from oddl_jax.expansion import discrepancy
from oddl_jax.memory import Memory
from oddl_jax.prototypes import ESTABLISHED, Comparison

# Net votes that show a change: over all classes, or for one class's place with half as many for another's.
# One class that strays may be a run of hard samples, or a sorted column, so it never counts alone.
_OVERALL, _FOR_A_CLASS = 18, 12
# They rise by this times the usual share of votes for a move, and fall to this once there has been a change.
_NOISE, _AGAIN = 5, 0.7
# Once there is a change, this many show that a class is part of it.
_INVOLVED = 3
# A label has moved if its mean's squared distance to the other prototype is under this share of its own's.
_NEARER = 0.5
# A group is rare beside another if it has under this share of its samples.
_COMPARABLE = 0.5
# A class is in the stream if it has come within this many times the mean gap between a class's samples.
_PATIENCE = 8
# An earlier concept is back if it has a place for this share of the samples that moved.
_EXPLAINED = 0.6
# The concepts that can be returned to. The one that was left longest ago is overwritten.
_CONCEPTS = 32


class Drift(NamedTuple):
    """Which groups are set aside, and the evidence from samples that have left the memory."""

    suspended: Any  # [G]
    concepts: Any  # [K,G], the groups that were in use when each earlier concept was left, latest first.
    last_seen: Any  # [G], the stream's position when each group's label last came.
    claims: Any  # [G], the CUSUM of the votes that another label has taken a group's place.
    overall: Any
    #: All the votes against and for, which are Eq. 17's source.
    votes: Any

    @classmethod
    def empty(cls, slots: int) -> "Drift":
        masks = np.zeros(slots, bool), np.zeros((_CONCEPTS, slots), bool)
        return cls(
            *masks, np.zeros(slots, np.int32), *(np.zeros(shape, np.float32) for shape in (slots, (), 2))
        )

    def for_slots(self, slots: np.ndarray) -> "Drift":
        """For groups that were in these slots, or for -1 are new."""
        return Drift._make([*(a[..., slots] * (slots >= 0) for a in self[:4]), *self[4:]])

    def active(self, prototypes: Groups) -> jax.Array:
        return (prototypes.mass > 0) & ~self.suspended


class Ballot(NamedTuple):
    votes: jax.Array  # [M]: 1 if the sample's label has moved, -1 if not, and 0 if it cannot say.
    claims: jax.Array  # [M,G], the same for each group's place.
    own: jax.Array  # [M], the squared distance to the label's own prototype.
    rival: jax.Array  # [M], and to that of the label whose place it may have taken.


def vote(prototypes: Groups, active: jax.Array, memory: Memory, seen: Comparison) -> Ballot:
    later, firm = jnp.triu(seen.mates), active & (prototypes.mass >= ESTABLISHED)
    # A class's minor groups may be its label noise, which lies on other classes.
    largest = jax.ops.segment_max(prototypes.mass * active, prototypes.labels, len(active))[prototypes.labels]
    main = firm & (prototypes.mass >= _COMPARABLE * largest)
    shares = later / jnp.maximum(later.sum(1, keepdims=True), 1).astype(jnp.float32)
    from_mates, between = matmul(shares, seen.distances), (shares * seen.among).sum(1)

    def nearest(among: jax.Array) -> tuple[jax.Array, ...]:
        index = row_argmin(jnp.where(among, from_mates, jnp.inf))
        return index, *(a[jnp.arange(len(index)), index] for a in (seen.distances, from_mates))

    (home, own, mates_own), (place, rival, mates_rival) = (
        nearest(firm & seen.same),
        nearest(main & ~seen.same),
    )
    judged = later.any(1) & (firm & seen.same).any(1) & (main & ~seen.same).any(1)
    # (x - p)·(mates' mean - p) is an unbiased estimate of |the label's mean - p|², whatever the noise.
    to_own, to_rival = own + mates_own - between, rival + mates_rival - between
    picked = mates_rival < mates_own
    votes = jnp.float32(judged * jnp.where(picked & (rival < own) & (to_rival < _NEARER * to_own), 1, -1))
    # A rare label may have been only noise so far. It takes another's place only if that one has left it.
    left = matmul(votes, jnp.float32(seen.same))[place] > 0
    votes *= (votes < 0) | left | (prototypes.mass[home] >= _COMPARABLE * prototypes.mass[place])
    about = jnp.where(picked, prototypes.labels[place], memory.y)
    return Ballot(votes, votes[:, None] * ((about[:, None] == prototypes.labels) & active), own, rival)


def _from_each_on(values: jax.Array) -> jax.Array:
    return matmul(np.tri(len(values), dtype=np.float32).T, values)


def _cusum(before: jax.Array, values: jax.Array) -> jax.Array:
    """Page's statistic after `values`: the greatest sum of the latest ones."""
    sums = _from_each_on(values)
    return jnp.maximum(jnp.maximum(before + sums[0], sums.max(0)), 0)


def _several(labels: Any, mask: jax.Array) -> jax.Array:
    return jnp.where(mask, labels, LABELS).min() < jnp.where(mask, labels, -1).max()


def has_changed(drift: Drift, prototypes: Groups, memory: Memory, ballot: Ballot) -> tuple[Any, Any]:
    """Whether labels have changed their meaning: most of them, and at least some."""
    unit = (1 + _NOISE * drift.votes[1] / (drift.votes.sum() + 1)) * jnp.where(
        drift.concepts.any(), _AGAIN, 1
    )
    overall, claims = _cusum(drift.overall, ballot.votes) / unit, _cusum(drift.claims, ballot.claims) / unit
    most = (overall >= _OVERALL) & _several(prototypes.labels, claims > 0)
    some = (claims.max() >= _FOR_A_CLASS) & _several(prototypes.labels, claims >= _FOR_A_CLASS / 2)
    return most, (most | some) & _several(memory.y, ballot.votes > 0)


def count(drift: Drift, ballot: Ballot, same: jax.Array, leaving: jax.Array, position: Any) -> Drift:
    """Keeps the evidence of the samples that leave the memory."""
    votes = ballot.votes * leaving
    return drift._replace(
        last_seen=jnp.where((same & leaving[:, None]).any(0), position, drift.last_seen),
        claims=_cusum(drift.claims, ballot.claims * leaving[:, None]),
        overall=_cusum(drift.overall, votes),
        votes=drift.votes + (votes[:, None] == np.array([-1, 1], np.float32)).sum(0, dtype=jnp.float32),
    )


class Switch(NamedTuple):
    drift: Drift
    returned: jax.Array
    after: jax.Array  # [M], the samples that came after the change.
    discrepancy: jax.Array


def switch(
    drift: Drift,
    prototypes: Groups,
    memory: Memory,
    seen: Comparison,
    ballot: Ballot,
    most: Any,
    position: Any,
) -> Switch:
    """Goes back to an earlier concept if one fits the samples since the change, or else starts a new one."""
    active, claimed = drift.active(prototypes), _cusum(drift.claims, ballot.claims) >= _INVOLVED
    evidence = jnp.where(most, ballot.votes, ballot.votes * ((ballot.claims != 0) & claimed).any(1))
    after = memory.used & (jnp.arange(len(memory.y)) >= _from_each_on(evidence).argmax())
    moved = after & (ballot.votes > 0)

    # If most have moved, so has a class of the stream that has not been seen in its place since.
    nearest = jnp.where(active, seen.distances, jnp.inf).argmin(1)
    at_home = (
        matmul(after * jnp.where(prototypes.labels[nearest] == memory.y, 1.0, -1.0), jnp.float32(seen.same))
        > 0
    )
    gap = jnp.float32(memory.size) ** 2 / (seen.mates & memory.used[:, None]).sum(dtype=jnp.float32)
    current = seen.same.any(0, where=memory.used[:, None]) | (
        position - memory.size - drift.last_seen < _PATIENCE * gap
    )
    fresh = active & ~(claimed | (most & current & ~at_home))

    def restored(concept: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The groups in use on a return to it, its share of the moved samples, and its distance to all."""
        known = jnp.zeros(LABELS, bool).at[prototypes.labels].max(concept)[prototypes.labels]
        mask = concept | (active & ~known)
        own = jnp.where(seen.same & mask, seen.distances, jnp.inf).min(1)
        share = (own < (ballot.own + 2 * ballot.rival) / 3).mean(where=moved)
        return mask, share, own.sum(where=after & jnp.isfinite(own))

    masks, shares, costs = jax.lax.map(restored, drift.concepts)
    fits = drift.concepts.any(1) & (shares >= _EXPLAINED)
    best, returned = jnp.where(fits, costs, jnp.inf).argmin(), fits.any()
    # The concept that is left goes first, and the one that returns drops out.
    rows = jnp.arange(_CONCEPTS)
    concepts = drift.concepts[rows - (~returned | (rows <= best))].at[0].set(active)
    suspended = (prototypes.mass > 0) & ~jnp.where(returned, masks[best], fresh)
    estimate = discrepancy(
        (np.zeros(2, bool), np.array([False, True])),
        (jnp.zeros_like(moved), moved),
        source_weights=drift.votes,
        target_weights=after & (ballot.votes != 0),
    )
    drift = drift._replace(
        suspended=suspended, concepts=concepts, claims=0 * drift.claims, overall=0 * drift.overall
    )
    return Switch(drift, returned, after, estimate)
