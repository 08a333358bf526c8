"""The default mixture: each component is a set of class KDEs in one shared pool.

Nothing is trained by gradient, and no sample is thrown away: one that leaves the memory is folded into
the component that explains it best. The evaluator is the memory itself.
"""

import copy
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.backbones import Backbone
from continual_jax.learner import Parts
from continual_jax.numerics import Array
from continual_jax.numerics.batching import bucket, pad_rows
from continual_jax.numerics.linalg import matmul, squared_distances
from continual_jax.scores import Scores
from gkde_jax import AnchorPool
from oddl_jax.config import ODDLConfig
from oddl_jax.expansion import Assessment, discrepancy
from oddl_jax.memory import Memory
from oddl_jax.mixture import PART_PREFIX, Mixture

# A sample is new if the evaluator finds it this much likelier than any component does.
_MARGIN = math.log(3)
# The likelihood falls as this power of the squared distance, which needs no bandwidth.
_TAIL = 3.0


class Prototypes(NamedTuple):
    """The mean `[G,D]` and sample count `[G]` of each class of each component. Padding has a count of 0."""

    means: Array
    counts: Array
    labels: Array
    owners: Array


@jax.jit
def _compare(prototypes: Prototypes, memory: Memory, low: Array, high: Array) -> tuple[Assessment, jax.Array]:
    """Returns the assessment, and each sample's best prototype (-1 if it is new).

    The two hypotheses in Eq. 17 are routers: the mixture's own, which never answers "new", and the one that
    may also pick the evaluator. Both go by the joint likelihood of a sample and its label.
    """
    means, counts, labels, owners = prototypes
    x, used = memory.x, memory.used
    real = counts > 0
    low = jnp.minimum(low, x.min(0, where=used[:, None], initial=jnp.inf))
    high = jnp.maximum(high, x.max(0, where=used[:, None], initial=-jnp.inf))
    scale = jnp.where(high - low > 1e-18, 1 / (high - low), 0)
    x, means = (x - x[0]) * scale, (means - x[0]) * scale
    totals = jnp.zeros(len(counts)).at[owners].add(counts)[owners]

    def log_joint(count: Array, total: Array, distance: jax.Array) -> jax.Array:
        distance *= count / (count + 1)  # The mean of a few samples is itself off by this much.
        return jnp.where(count > 0, jnp.log(count / total) - _TAIL * jnp.log(distance + 1e-4), -jnp.inf)

    # Each side leaves the sample itself out, so a class seen once is as new to its owner as to anyone.
    same = (memory.y[:, None] == labels) & real
    distances = squared_distances(x, means)
    known = log_joint(same * counts, totals, distances)
    mates = (memory.y[:, None] == memory.y) & used & ~jnp.eye(len(x), dtype=bool)
    centres = matmul(mates / jnp.maximum(mates.sum(1, keepdims=True), 1), x)
    fresh = log_joint(mates.sum(1), memory.size - 1, ((x - centres) ** 2).sum(1))
    new = fresh >= known.max(1) + _MARGIN

    # The source samples are the newest component's own. Those whose class it has seen once count as new.
    weights = jnp.where(owners == owners.max(), counts, 0)
    never = jnp.zeros_like
    source, target = (never(counts == 1), counts == 1), (never(new), new)
    estimate = discrepancy(source, target, source_weights=weights, target_weights=used)
    # A memory that is more familiar than those samples is no reason to grow.
    estimate *= new.mean(where=used) * weights.sum() > (weights == 1).sum()
    return Assessment(estimate[None], new.astype(jnp.float32)), jnp.where(new, -1, known.argmax(1))


@functools.partial(jax.jit, donate_argnums=0)
def _move_means(means: jax.Array, x: jax.Array, groups: jax.Array, steps: jax.Array) -> jax.Array:
    return means.at[groups].add(steps[:, None] * (x - means[groups]))


class KDEMixture(Mixture):
    """Prototypes decide when to grow and where a sample belongs. The pool predicts."""

    def __init__(self, config: ODDLConfig, backbone: Backbone, num_classes: int) -> None:
        self.config = config
        self.pool = AnchorPool(config.pool, backbone.dimension)
        self.groups: dict[tuple[int, int], int] = {}
        self.means = jnp.zeros((16, backbone.dimension), jnp.float32)
        self.counts = np.zeros(16, np.int64)
        self._compared: tuple[Memory, Assessment, np.ndarray] | None = None

    @property
    def num_frozen(self) -> int:
        return max((owner + 1 for owner, _ in self.groups), default=0)

    @property
    def num_components(self) -> int:
        return self.num_frozen

    @property
    def holds_raw_samples(self) -> bool:
        return self.pool.holds_raw_samples or bool((self.counts == 1).any())

    def without_samples(self) -> "KDEMixture":
        twin = self.copy()
        twin.pool.merge()
        # The mean of one sample is that sample, so such prototypes go.
        twin.groups = {
            group: i for i, group in enumerate(g for g, row in self.groups.items() if self.counts[row] > 1)
        }
        twin.means = jnp.array(pad_rows(np.asarray(self.means)[self.counts > 1], len(self.counts)))
        twin.counts = pad_rows(self.counts[self.counts > 1], len(self.counts))
        return twin

    def train(self, memory: Memory, newest_class: int) -> None:
        pass

    def _compare(self, memory: Memory) -> tuple[Assessment, np.ndarray]:
        """Returns the assessment, and each sample's best component, or else the newest."""
        # `assess` is followed by `expand` or `retire`, on the same memory.
        if self._compared is None or self._compared[0] is not memory:
            owners, labels = self._group_table().T
            prototypes = Prototypes(self.means, self.counts.astype(np.float32), labels, owners)
            assessment, best = jax.device_get(_compare(prototypes, memory, self.pool.low, self.pool.high))
            self._compared = memory, assessment, np.where(best >= 0, owners[best], owners.max())
        return self._compared[1:]

    def _group_table(self) -> np.ndarray:
        return pad_rows(np.array(list(self.groups), np.int32).reshape(-1, 2), len(self.counts))

    def assess(self, memory: Memory, key: jax.Array) -> Assessment:
        return self._compare(memory)[0]

    def expand(self, memory: Memory) -> None:
        # Only the samples that are new found the component. The rest go back to where they belong.
        assessment, owners = self._compare(memory)
        self._absorb(
            memory, np.asarray(memory.used), np.where(assessment.diversity > 0, self.num_frozen, owners)
        )

    def retire(self, memory: Memory, leaving: np.ndarray) -> None:
        self._absorb(memory, leaving, self._compare(memory)[1])

    def _absorb(self, memory: Memory, leaving: np.ndarray, owners: np.ndarray) -> None:
        x, y, owners = np.asarray(memory.x)[leaving], np.asarray(memory.y)[leaving], owners[leaving]
        groups, self._compared = np.zeros(len(leaving), np.int32), None
        groups[leaving] = [
            self.groups.setdefault(g, len(self.groups)) for g in zip(owners.tolist(), y.tolist(), strict=True)
        ]
        if len(self.groups) > len(self.counts):
            size = bucket(len(self.groups), 128)
            self.means, self.counts = jnp.array(pad_rows(self.means, size)), pad_rows(self.counts, size)
        self.counts = self.counts + np.bincount(groups[leaving], minlength=len(self.counts))
        self.means = _move_means(
            self.means, memory.x, groups, np.asarray(leaving / np.maximum(self.counts[groups], 1), np.float32)
        )
        self.pool.add(x, owners, y)
        if self.pool.num_waiting >= self.config.buffer_size:
            self.pool.merge()

    def copy(self) -> "KDEMixture":
        twin = copy.copy(self)
        twin.pool, twin.groups, twin.means = self.pool.copy(), dict(self.groups), jnp.array(self.means)
        return twin

    def scores(self, x: np.ndarray) -> Scores:
        return self.pool.scores(x)

    def embed(self, x: np.ndarray) -> np.ndarray:
        return self.pool.whiten(x)

    def tuned(self) -> Parts:
        return self.pool.tuned()

    def restore_tuned(self, parts: Parts) -> None:
        self.pool.restore_tuned(parts)

    def parts(self) -> Parts:
        prototypes = {"means": np.array(self.means), "counts": self.counts, "groups": self._group_table()}
        return self.pool.parts(PART_PREFIX) | {"prototypes": prototypes}

    def restore(self, parts: Parts) -> None:
        self.pool.restore(parts, PART_PREFIX)
        self.means, self.counts = jnp.array(parts["prototypes"]["means"]), parts["prototypes"]["counts"]
        groups = parts["prototypes"]["groups"][self.counts > 0].tolist()
        self.groups = {(owner, label): i for i, (owner, label) in enumerate(groups)}
