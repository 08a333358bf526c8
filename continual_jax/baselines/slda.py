"""Streaming linear discriminant analysis (Hayes and Kanan, 2020)."""

import dataclasses

import jax
import numpy as np

from continual_jax.baselines.ncm import NearestMean, centred_means, class_means
from continual_jax.limits import check_covariance
from continual_jax.numerics import Array, PyTree
from continual_jax.numerics.linalg import matmul, ridge_solve
from continual_jax.numerics.moments import add_outer_products
from continual_jax.settings import Config, setting


@dataclasses.dataclass(frozen=True)
class LDAConfig(Config):
    ridge: float = setting(0.03, "Added to the covariance's diagonal, in units of its mean.", above=0)


def _discriminants(centre: Array, means: Array, weights: Array, x: Array) -> Array:
    return matmul(x - centre, weights) - 0.5 * (weights * means.T).sum(0)


class StreamingLDA(NearestMean):
    name = "slda"
    config_type = LDAConfig

    def init(self, dimension: int, num_classes: int) -> PyTree:
        check_covariance(dimension)
        return super().init(dimension, num_classes) | {"scatter": np.zeros((dimension,) * 2, np.float32)}

    def changes(self, state: PyTree, x: np.ndarray, y: np.ndarray) -> PyTree:
        means, rows = class_means(state, x, y)
        return {"means": means, "scatter": jax.jit(add_outer_products)(state["scatter"], rows)}

    def solve(self, state: PyTree) -> tuple:
        centre, means = centred_means(state)
        weights = ridge_solve(state["scatter"], means.T, self.config.ridge) * float(state["counts"].sum())
        return _discriminants, centre, means, weights
