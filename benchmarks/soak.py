"""Feeds default ODDL a long stream, and checks its memory and its running statistics.

python benchmarks/soak.py --samples=1000000 --changes=100
"""

import resource
import time

import jax
import numpy as np
from absl import flags

from continual_launch.command import run_command
from oddl_jax import ODDLClassifier

FLAGS = flags.FLAGS
flags.DEFINE_integer("samples", 1_000_000, "The length of the stream.")
flags.DEFINE_integer("changes", 100, "How often two new classes replace the old ones.")
DIMENSION, ORIGIN = 32, 1000.0


def main() -> None:
    rng, model, started = np.random.default_rng(0), ODDLClassifier(), time.monotonic()
    centres = ORIGIN + 2 * rng.standard_normal((2 * FLAGS.changes + 2, DIMENSION))
    size = FLAGS.samples // (FLAGS.changes + 1) + 1
    scatter, means = np.zeros((DIMENSION, DIMENSION)), np.zeros_like(centres)
    for task in range(FLAGS.changes + 1):
        y = 2 * task + rng.integers(2, size=size)
        x = centres[y] + rng.standard_normal((size, DIMENSION))
        model.partial_fit(x, y)
        for label in np.unique(y):
            means[label] = x[y == label].mean(0)
        scatter += (x - means[y]).T @ (x - means[y])
        if task % max(1, FLAGS.changes // 5) == 0:
            parts = model.model_.learner.mixture.parts()  # Not the model's own, which would fit the KDE.
            state = sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(parts))
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            print(
                f"{(task + 1) * size:>9,} samples: state {state / 1e6:.2f} MB, peak RSS {peak / 1e3:.0f} MB"
            )

    final = model.model_.without_samples()
    pool, origin = final.learner.mixture.pool, final.backbone.state["origin"]
    drift = max(np.abs(a.mean + origin - means[final.labels[c]]).max() for (_, c), a in pool.groups.items())
    error = np.abs(np.tril(pool.scatter - scatter)).max() / scatter.max()
    labels = np.arange(len(centres)).repeat(20)
    accuracy = model.score(centres[labels] + rng.standard_normal((len(labels), DIMENSION)), labels)
    print(f"Against float64: scatter off by {error:.1e} of its largest entry, class means by {drift:.1e}")
    print(f"{pool.num_owners} components, accuracy {accuracy:.2%}, {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    run_command(main, __doc__)
