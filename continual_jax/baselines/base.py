"""What the baselines share: a state that is one dictionary of arrays, with the class sizes in `counts`."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.limits import FEWEST_TO_HIDE
from continual_jax.method import Info, Method, Parts
from continual_jax.numerics import Array, PyTree
from continual_jax.predictor import Predictor


class Scorer(Predictor):
    """`function` is a `jax.tree_util.Partial` from features to class scores. `counts` is the class sizes."""

    function: Any
    counts: Array

    def logits(self, x: Array) -> jax.Array:
        return jnp.where(self.counts > 0, self.function(x), -jnp.inf)


class Baseline(Method[PyTree]):
    @abc.abstractmethod
    def changes(self, state: PyTree, x: np.ndarray, y: np.ndarray) -> PyTree:
        """The entries that a task changes. The counts do not include it yet."""

    @abc.abstractmethod
    def solve(self, state: PyTree) -> tuple:
        """A function from some arrays and then features to class scores, followed by those arrays."""

    def predictor(self, state: PyTree) -> Predictor:
        function, *arrays = self.solve(state)
        return Scorer(jax.tree_util.Partial(function, *arrays), state["counts"])

    def update(self, state: PyTree, x: Array, y: Array) -> tuple[PyTree, Info]:
        counts = state["counts"] + np.bincount(y, minlength=len(state["counts"]))
        return state | self.changes(state, np.asarray(x), np.asarray(y)) | {"counts": counts}, {}

    def holds_raw_samples(self, state: PyTree) -> bool:
        return "x" in state or bool((state["counts"][state["counts"] > 0] < FEWEST_TO_HIDE).any())

    def from_format_1(self, parts: Parts) -> Parts:
        return self.parts(parts["state"])
