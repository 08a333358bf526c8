"""Follows the risks and their bounds through a run. It keeps raw samples, which the model never sees."""

from typing import NamedTuple

import jax
import numpy as np

from continual_jax.learner import Event, Parts
from continual_jax.numerics import PyTree
from continual_jax.numerics.batching import bucket, pad_rows
from oddl_jax import theory
from oddl_jax.memory import Memory
from oddl_jax.mixture import Mixture

_VISITED_SAMPLES, _SOURCE_SAMPLES = 2048, 512
_PREFIX = "source-"


class Labelled(NamedTuple):
    x: np.ndarray
    y: np.ndarray


class RiskTracker:
    """Holds a uniform sample of the stream so far, and a sample of each frozen component's memory."""

    def __init__(self, seed: int, dimension: int) -> None:
        self.seed = seed
        # An empty slot has the label -1.
        self.visited = Labelled(
            np.zeros((_VISITED_SAMPLES, dimension), np.float32), np.full(_VISITED_SAMPLES, -1)
        )
        self.sources: list[Labelled] = []

    def visit(self, x: np.ndarray, y: np.ndarray, before: int) -> None:
        """Reservoir sampling of the samples that follow the first `before`."""
        places = before + np.arange(len(y))
        drawn = np.random.default_rng([self.seed, 8, before]).integers(places + 1)
        slots = np.where(places < _VISITED_SAMPLES, places, drawn)
        kept = slots < _VISITED_SAMPLES
        self.visited.x[slots[kept]], self.visited.y[slots[kept]] = x[kept], y[kept]

    def freeze(self, memory: Memory) -> None:
        self.sources.append(self._sample(memory))

    def _sample(self, memory: Memory) -> Labelled:
        rows = np.random.default_rng([self.seed, 9]).permutation(int(memory.size))[:_SOURCE_SAMPLES]
        return Labelled(np.asarray(memory.x)[rows], np.asarray(memory.y)[rows])

    def measure(self, mixture: Mixture, memory: Memory, test: Labelled) -> Event:
        """The risks per sample, and the bounds with each class as a target. `docs/theory.md` lists them."""
        count = mixture.num_components
        # An evaluator that has trained has its memory. Just after the first freeze that is the first's.
        sources = [*self.sources, self._sample(memory) if memory.size else self.sources[-1]][:count]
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
                figures = _figures(
                    stack, *domain(samples, bucket(len(samples.y), _VISITED_SAMPLES)), self.seed
                )
                event |= {f"{name}_{key}": value for key, value in figures.items()}
        return event

    def parts(self) -> Parts:
        sources = {f"{_PREFIX}{i}": samples for i, samples in enumerate(self.sources)}
        return sources | {"visited": jax.tree.map(np.array, self.visited)}

    def restore(self, parts: Parts) -> None:
        self.visited = jax.tree.map(np.array, Labelled(**parts["visited"]))
        count = sum(name.startswith(_PREFIX) for name in parts)
        self.sources = [Labelled(**parts[f"{_PREFIX}{i}"]) for i in range(count)]


def _figures(sources: theory.Domain, target: theory.Domain, route: np.ndarray, seed: int) -> Event:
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
