"""RanPAC's head: ridge regression on frozen random ReLU features (McDonnell et al., 2023)."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.baselines.base import Baseline
from continual_jax.numerics import Array, PyTree
from continual_jax.numerics.batching import copied, in_blocks
from continual_jax.numerics.linalg import matmul, ridge_solve
from continual_jax.numerics.moments import add_outer_products
from continual_jax.settings import Config, setting


@dataclasses.dataclass(frozen=True)
class RanPACConfig(Config):
    width: int = setting(10_000, "The number of random features.", least=1, most=30_000)
    ridge: float = setting(0.1, "Added to the Gram matrix's diagonal, in units of its mean.", above=0)


def _lift(x: Array, centre: Array, projection: Array) -> jax.Array:
    return jax.nn.relu(matmul(x - centre, projection))


@functools.partial(jax.jit, donate_argnums=0)
def _add(totals: tuple, lift: tuple, x: jax.Array, y: jax.Array, real: jax.Array) -> tuple:
    lifted = _lift(x, *lift) * real[:, None]
    return add_outer_products(totals[0], lifted), totals[1].at[y].add(lifted)


def _scores(lift: tuple, weights: Array, x: Array) -> jax.Array:
    return matmul(_lift(x, *lift), weights)


class RanPAC(Baseline):
    name = "ranpac"
    config_type = RanPACConfig

    def init(self, dimension: int, num_classes: int) -> PyTree:
        width, rng = self.config.width, np.random.default_rng([self.config.seed, 5])
        shapes = {"centre": dimension, "gram": (width, width), "sums": (num_classes, width)}
        state = {name: jnp.zeros(shape, jnp.float32) for name, shape in shapes.items()}
        return state | {
            "counts": np.zeros(num_classes, np.int64),
            "projection": rng.standard_normal((dimension, width), np.float32),
        }

    def changes(self, state: PyTree, x: np.ndarray, y: np.ndarray) -> PyTree:
        centre = state["centre"] if state["counts"].any() else x.mean(0)
        totals, lift = copied((state["gram"], state["sums"])), jax.device_put((centre, state["projection"]))
        for block in in_blocks(x, y, None):
            totals = _add(totals, lift, *block)
        return {"centre": centre, "gram": totals[0], "sums": totals[1]}

    def solve(self, state: PyTree) -> tuple:
        weights = ridge_solve(state["gram"], state["sums"].T, self.config.ridge)
        return _scores, jax.device_put((state["centre"], state["projection"])), weights
