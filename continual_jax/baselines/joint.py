"""Joint training: keeps every sample, and trains a network from scratch on all of them. It is the ceiling."""

import dataclasses

import numpy as np

from continual_jax.baselines.finetune import FineTune, NetworkConfig
from continual_jax.nn.optimise import shuffled_batches
from continual_jax.numerics import PyTree
from continual_jax.settings import setting


@dataclasses.dataclass(frozen=True)
class JointConfig(NetworkConfig):
    batch_size: int = setting(128, "Samples in a gradient step.", least=1)
    epochs: int = setting(12, "Passes over all the data.", least=1)


class Joint(FineTune):
    name = "joint"
    config_type = JointConfig

    def init(self, dimension: int, num_classes: int) -> PyTree:
        return super().init(dimension, num_classes) | {
            "x": np.zeros((0, dimension), np.float32),
            "y": np.zeros(0, np.int32),
        }

    def changes(self, state: PyTree, x: np.ndarray, y: np.ndarray) -> PyTree:
        return self.scaling(state, x) | {
            "x": np.concatenate([state["x"], x]),
            "y": np.concatenate([state["y"], y]),
        }

    def solve(self, state: PyTree) -> tuple:
        x, y, config, rng = state["x"], state["y"], self.config, np.random.default_rng([self.config.seed, 7])
        for epoch in range(config.epochs):
            batches = shuffled_batches(rng, len(y), config.batch_size)
            decay = float(1 + np.cos(np.pi * epoch / config.epochs)) / 2
            state = self.train(
                state, ((x[rows], np.where(real, y[rows], -1)) for rows, real in batches), decay
            )
        return super().solve(state)
