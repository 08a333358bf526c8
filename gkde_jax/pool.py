"""The one-pass summary of a stream that the pooled KDE is fitted from."""

import copy

import numpy as np

from continual_jax.learner import Parts
from continual_jax.limits import check_covariance
from continual_jax.numerics import Array, PyTree
from continual_jax.numerics.batching import in_threads, joined, rows_by_value
from continual_jax.numerics.moments import add_outer_products, scatter_rows
from continual_jax.scores import Scores
from gkde_jax.anchors import Anchors, Residuals, merge_anchors, mix_residuals
from gkde_jax.config import PoolConfig
from gkde_jax.fitting import FittedPool, Group, fit_pool
from gkde_jax.tuning import Choice

_MERGE_ROWS = 512
_SHARED = ("scatter", "low", "high", "limit")


class AnchorPool:
    """Anchors for each owner's classes, and the scatter of all samples about their groups' means.

    Samples wait in the pool until `merge` folds them in. From then on only means and sums remain.
    """

    def __init__(self, config: PoolConfig, dimension: int) -> None:
        check_covariance(dimension)
        self.config = config
        self.groups: dict[Group, Anchors] = {}
        self.residuals: dict[Group, Residuals] = {}
        self.waiting: dict[Group, list[np.ndarray]] = {}
        self.limit = config.anchors_per_class
        self.scatter: Array = np.zeros((dimension, dimension), np.float32)
        self.low, self.high = (np.full(dimension, end, np.float32) for end in (np.inf, -np.inf))
        self._owner_parts: dict[int, PyTree] = {}
        self._choice: Choice | None = None
        self._fitted: FittedPool | None = None

    @property
    def num_waiting(self) -> int:
        return sum(len(x) for blocks in self.waiting.values() for x in blocks)

    @property
    def num_owners(self) -> int:
        return len({owner for owner, _ in [*self.groups, *self.waiting]})

    @property
    def holds_raw_samples(self) -> bool:
        """True while samples wait, or while a group has had just one, which is then its anchor."""
        return bool(self.waiting) or any(anchors.counts.sum() == 1 for anchors in self.groups.values())

    @property
    def scale(self) -> np.ndarray:
        """One over each column's range. It makes the units of the columns irrelevant."""
        width = self.high - self.low
        return np.divide(1, width, out=np.zeros_like(width), where=width > 1e-18)

    def add(self, x: np.ndarray, owners: np.ndarray, labels: np.ndarray) -> None:
        """Queues samples for their groups."""
        self.low, self.high = np.minimum(self.low, x.min(0)), np.maximum(self.high, x.max(0))
        for rows in rows_by_value(owners.astype(np.int64) << 32 | labels).values():
            self.waiting.setdefault((int(owners[rows[0]]), int(labels[rows[0]])), []).append(x[rows])
        self._choice = self._fitted = None

    def merge(self, least: int = 1) -> None:
        """Folds in the waiting samples of every group that has at least `least` of them."""
        ready = [group for group, blocks in self.waiting.items() if sum(map(len, blocks)) >= least]
        if not ready:
            return
        arrivals = {group: joined(self.waiting.pop(group)) for group in ready}
        self._rehome_lone_samples(arrivals)
        for group, x in arrivals.items():
            self.groups.setdefault(group, Anchors(x[:0], np.zeros(0, np.float32)))
            self.residuals.setdefault(group, Residuals(np.zeros_like(x[:1]), np.zeros(1, np.int32)))
        self._keep_within_budget(arrivals)

        def absorb(group: Group) -> np.ndarray:
            old, x = self.groups[group], arrivals[group]
            self._fold(group, x)
            return scatter_rows(x, old.mean if len(old.counts) else x[0], old.counts.sum())

        self.scatter = add_outer_products(self.scatter, in_threads(absorb, list(arrivals)))
        self._fitted = None

    def _rehome_lone_samples(self, arrivals: dict[Group, np.ndarray]) -> None:
        """A sample alone in a new group would be its own anchor, so it joins its class elsewhere."""
        for lone in [group for group in arrivals if group not in self.groups]:
            homes = (group for group in [*self.groups, *arrivals] if group[1] == lone[1] and group != lone)
            if len(arrivals[lone]) == 1 and (home := min(homes, default=None)):
                x = arrivals.pop(lone)
                arrivals[home] = np.concatenate([arrivals.get(home, x[:0]), x])

    def _keep_within_budget(self, arrivals: dict[Group, np.ndarray]) -> None:
        sizes = [len(old.counts) + len(arrivals.get(group, ())) // 2 for group, old in self.groups.items()]
        while self.limit > 2 and np.minimum(sizes, self.limit).sum() > self.config.max_anchors:
            self.limit = self.limit * 3 // 4
        for group, old in self.groups.items():
            if len(old.counts) > self.limit and group not in arrivals:
                self._fold(group, old.points[:0])

    def _fold(self, group: Group, x: np.ndarray) -> None:
        """Merges samples, if there are any, into a group's anchors, and brings those within the limit."""
        room = max(_MERGE_ROWS - self.limit, self.limit)
        for start in range(0, max(len(x), 1), room):
            old, block = self.groups[group], x[start : start + room]
            counts = np.concatenate([old.counts, np.ones(len(block), np.float32)])
            new, homes = merge_anchors(
                Anchors(np.concatenate([old.points, block]), counts), self.limit, self.scale
            )
            offsets = block - new.points[homes[len(old.counts) :]]
            self.groups[group] = new
            self.residuals[group] = mix_residuals(self.residuals[group], offsets, self.limit // 4 + 1)
        self._owner_parts.pop(group[0], None)

    def copy(self) -> "AnchorPool":
        """A pool that changes independently of this one. No array is changed in place, so they are shared."""
        twin = copy.copy(self)
        twin.groups, twin.residuals = dict(self.groups), dict(self.residuals)
        twin._owner_parts = dict(self._owner_parts)
        twin.waiting = {group: list(blocks) for group, blocks in self.waiting.items()}
        return twin

    def _current(self) -> FittedPool:
        """The KDE of everything added so far."""
        if self._fitted is None:
            settled = self.copy()
            settled.merge()
            self._fitted = fit_pool(
                settled.groups, settled.residuals, settled.scatter, settled.scale, self.config, self._choice
            )
            self._choice = self._fitted.choice
        return self._fitted

    def whiten(self, x: np.ndarray) -> np.ndarray:
        """The samples in the space in which the kernel is round."""
        return self._current().whiten(x)

    def scores(self, x: np.ndarray) -> Scores:
        """Scores samples against everything added so far. Each owner is one component."""
        return self._current().scores(x)

    def tuned(self) -> Parts:
        """What `tuning` chose. Saving it keeps a model's predictions the same in later releases."""
        if self._choice is None:
            self._current()
        return {"tuned": self._choice}

    def restore_tuned(self, parts: Parts) -> None:
        self._choice = Choice(**{name: float(value) for name, value in parts["tuned"].items()})

    def parts(self, prefix: str) -> Parts:
        """One part an owner, named `prefix` and its number, and one for what they share."""
        for owner in {owner for owner, _ in self.groups} - set(self._owner_parts):
            self._owner_parts[owner] = _pack(
                {g[1]: (self.groups[g], self.residuals[g]) for g in self.groups if g[0] == owner}
            )
        shared: PyTree = {name: np.asarray(getattr(self, name)) for name in _SHARED}
        if self.waiting:
            blocks = [np.concatenate(blocks) for blocks in self.waiting.values()]
            groups = np.repeat(list(self.waiting), [len(x) for x in blocks], axis=0)
            shared["waiting"] = {"x": np.concatenate(blocks), "owners": groups[:, 0], "labels": groups[:, 1]}
        return {"pool": shared} | {
            f"{prefix}{owner}": part for owner, part in sorted(self._owner_parts.items())
        }

    def restore(self, parts: Parts, prefix: str) -> None:
        """The inverse of `parts`, for a new pool."""
        for name in _SHARED:
            value = parts["pool"][name]
            setattr(self, name, value if np.ndim(value) else int(value))
        for name, part in parts.items():
            if name.startswith(prefix):
                owner = int(name.removeprefix(prefix))
                for label, rows in rows_by_value(part["labels"]).items():
                    self.groups[owner, label] = Anchors(part["points"][rows], part["counts"][rows])
                for label, rows in rows_by_value(part["residual_labels"]).items():
                    self.residuals[owner, label] = Residuals(
                        part["residuals"][rows], part["residual_terms"][rows]
                    )
                self._owner_parts[owner] = part
        if "waiting" in parts["pool"]:
            self.add(**parts["pool"]["waiting"])


def _pack(classes: dict[int, tuple[Anchors, Residuals]]) -> PyTree:
    anchors, residuals = zip(*classes.values(), strict=True)
    return {
        "points": np.concatenate([a.points for a in anchors]),
        "counts": np.concatenate([a.counts for a in anchors]),
        "labels": np.repeat(list(classes), [len(a.counts) for a in anchors]),
        "residuals": np.concatenate([r.sums for r in residuals]),
        "residual_terms": np.concatenate([r.terms for r in residuals]),
        "residual_labels": np.repeat(list(classes), [len(r.terms) for r in residuals]),
    }
