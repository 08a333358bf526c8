"""Nearest class mean."""

from collections.abc import Callable

import jax
import numpy as np

from continual_jax.baselines.base import Baseline
from continual_jax.numerics import PyTree
from continual_jax.numerics.batching import pad_rows, rows_by_value
from continual_jax.numerics.linalg import squared_distances
from continual_jax.settings import Config


class NearestMean(Baseline):
    name = "ncm"
    config_type = Config

    def start(self, x: np.ndarray) -> PyTree:
        return {"means": np.zeros((1, x.shape[1]))}

    def update(self, x: np.ndarray, y: np.ndarray) -> None:
        counts = self.state["counts"]
        means = self.state["means"] = pad_rows(self.state["means"], len(counts)).copy()
        for c, rows in rows_by_value(y).items():
            means[c] += (x[rows].mean(0, dtype=np.float64) - means[c]) * len(rows) / (counts[c] + len(rows))

    def centred_means(self) -> tuple[np.ndarray, np.ndarray]:
        centre = np.average(self.state["means"], axis=0, weights=self.state["counts"])
        return np.asarray(centre, np.float32), np.asarray(self.state["means"] - centre, np.float32)

    def solve(self) -> Callable[[np.ndarray], jax.Array]:
        centre, means = self.centred_means()
        return lambda x: -squared_distances(x - centre, means)
