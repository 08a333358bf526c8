"""RanPAC's head: ridge regression on frozen random ReLU features (McDonnell et al., 2023)."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from continual_jax.baselines.base import Baseline
from continual_jax.numerics import PyTree
from continual_jax.numerics.batching import pad_rows
from continual_jax.numerics.linalg import matmul
from continual_jax.numerics.moments import add_outer_products, ridge_solve
from continual_jax.settings import Config, setting


@dataclasses.dataclass
class RanPACConfig(Config):
    width: int = setting(10_000, "The number of random features.", least=1, most=30_000)
    ridge: float = setting(0.1, "Added to the Gram matrix's diagonal, in units of its mean.", above=0)


@jax.jit
def _lift(x: jax.Array, centre: jax.Array, projection: jax.Array) -> jax.Array:
    return jax.nn.relu(matmul(x - centre, projection))


class RanPAC(Baseline):
    name = "ranpac"
    config_type = RanPACConfig

    def start(self, x: np.ndarray) -> PyTree:
        width = self.config.width
        projection = np.random.default_rng([self.config.seed, 5]).standard_normal(
            (x.shape[1], width), np.float32
        )
        sums = {"gram": np.zeros((width, width), np.float32), "sums": np.zeros((1, width), np.float32)}
        return {"centre": x.mean(0), "projection": projection} | sums

    def update(self, x: np.ndarray, y: np.ndarray) -> None:
        state, classes = self.state, np.arange(len(self.state["counts"]))
        for start in range(0, len(x), 4096):
            lifted = np.asarray(_lift(x[start : start + 4096], state["centre"], state["projection"]))
            state["gram"] = add_outer_products(state["gram"], [lifted])
            members = np.asarray(classes[:, None] == y[start : start + 4096], np.float32)
            state["sums"] = pad_rows(state["sums"], len(classes)) + members @ lifted

    def solve(self) -> Callable[[np.ndarray], jax.Array]:
        weights = ridge_solve(self.state["gram"], self.state["sums"].T, self.config.ridge)
        centre, projection = jax.device_put((self.state["centre"], self.state["projection"]))
        return lambda x: matmul(_lift(x, centre, projection), weights)
