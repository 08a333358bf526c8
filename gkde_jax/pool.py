"""The one-pass summary of a stream that the pooled KDE is fitted from."""

import jax
import numpy as np

from continual_jax.arrays import Array, PyTree, bucket, map_rows, pad_rows, rows_by_value, squared_distances
from continual_jax.learner import Parts
from continual_jax.moments import add_outer_products, scatter_rows
from continual_jax.scores import Scores, class_table
from gkde_jax.anchors import Anchors, merge_anchors
from gkde_jax.config import PoolConfig
from gkde_jax.pooled import AnchorTable, PooledKDE, class_rarity, fit_metric, fit_weights, pooled_scores
from gkde_jax.tuning import choose

_RESIDUAL_ROWS = 512
_RESIDUALS_A_SUM = 4
_MERGE_ROWS = 512

#: An owner (a task or a component) and a class.
Group = tuple[int, int]


class AnchorPool:
    """Anchors for each owner's classes, and the scatter of all samples about their groups' means.

    Samples wait in the pool until `merge` folds them in. From then on only means and sums remain.
    """

    def __init__(self, config: PoolConfig, dimension: int) -> None:
        self.config = config
        self.groups: dict[Group, Anchors] = {}
        self.waiting: dict[Group, list[np.ndarray]] = {}
        self.limit = config.anchors_per_class
        self.scatter: Array = np.zeros((dimension, dimension), np.float32)
        self.low, self.high = (np.full(dimension, end, np.float32) for end in (np.inf, -np.inf))
        # Signed sums of samples' offsets from their anchors, which `tuning` uses as noise.
        self.residuals = np.zeros((_RESIDUAL_ROWS, dimension), np.float32)
        self.residual_sums = 0
        self._owner_parts: dict[int, PyTree] = {}
        self._fitted: tuple[PooledKDE, np.ndarray] | None = None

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
        for rows in rows_by_value(owners.astype(np.int64) << 32 | labels).values():
            self.waiting.setdefault((int(owners[rows[0]]), int(labels[rows[0]])), []).append(x[rows])
        self._fitted = None

    def merge(self, least: int = 1) -> None:
        """Folds in the waiting samples of every group that has at least `least` of them."""
        ready = [group for group, blocks in self.waiting.items() if sum(map(len, blocks)) >= least]
        if not ready:
            return
        arrivals = {group: np.concatenate(self.waiting.pop(group)) for group in ready}
        for group, x in arrivals.items():
            self.low, self.high = np.minimum(self.low, x.min(0)), np.maximum(self.high, x.max(0))
            self.groups.setdefault(group, Anchors(x[:0], np.zeros(0, np.float32)))
        self._keep_within_budget(arrivals)

        rows, residuals = [], []
        for group, x in arrivals.items():
            old = self.groups[group]
            rows.append(scatter_rows(x, old.mean if len(old.counts) else x[0], old.counts.sum()))
            residuals += self._fold(group, x)
        self.scatter = add_outer_products(self.scatter, np.concatenate(rows))
        self._sketch(np.concatenate(residuals))
        self._fitted = None

    def _keep_within_budget(self, arrivals: dict[Group, np.ndarray]) -> None:
        sizes = [len(old.counts) + len(arrivals.get(group, ())) // 2 for group, old in self.groups.items()]
        while self.limit > 2 and np.minimum(sizes, self.limit).sum() > self.config.max_anchors:
            self.limit = self.limit * 3 // 4
        for group, old in self.groups.items():
            if len(old.counts) > self.limit and group not in arrivals:
                self._set(group, merge_anchors(old, self.limit, self.scale)[0])

    def _fold(self, group: Group, x: np.ndarray) -> list[np.ndarray]:
        """Merges samples into a group's anchors, and returns their offsets from those anchors."""
        residuals = []
        room = max(_MERGE_ROWS - self.limit, self.limit)
        for block in np.array_split(x, -(-len(x) // room)):
            old = self.groups[group]
            counts = np.concatenate([old.counts, np.ones(len(block), np.float32)])
            new, homes = merge_anchors(
                Anchors(np.concatenate([old.points, block]), counts), self.limit, self.scale
            )
            residuals.append(block - new.points[homes[-len(block) :]])
            self._set(group, new)
        return residuals

    def _set(self, group: Group, anchors: Anchors) -> None:
        self.groups[group] = anchors
        self._owner_parts.pop(group[0], None)

    def _sketch(self, residuals: np.ndarray) -> None:
        # Residuals are only ever stored in sums, so that anchor + residual never gives a sample back.
        rng = np.random.default_rng(self.residual_sums)
        self.residuals = self.residuals.copy()
        count = len(residuals) // _RESIDUALS_A_SUM
        chosen = rng.permutation(len(residuals))[: count * _RESIDUALS_A_SUM].reshape(count, _RESIDUALS_A_SUM)
        for rows, signs in zip(
            chosen, rng.choice(np.asarray([-1, 1], np.float32), chosen.shape), strict=True
        ):
            self.residuals[self.residual_sums % _RESIDUAL_ROWS] += signs @ residuals[rows]
            self.residual_sums += 1

    def copy(self) -> "AnchorPool":
        """A pool that changes independently of this one. No array is changed in place, so they are shared."""
        twin = object.__new__(AnchorPool)
        vars(twin).update(vars(self), groups=dict(self.groups), _owner_parts=dict(self._owner_parts))
        twin.waiting = {group: list(blocks) for group, blocks in self.waiting.items()}
        return twin

    def scores(self, x: np.ndarray) -> Scores:
        """Scores samples against everything added so far. Each owner is one component."""
        if self._fitted is None:
            settled = self.copy()
            settled.merge()
            self._fitted = settled._fit()
        kde, classes = self._fitted
        logits, log_density = map_rows(lambda batch: pooled_scores(kde, batch), x)
        known = np.isin(np.arange(classes.max() + 1), classes)
        return Scores.from_logits(np.where(known, logits[:, : len(known)], -np.inf), classes, log_density)

    def _fit(self) -> tuple[PooledKDE, np.ndarray]:
        # A stable sort, so that a restored pool, which is read owner by owner, gives the same table.
        groups = sorted(self.groups, key=lambda group: group[0])
        anchors = [self.groups[group] for group in groups]
        owners, labels = np.array(groups, np.int32).T
        index = np.repeat(np.arange(len(groups), dtype=np.int32), [len(a.counts) for a in anchors])
        size = min(bucket(len(index), 128), -(-len(index) // 512) * 512)
        table = AnchorTable(
            points=pad_rows(np.concatenate([a.points for a in anchors]), size),
            counts=pad_rows(np.concatenate([a.counts for a in anchors]), size),
            groups=pad_rows(index, size),
            means=pad_rows(np.asarray([a.mean for a in anchors], np.float32), _padded(len(groups))),
            labels=pad_rows(labels[index], size),
        )
        sums = (
            self.residual_sums - np.arange(min(self.residual_sums, _RESIDUAL_ROWS)) - 1
        ) // _RESIDUAL_ROWS + 1
        residuals = (
            self.residuals[: len(sums)] / np.sqrt(np.asarray(_RESIDUALS_A_SUM * sums, np.float32))[:, None]
        )
        num_classes = _padded(int(labels.max()) + 1)

        choice = choose(table, self.scatter, self.scale, residuals, num_classes, self.config)
        metric, whitened = fit_metric(self.scatter, self.scale, choice.shrinkage, table)
        distances = jax.jit(squared_distances)(whitened, whitened)
        weights = fit_weights(
            distances, table.counts, table.labels, num_classes, choice.sharpness, self.config.ridge
        )
        weights *= choice.temperature * class_rarity(table, num_classes) ** choice.balance
        kde = PooledKDE(metric, whitened, jax.device_put(table.counts), weights, choice.sharpness)
        return kde, class_table([labels[owners == owner] for owner in np.unique(owners)])

    def parts(self, prefix: str) -> Parts:
        """One part an owner, named `prefix` and its number, and one for what they share."""
        for owner in {owner for owner, _ in self.groups} - set(self._owner_parts):
            own = {label: anchors for (o, label), anchors in self.groups.items() if o == owner}
            self._owner_parts[owner] = {
                "points": np.concatenate([a.points for a in own.values()]),
                "counts": np.concatenate([a.counts for a in own.values()]),
                "labels": np.repeat(list(own), [len(a.counts) for a in own.values()]),
            }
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
                self._owner_parts[owner] = part
        if "waiting" in parts["pool"]:
            self.add(**parts["pool"]["waiting"])


_SHARED = ("scatter", "low", "high", "residuals", "residual_sums", "limit")


def _padded(count: int) -> int:
    """Classes and groups are cheap to pad, so their padded counts are few: 16, 128, then multiples of it."""
    return 16 if count <= 16 else bucket(count, 128)
