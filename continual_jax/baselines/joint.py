"""Joint training: keeps every sample, and trains a network from scratch on all of them. It is the ceiling."""

import dataclasses

import numpy as np

from continual_jax.baselines.finetune import FineTune, NetworkConfig
from continual_jax.nn.optimise import shuffled_batches
from continual_jax.numerics import PyTree
from continual_jax.settings import setting


@dataclasses.dataclass
class JointConfig(NetworkConfig):
    batch_size: int = setting(128, "Samples in a gradient step.", least=1)
    epochs: int = setting(12, "Passes over all the data.", least=1)


class Joint(FineTune):
    name = "joint"
    config_type = JointConfig
    holds_raw_samples = True

    def update(self, x: np.ndarray, y: np.ndarray) -> None:
        self.state["x"] = np.concatenate([self.state.get("x", x[:0]), x])
        self.state["y"] = np.concatenate([self.state.get("y", y[:0]), y])

    def trained(self) -> PyTree:
        x, y, config = self.state["x"], self.state["y"], self.config
        rng, network = np.random.default_rng([config.seed, 7]), self.state["network"]
        for epoch in range(config.epochs):
            batches = (
                (x[rows], np.where(real, y[rows], -1))
                for rows, real in shuffled_batches(rng, len(y), config.batch_size)
            )
            decay = (1 + np.cos(np.pi * epoch / config.epochs)) / 2
            network = self.train(network, batches, self.state["counts"] > 0, float(decay))
        return network
