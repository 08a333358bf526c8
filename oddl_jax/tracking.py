"""Follows the risks and their bounds through a run. It keeps raw samples, which the model never sees."""

from typing import NamedTuple

import jax
import numpy as np

from continual_jax.numerics import PyTree
from continual_jax.numerics.batching import bucket, pad_rows, reservoir_slots
from oddl_jax import theory
from oddl_jax.memory import Memory
from oddl_jax.neural import NeuralMixture

# Enough to measure a risk to within about two points.
_VISITED_SAMPLES, _SOURCE_SAMPLES = 2048, 512


class Labelled(NamedTuple):
    x: np.ndarray
    y: np.ndarray


class Tracked(NamedTuple):
    """A uniform sample of the stream so far, with label -1 in empty slots, and one of each frozen memory."""

    visited: Labelled
    sources: tuple[Labelled, ...] = ()

    @classmethod
    def empty(cls, dimension: int) -> "Tracked":
        return cls(
            Labelled(np.zeros((_VISITED_SAMPLES, dimension), np.float32), np.full(_VISITED_SAMPLES, -1))
        )

    def visit(self, memory: Memory, count: int, samples_seen: int, seed: int) -> "Tracked":
        """Offers the reservoir the memory's latest `count` samples."""
        before, (x, y) = samples_seen - count, jax.tree.map(np.array, self.visited)
        slots = reservoir_slots(np.random.default_rng([seed, 8, before]), before, count, _VISITED_SAMPLES)
        kept = np.flatnonzero(slots < _VISITED_SAMPLES)
        x[slots[kept]], y[slots[kept]] = (np.asarray(a)[int(memory.size) - count + kept] for a in memory[:2])
        return self._replace(visited=Labelled(x, y))

    def freeze(self, memory: Memory, seed: int) -> "Tracked":
        rows = np.random.default_rng([seed, 9]).permutation(int(memory.size))[:_SOURCE_SAMPLES]
        return self._replace(sources=(*self.sources, Labelled(*(np.asarray(a)[rows] for a in memory[:2]))))

    def measure(self, mixture: NeuralMixture, memory: Memory, test: Labelled, seed: int) -> dict[str, float]:
        """The risks per sample, and the bounds with each class as a target. `docs/theory.md` lists them."""
        count = len(mixture.classes)
        # An evaluator that has trained has its memory. Just after the first freeze that is the first's.
        sources = (self.freeze(memory, seed).sources if memory.size else (*self.sources, self.sources[-1]))[
            :count
        ]
        # Repeating a hypothesis changes no bound, and saves compilations.
        members = np.minimum(np.arange(bucket(count, 8)), count - 1)

        def domain(samples: Labelled, size: int) -> tuple[theory.Domain, np.ndarray]:
            """The hypotheses are the components, the labels for an ideal classifier, and the mixture."""
            scores = mixture.scores(samples.x)
            predictions = np.stack([*(scores.predict(k) for k in members), samples.y, scores.predict()], 1)
            mask = pad_rows(np.ones(len(samples.y), bool), size)
            return theory.Domain(
                pad_rows(predictions, size).T, pad_rows(samples.y, size), mask
            ), scores.route[:, members]

        memories = [domain(samples, _SOURCE_SAMPLES)[0] for samples in sources]
        newest, stack = memories[-1], jax.tree.map(lambda *fields: np.stack(fields)[members], *memories)
        event = {"source_risk": float(theory.risk(newest.predictions[count - 1], newest.labels, newest.mask))}
        visited = Labelled(*(field[self.visited.y >= 0] for field in self.visited))
        for name, samples in [("visited", visited), ("test", test)]:
            if len(samples.y):
                figures = _figures(stack, *domain(samples, bucket(len(samples.y), _VISITED_SAMPLES)), seed)
                event |= {f"{name}_{key}": value for key, value in figures.items()}
        return event


def _figures(sources: theory.Domain, target: theory.Domain, route: np.ndarray, seed: int) -> dict[str, float]:
    classes, sizes = np.unique(target.labels[: len(route)], return_counts=True)
    masks = target.mask & (target.labels == np.resize(classes, bucket(len(classes), 16))[:, None])
    likelihoods = masks[:, : len(route)] @ route.astype(np.float64)
    figures = jax.device_get(_class_figures(sources, target, masks, likelihoods, jax.random.key(seed)))
    return {
        name: float(np.average(values[: len(classes)], weights=sizes)) for name, values in figures.items()
    }


@jax.jit
def _class_figures(
    sources: theory.Domain, target: theory.Domain, masks: jax.Array, likelihoods: jax.Array, key: jax.Array
) -> PyTree:
    targets = jax.vmap(lambda mask: target._replace(mask=mask))(masks)
    bounds = theory.mixture_bounds(sources, targets, key)
    risks = jax.vmap(lambda domain: theory.risk(*domain))(targets)
    return {
        "risk": risks[:, -1],
        "grouped_risk": theory.real_routing(risks[:, :-2], likelihoods),
        "ideal_bound": theory.ideal_routing(bounds.empirical),
        "routed_bound": theory.real_routing(bounds.empirical, likelihoods),
        "routing_excess": theory.routing_excess(bounds.empirical, likelihoods),
        "discrepancy": theory.real_routing(bounds.discrepancy, likelihoods),
        "slack": theory.real_routing(bounds.slack, likelihoods),
    }
