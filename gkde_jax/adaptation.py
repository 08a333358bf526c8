"""Adapts a pretrained backbone with the KDE loss, in one pass over the first task.

Each embedding, at unit length, should be likeliest under the KDE of its own class's latest embeddings.
"""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

from continual_jax.anytime import Batch
from continual_jax.backbones import Backbone, adapters
from continual_jax.backbones.extraction import host_features
from continual_jax.backbones.vision import RECIPES
from continual_jax.backbones.vit import with_transposed_kernels
from continual_jax.data import in_batches
from continual_jax.devices import library_settings, on_cpu
from continual_jax.limits import SMALL_SIDE
from continual_jax.nn.optimise import check_finite
from continual_jax.numerics import PyTree
from continual_jax.numerics.batching import in_threads
from continual_jax.numerics.linalg import unit_rows
from continual_jax.numerics.trees import digest
from gkde_jax.loss import kde_loss

# The adapters' rank, the images in a step, and h for embeddings of unit length.
_RANK, _BATCH, _BANDWIDTH = 8, 32, 0.1**0.5
# The peak learning rate, times the root of the steps. At a fixed rate, a long pass forgets other classes.
_RATE = 2.4e-3
# The embeddings that a class keeps, and how many of them the frozen network gives at the start.
_RING, _SEEDS = 32, 8
# The least data on which adapting was shown to help later classes.
_LEAST_CLASSES, _LEAST_A_CLASS, _LEAST_SAMPLES = 4, 8, 256
# Labels are clean if nearest neighbours share them this often. Otherwise each needs its neighbours' votes.
_CLEAN, _VOTERS, _LEAST_VOTES = 0.75, 7, 4
# On a CPU, threads keep the cores busy. Each takes its images in parts, which reuse one buffer.
_CPU_THREADS, _CPU_PART = 2, 4


class Ring(NamedTuple):
    """Each class's latest embeddings, which are its kernel centres."""

    points: np.ndarray  # [C,R,D]
    rows: np.ndarray  # [C,R], the example that each is of, or -1.
    counts: np.ndarray  # [C], of all that have been added.

    def including(self, rows: np.ndarray, classes: np.ndarray, z: np.ndarray) -> "Ring":
        ring = Ring(*map(np.array, self))
        for row, label, point in zip(rows, classes, z, strict=True):
            slot = label, ring.counts[label] % _RING
            ring.points[slot], ring.rows[slot] = point, row
            ring.counts[label] += 1
        return ring


class State(NamedTuple):
    #: The adapters, and for the softmax loss a head.
    params: PyTree
    optimiser: optax.OptState
    ring: Ring


class KDEAdaptation:
    """An `adapters.Adaptation` on `examples`, whose labels may be of any type."""

    def __init__(self, backbone: Backbone, examples: Batch, seed: int) -> None:
        self.backbone, self.x, self.seed = backbone, examples.x, seed
        self.classes = np.unique(examples.y, return_inverse=True)[1].astype(np.int32)
        self.weights = examples.weights / examples.weights.mean()
        self.steps = len(self.classes) // _BATCH
        self.order = np.random.default_rng([seed, 5]).permutation(len(self.classes))
        self.rates = optax.cosine_onecycle_schedule(self.steps, _RATE / self.steps**0.5)

    @property
    def identity(self) -> str:
        network = self.backbone.for_learning.fingerprint, self.backbone.config.adapt_loss
        return digest([network, self.seed, self.x, self.classes, self.weights])

    @functools.cached_property
    def _variables(self) -> PyTree:
        return with_transposed_kernels(self.backbone.for_learning.variables)

    def adapters(self, state: State | None) -> PyTree:
        if state is None:
            return adapters.untrained(self.backbone.variables, _RANK, np.random.default_rng([self.seed, 6]))
        trained = jax.device_get(state.params["adapters"])
        check_finite([np.abs(leaf).max() for leaf in jax.tree.leaves(trained)])
        return trained

    def init(self) -> State:
        count, late = self.classes.max() + 1, self.order[::-1]
        rows = np.concatenate([late[self.classes[late] == label][:_SEEDS] for label in range(count)])
        points = np.zeros((count, _RING, self.backbone.dimension), np.float32)
        ring = Ring(points, np.full((count, _RING), -1), np.zeros(count, int))
        ring = ring.including(
            rows, self.classes[rows], unit_rows(host_features(self.backbone.for_learning, [self.x[rows]]))
        )
        params = {"adapters": self.adapters(None)}
        if self.backbone.config.adapt_loss == "softmax":
            params["head"] = unit_rows(ring.points.sum(1))
        return State(params, optax.scale_by_adam().init(params), ring)

    def update(self, state: State, step: int) -> State:
        rows, backbone = self.order[step * _BATCH :][:_BATCH], self.backbone.for_learning
        variables = self._variables
        # An example's own earlier embedding would answer for it.
        kde = jax.device_put((state.ring.points, (state.ring.rows >= 0) & ~np.isin(state.ring.rows, rows)))

        @library_settings()  # They hold for one thread only.
        def work(share: np.ndarray) -> tuple[PyTree, jax.Array]:
            batch = backbone.prepare(self.x[share]), self.classes[share], self.weights[share]
            return jax.block_until_ready(
                _gradient_by_parts(state.params, backbone.network, variables, batch, kde)
            )

        shares = np.split(rows, _CPU_THREADS if on_cpu() else 1)
        gradients, z = zip(*in_threads(work, shares), strict=True)
        ring = state.ring.including(rows, self.classes[rows], np.concatenate(z))
        params, moments = _descend(state.params, state.optimiser, gradients, np.float32(self.rates(step)))
        return State(params, moments, ring)


def plan(backbone: Backbone, examples: Batch, seed: int) -> KDEAdaptation | None:
    """None if the examples are too few to help."""
    if not _are_enough(examples.y):
        return None
    side, smaller = RECIPES[backbone.config.name].small_side, backbone
    if side and not backbone.config.image_size and max(backbone.shape[:2]) <= SMALL_SIDE:
        smaller = backbone.revised(side=side)
    some = examples.take(np.random.default_rng(seed).permutation(len(examples.y))[:_LEAST_SAMPLES])
    if (_neighbours_labels(smaller, some, 1) == some.y[:, None]).mean() >= _CLEAN:
        return KDEAdaptation(smaller, examples, seed)
    # Wrong labels would spoil the features, and nothing would make up for a smaller side.
    votes = (_neighbours_labels(backbone, examples, _VOTERS) == examples.y[:, None]).sum(1)
    trusted = examples.take(np.flatnonzero(votes >= _LEAST_VOTES))
    return KDEAdaptation(backbone, trusted, seed) if _are_enough(trusted.y) else None


def _are_enough(labels: np.ndarray) -> bool:
    sizes = np.unique(labels, return_counts=True)[1]
    sizes = sizes[sizes >= _LEAST_A_CLASS]
    return len(sizes) >= _LEAST_CLASSES and sizes.sum() >= _LEAST_SAMPLES


def _neighbours_labels(backbone: Backbone, examples: Batch, count: int) -> np.ndarray:
    """`[N,count]`, by the cosine of the frozen features."""
    z = unit_rows(host_features(backbone.for_learning, in_batches(examples.x)))
    return examples.y[np.argpartition(3 * np.eye(len(z), dtype=np.float32) - z @ z.T, count)[:, :count]]


@functools.partial(jax.jit, static_argnums=1)
def _gradient_by_parts(
    params: PyTree, network: nn.Module, variables: PyTree, batch: tuple, kde: tuple
) -> Any:
    parts = jax.tree.map(lambda a: a.reshape(-1, _CPU_PART if on_cpu() else len(a), *a.shape[1:]), batch)
    gradients, z = jax.lax.map(lambda part: _gradient(params, network, variables, part, kde), parts)
    return jax.tree.map(lambda a: a.sum(0), gradients), jax.lax.collapse(z, 0, 2)


@functools.partial(jax.grad, has_aux=True)
def _gradient(params: PyTree, network: nn.Module, variables: PyTree, batch: tuple, kde: tuple) -> Any:
    (x, classes, weights), (anchors, mask) = batch, kde
    with adapters.applied(params["adapters"]):
        z = unit_rows(network.apply(variables, x))
    if "head" in params:
        logits = z @ unit_rows(params["head"]).T / _BANDWIDTH**2
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, classes)
    else:
        losses = kde_loss(z, classes, anchors, _BANDWIDTH, mask=mask, form="posterior")
    return (losses * weights).sum() / _BATCH, z


@jax.jit
def _descend(params: PyTree, moments: optax.OptState, gradients: tuple, rate: float) -> tuple[Any, Any]:
    updates, moments = optax.scale_by_adam().update(
        jax.tree.map(lambda *parts: sum(parts), *gradients), moments
    )
    return optax.tree.add_scale(params, -rate, updates), moments
