"""Nearest class mean."""

import jax
import numpy as np

from continual_jax.baselines.base import Baseline
from continual_jax.numerics import Array, PyTree
from continual_jax.numerics.linalg import squared_distances
from continual_jax.numerics.moments import add_to_means


def _nearness(centre: Array, means: Array, x: Array) -> jax.Array:
    return -squared_distances(x - centre, means)


def class_means(state: PyTree, x: np.ndarray, y: np.ndarray) -> tuple[jax.Array, jax.Array]:
    """The means with these samples, and the rows that they add to the scatter."""
    return jax.jit(add_to_means)(
        np.float32(state["counts"]), state["means"], x, y, np.ones(len(y), np.float32)
    )[1:]


class NearestMean(Baseline):
    name = "ncm"

    def init(self, dimension: int, num_classes: int) -> PyTree:
        return {
            "counts": np.zeros(num_classes, np.int64),
            "means": np.zeros((num_classes, dimension), np.float32),
        }

    def changes(self, state: PyTree, x: np.ndarray, y: np.ndarray) -> PyTree:
        return {"means": class_means(state, x, y)[0]}

    def solve(self, state: PyTree) -> tuple:
        return _nearness, *centred_means(state)


def centred_means(state: PyTree) -> tuple[np.ndarray, np.ndarray]:
    means = np.asarray(state["means"])
    centre = np.average(means, axis=0, weights=state["counts"])
    return centre.astype(np.float32), (means - centre).astype(np.float32)
