"""Feeds default ODDL a long stream, and checks its size and its running statistics."""

import jax
import numpy as np

from benchmarks.speed.worker import peak_megabytes
from oddl_jax import ODDLClassifier

DIMENSION, ORIGIN = 32, 1000.0


def soak(samples: int, changes: int) -> dict[str, float]:
    """At each change, two new classes replace the old ones."""
    rng, model, states, peaks = np.random.default_rng(0), ODDLClassifier(), [], []
    centres = ORIGIN + 2 * rng.standard_normal((2 * changes + 2, DIMENSION))
    size = samples // (changes + 1) + 1
    scatter, means = np.zeros((DIMENSION, DIMENSION)), np.zeros_like(centres)
    for task in range(changes + 1):
        y = 2 * task + rng.integers(2, size=size)
        x = centres[y] + rng.standard_normal((size, DIMENSION))
        model.partial_fit(x, y)
        for label in np.unique(y):
            means[label] = x[y == label].mean(0)
        scatter += (x - means[y]).T @ (x - means[y])
        if task % max(1, changes // 5) == 0:
            states.append(sum(leaf.nbytes for leaf in jax.tree.leaves(model.model_.state)) / 1e6)
            peaks.append(peak_megabytes())

    final = model.model_.without_samples()
    pool, origin = jax.device_get(final.state.summary), final.backbone.record["origin"]
    drift = np.abs(pool.groups.means + origin - means[final.labels[pool.groups.labels]])[
        : pool.groups.size
    ].max()
    error = np.abs(np.tril(pool.scatter - scatter)).max() / scatter.max()
    labels = np.arange(len(centres)).repeat(20)
    accuracy = model.score(centres[labels] + rng.standard_normal((len(labels), DIMENSION)), labels)
    figures = {
        "state": max(states),
        "first_peak": peaks[0],
        "last_peak": peaks[-1],
        "drift": drift,
        "error": error,
    }
    return {name: float(value) for name, value in figures.items()} | {
        "components": final.num_components,
        "accuracy": accuracy,
    }
