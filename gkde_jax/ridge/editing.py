"""Corrects a summary: drops or joins its groups, takes samples back, or adds another summary.

It works on the host, without padding, because shapes depend on the values.
"""

import dataclasses
from typing import Any, Self

import jax
import numpy as np

from continual_jax.numerics.batching import bucket, pad_rows, padded_like
from continual_jax.numerics.moments import WILD, Groups, Ranges
from gkde_jax.config import PoolConfig
from gkde_jax.ridge.residuals import BLOCKS, Residuals
from gkde_jax.ridge.summary import Anchors, Summary, compiled_merge

# What is left of a weight, under this share of it, is rounding.
_ROUNDING = 1e-5
_BY_GROUP = "owners", "labels", "mass", "means", "origins"


@dataclasses.dataclass(frozen=True)
class Draft:
    """The parts of a `Summary` that are in use."""

    anchors: Any
    #: `[G]` each, but for the means `[G,D]`. `origins` is the group's slot in the first summary, or -1.
    owners: np.ndarray
    labels: np.ndarray
    mass: np.ndarray
    means: np.ndarray
    origins: np.ndarray
    scatter: np.ndarray
    ranges: Any
    #: The sketch in blocks `[B,S,...]`, and the first group that each holds, or -1.
    residuals: Any
    holders: np.ndarray
    samples_seen: float

    @classmethod
    def of(cls, summary: Summary) -> Self:
        anchors, groups, scatter, ranges, residuals, _, seen = jax.device_get(summary)
        owners, labels, mass, means = (column[: groups.size] for column in groups[:4])
        blocks = np.arange(BLOCKS)
        return cls(
            _rows(anchors, anchors.mass > 0),
            owners,
            labels,
            mass.astype(np.float64),
            means.astype(np.float64),
            np.arange(groups.size),
            np.tril(scatter).astype(np.float64) + np.tril(scatter, -1).T,
            ranges,
            jax.tree.map(lambda a: a.reshape(BLOCKS, -1, *a.shape[1:]), residuals),
            np.where(blocks < groups.size, blocks, -1),
            float(seen),
        )

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def plus(self, other: Self, shift: np.ndarray) -> Self:
        """With the groups of `other`, whose features lie `shift` below these."""
        count = len(self.mass)
        theirs = other.anchors._replace(
            points=other.anchors.points + shift, groups=other.anchors.groups + count
        )
        other = other.but(
            anchors=theirs,
            means=other.means + shift,
            origins=np.full(len(other.mass), -1),
            holders=np.where(other.holders < 0, -1, other.holders + count),
        )
        lists = ("anchors", "residuals", "holders", *_BY_GROUP)
        return self.but(
            **{name: _stacked(getattr(self, name), getattr(other, name)) for name in lists},
            scatter=self.scatter + other.scatter,
            ranges=Ranges(
                np.minimum(self.ranges.low, other.ranges.low + shift),
                np.maximum(self.ranges.high, other.ranges.high + shift),
            ),
            samples_seen=self.samples_seen + other.samples_seen,
        )

    def joined(self, keys: np.ndarray) -> Self:
        """The groups that share a key become one, in the place of the first. It is exact."""
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        homes = firsts[inverse]
        mass, means = _moments(self.means, self.mass, homes, len(homes))
        moved = mass[homes] > self.mass
        scatter = self.scatter + _scatter(self.means[moved] - means[homes[moved]], self.mass[moved])
        return self.but(mass=mass, means=means, scatter=scatter)._renumbered(homes)

    def only(self, kept: np.ndarray) -> Self:
        """Without the other groups.

        Their anchors' part of the scatter comes out exactly. What lay within those anchors is mixed with the
        rest, so each column of it is scaled down by the dropped groups' share of that column.
        """
        if kept.all():
            return self
        points, mass, peak, groups = self.anchors
        offsets, stays = points - self.means[groups], kept[groups]
        ours, theirs = (_scatter(offsets[rows], mass[rows]) for rows in (stays, ~stays))
        within = self.scatter - ours - theirs
        # Where anchors say little about a column, the share of the merged samples stands in.
        share, vague = (
            (mass - peak)[stays].sum() / ((mass - peak).sum() or 1),
            0.1 * abs(within.diagonal()) + 1e-300,
        )
        factors = np.sqrt((ours.diagonal() + share * vague) / (ours.diagonal() + theirs.diagonal() + vague))
        smaller = self.but(
            scatter=ours + within * factors * factors[:, None] * (share > 0), mass=self.mass * kept
        )
        return smaller._renumbered(np.where(kept, np.arange(len(kept)), -1))._tidied(self)

    def minus(self, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Self:
        """Without samples that were added. Each leaves the nearest anchor of its class."""
        low, high = self.ranges
        # A wild value was learned as the edge of its column.
        x = np.where(abs(x - x.clip(low, high)) > WILD * (high - low), x.clip(low, high), x).astype(
            np.float64
        )
        samples, rows, taken = self._nearest_anchors(x, y, weights)
        old, count = self.anchors, self.labels.max() + 1
        left, points = _less(old.mass, old.points, *_moments(x[samples], taken, rows, len(old.mass)))
        # A sample may have been in another anchor. Together they must still have their class's exact mean.
        classes, points = self.labels[old.groups], points.clip(low, high)
        totals, centres = _moments(self.means, self.mass, self.labels, count)
        exact = _less(totals, centres, *_moments(x, weights, y, count))[1]
        points += (exact - _moments(points, left, classes, count)[1])[classes]
        mass, means = _moments(points, left, old.groups, len(self.mass))
        # The scatter about the classes' old means is a plain sum over the samples.
        touched = np.isin(self.labels, y)
        before, after = (
            _scatter((at - centres[self.labels])[touched], weight[touched])
            for at, weight in [(self.means, self.mass), (means, mass)]
        )
        scatter = self.scatter + before - _scatter(x - centres[y], weights) - after
        anchors = _rows(Anchors._make([points, left, np.minimum(old.peak, left), old.groups]), left > 0)
        smaller = self.but(anchors=anchors, mass=mass, means=means, scatter=scatter)
        return smaller._renumbered(np.where(mass > 0, np.arange(len(mass)), -1))._tidied(self)

    def _nearest_anchors(self, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        """Triples of a sample, an anchor of its class, and the weight that it takes from that."""
        scale, left, triples = np.asarray(self.ranges.scale), self.anchors.mass.astype(np.float64), []
        for label in np.unique(y):
            samples, rows = (
                np.flatnonzero(y == label),
                np.flatnonzero(self.labels[self.anchors.groups] == label),
            )
            origin = self.anchors.points[rows[0]]
            z, points = ((a - origin) * scale for a in (x[samples], self.anchors.points[rows]))
            distances = (z**2).sum(1, keepdims=True) - 2 * z @ points.T + (points**2).sum(1)
            # The clearest cases go first, so that a doubtful one cannot use up their anchors.
            for i in distances.min(1).argsort(kind="stable"):
                owed = float(weights[samples[i]])
                while owed > _ROUNDING * weights[samples[i]] and left[rows].any():
                    row = rows[np.where(left[rows] > 0, distances[i], np.inf).argmin()]
                    triples.append((samples[i], row, taken := min(owed, left[row])))
                    left[row], owed = left[row] - taken, owed - taken
        return tuple(map(np.array, zip(*triples, strict=True)))

    def _renumbered(self, homes: np.ndarray) -> Self:
        """Keeps each group that is its own home. The others' anchors go to theirs, or for -1 are dropped."""
        kept = homes == np.arange(len(homes))
        numbers = np.r_[np.where(homes < 0, -1, kept.cumsum()[homes] - 1), -1]
        anchors = self.anchors._replace(groups=numbers[self.anchors.groups])
        columns = {name: getattr(self, name)[kept] for name in _BY_GROUP}
        return self.but(anchors=_rows(anchors, anchors.groups >= 0), holders=numbers[self.holders], **columns)

    def _tidied(self, before: Self) -> Self:
        """After a removal, the ranges narrow as the anchors' have, and the scatter stays a covariance."""
        ranges, scatter = self.ranges, self.scatter
        if len(self.anchors.mass) > 1:
            (low, high), (was_low, was_high) = (
                (draft.anchors.points.min(0), draft.anchors.points.max(0)) for draft in (self, before)
            )
            narrower = high - low < was_high - was_low
            ratio = (high - low) / np.where(narrower, was_high - was_low, 1)
            ends = low - (was_low - ranges.low) * ratio, high + (ranges.high - was_high) * ratio
            ranges = Ranges(*np.where(narrower, np.clip(ends, *ranges), ranges).astype(np.float32))
        if len(self.mass) == len(self.anchors.mass) and (self.anchors.mass == self.anchors.peak).all():
            scatter = 0 * scatter  # With one sample a group, only rounding is left.
        seen = max(len(self.mass), before.samples_seen * self.mass.sum() / before.mass.sum())
        return self.but(
            ranges=ranges, scatter=_semidefinite(scatter, np.asarray(ranges.scale)), samples_seen=seen
        )

    def packed(self, empty: Summary, config: PoolConfig) -> Summary:
        """In the shapes of an `empty` summary, with no lone sample, and within the anchor budget."""
        owners = np.unique(self.owners, return_inverse=True)[1]
        groups = Groups._make([owners, self.labels, self.mass, self.means, len(self.mass)])
        residuals: Any = Residuals._make(np.zeros((BLOCKS, *a.shape[1:])) for a in self.residuals)
        for total, blocks in zip(residuals, self.residuals, strict=True):
            np.add.at(total, self.holders[self.holders >= 0] % BLOCKS, blocks[self.holders >= 0])
        residuals = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), residuals)
        size = len(empty.anchors.mass)
        anchors = jax.tree.map(
            lambda a: pad_rows(a, size if len(a) <= size else bucket(len(a), 2 * size)), self.anchors
        )
        parts = Summary(
            anchors, groups, self.scatter, self.ranges, residuals, empty.limit, round(self.samples_seen)
        )
        whole = padded_like(jax.tree.map(lambda a, like: np.asarray(a, like.dtype), parts, empty), empty)
        merged = jax.device_get(compiled_merge(jax.device_put(whole), config, np.int32(1))[0])
        return padded_like(merged._replace(anchors=_rows(merged.anchors, merged.anchors.mass > 0)), empty)


def _rows(anchors: Anchors, mask: Any) -> Anchors:
    return Anchors._make(column[mask] for column in anchors)


def _stacked(first: Any, second: Any) -> Any:
    return jax.tree.map(lambda *pair: np.concatenate(pair), first, second)


def _moments(
    x: np.ndarray, weights: np.ndarray, groups: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each group's weight and mean."""
    mass, sums = np.bincount(groups, weights, count), np.zeros((count, x.shape[1]))
    np.add.at(sums, groups, x * weights[:, None])
    return mass, sums / np.where(mass > 0, mass, 1)[:, None]


def _less(mass: Any, means: Any, gone: np.ndarray, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights and means that are left, once some have `gone` whose means are `centres`."""
    left = np.where(mass - gone > _ROUNDING * mass, mass - gone, 0)
    return left, means + (means - centres) * (gone / np.where(left > 0, left, np.inf))[:, None]


def _scatter(offsets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    rows = offsets * np.sqrt(weights)[:, None]
    return rows.T @ rows


def _semidefinite(scatter: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Cuts off any eigenvalues that subtraction has left clearly negative."""
    units = np.outer(*[np.where(scale > 0, scale, 1).astype(np.float64)] * 2)
    scaled = scatter * units * np.outer(scale > 0, scale > 0)
    try:
        np.linalg.cholesky(scaled + (5e-5 * np.trace(scaled) / len(scale) + 1e-300) * np.eye(len(scale)))
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(scaled)
        scaled = (vectors * values.clip(0)) @ vectors.T
    return scaled / units
