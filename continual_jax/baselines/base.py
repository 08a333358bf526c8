"""What the baselines share: one component, and a state that is one dictionary of arrays."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from continual_jax.backbones import Backbone
from continual_jax.learner import Event, Learner, Parts
from continual_jax.numerics import PyTree
from continual_jax.numerics.batching import map_rows, pad_rows
from continual_jax.scores import Scores


class Baseline(Learner):
    """A baseline fills in `start`, `update` and `solve`. `state["counts"]` holds the class sizes."""

    num_components = 1
    holds_raw_samples = False

    def __init__(self, config: Any, backbone: Backbone, num_classes: int) -> None:
        self.config, self.backbone = config, backbone
        self.state: PyTree = {"counts": np.zeros(max(num_classes, 1), np.int64)}
        self._logits: Callable[[np.ndarray], jax.Array] | None = None

    @abc.abstractmethod
    def start(self, x: np.ndarray) -> PyTree:
        """The rest of the initial state, given the first task's features."""

    @abc.abstractmethod
    def update(self, x: np.ndarray, y: np.ndarray) -> None:
        """Learns a task. The counts have room for its classes, but do not include it yet."""

    @abc.abstractmethod
    def solve(self) -> Callable[[np.ndarray], jax.Array]:
        """A function from a batch of features to class scores."""

    def learn(self, x: np.ndarray, y: np.ndarray) -> list[Event]:
        counts = self.state["counts"] = pad_rows(
            self.state["counts"], max(len(self.state["counts"]), y.max() + 1)
        )
        if not counts.any():
            self.state |= self.start(x)
        self.update(x, y)
        self.state["counts"], self._logits = counts + np.bincount(y, minlength=len(counts)), None
        return []

    def end_task(self) -> None:
        pass

    def scores(self, x: np.ndarray) -> Scores:
        self._logits = self._logits or self.solve()
        seen = self.state["counts"] > 0
        return Scores.from_logits(
            np.where(seen, map_rows(self._logits, x), -np.inf), np.flatnonzero(seen)[None]
        )

    def parts(self) -> Parts:
        return {"state": dict(self.state)}

    def restore(self, parts: Parts) -> None:
        self.state = parts["state"]
