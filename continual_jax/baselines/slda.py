"""Streaming linear discriminant analysis (Hayes and Kanan, 2020)."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from continual_jax.baselines.ncm import NearestMean
from continual_jax.limits import check_covariance
from continual_jax.numerics import PyTree
from continual_jax.numerics.batching import pad_rows, rows_by_value
from continual_jax.numerics.linalg import matmul
from continual_jax.numerics.moments import add_outer_products, ridge_solve, scatter_rows
from continual_jax.settings import Config, setting


@dataclasses.dataclass
class LDAConfig(Config):
    ridge: float = setting(0.03, "Added to the covariance's diagonal, in units of its mean.", above=0)


class StreamingLDA(NearestMean):
    name = "slda"
    config_type = LDAConfig

    def start(self, x: np.ndarray) -> PyTree:
        check_covariance(x.shape[1])
        return super().start(x) | {"scatter": np.zeros((x.shape[1],) * 2, np.float32)}

    def update(self, x: np.ndarray, y: np.ndarray) -> None:
        counts = self.state["counts"]
        means = pad_rows(self.state["means"], len(counts))
        rows = [scatter_rows(x[rows], means[c], counts[c]) for c, rows in rows_by_value(y).items()]
        self.state["scatter"] = add_outer_products(self.state["scatter"], rows)
        super().update(x, y)

    def solve(self) -> Callable[[np.ndarray], jax.Array]:
        centre, means = self.centred_means()
        weights = ridge_solve(self.state["scatter"], means.T, self.config.ridge) * float(
            self.state["counts"].sum()
        )
        bias = -0.5 * (weights * means.T).sum(0)
        return lambda x: matmul(x - centre, weights) + bias
