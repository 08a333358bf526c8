"""Fine-tuning: one network trained on each batch as it arrives. It is the floor."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.baselines.base import Baseline
from continual_jax.devices import replicate
from continual_jax.nn.layers import MLP, Classifier, cross_entropy, forward, widen
from continual_jax.nn.optimise import TrainState, adam_step, check_finite, init_state
from continual_jax.numerics import PyTree
from continual_jax.numerics.batching import pad_rows
from continual_jax.settings import Config, setting


@dataclasses.dataclass
class NetworkConfig(Config):
    hidden: int = setting(400, "Units in each of the two hidden layers.", least=1)
    batch_size: int = setting(10, "New samples in a gradient step.", least=1)
    learning_rate: float = setting(3e-4, "Adam's step size.", above=0)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _step(
    network: Classifier, state: TrainState, x: jax.Array, y: jax.Array, seen: jax.Array, learning_rate: float
) -> tuple[TrainState, jax.Array]:
    def loss(logits: jax.Array) -> jax.Array:
        return cross_entropy(logits, jnp.maximum(y, 0), seen).mean(where=y >= 0)

    return adam_step(network, state, jax.random.key(0), x, loss, learning_rate)


class FineTune(Baseline):
    name = "finetune"
    config_type: ClassVar[type[Config]] = NetworkConfig

    @property
    def network(self) -> Classifier:
        return Classifier(self.backbone.trunk or MLP((self.config.hidden,) * 2), len(self.state["counts"]))

    def start(self, x: np.ndarray) -> PyTree:
        state = init_state(
            self.network, jax.random.key(self.config.seed), x[:1], self.backbone.trunk_variables
        )
        # A fine-tuned backbone expects its own input range. Other features are brought to unit spread.
        centre = x.mean(0) * (self.backbone.trunk is None)
        spread = np.asarray((x - centre).std() or 1 if self.backbone.trunk is None else 1, np.float32)
        return {"network": state._asdict(), "centre": centre, "spread": spread}

    def batches(self, x: np.ndarray, y: np.ndarray) -> PyTree:
        """Yields each gradient step's features and labels. A label of -1 marks padding."""
        size = self.config.batch_size
        for start in range(0, len(x), size):
            yield pad_rows(x[start : start + size], size), pad_rows(y[start : start + size], size, -1)

    def train(self, saved: PyTree, batches: PyTree, seen: np.ndarray, decay: float = 1.0) -> PyTree:
        state = replicate(jax.tree.map(jnp.array, TrainState(**widen(saved, len(seen)))))
        network, centre, spread = self.network, self.state["centre"], self.state["spread"]
        for x, y in batches:
            seen = seen | np.isin(np.arange(len(seen)), y)
            x, y, classes = replicate(((x - centre) / spread, y, seen))
            state, loss = _step(network, state, x, y, classes, decay * self.config.learning_rate)
        check_finite(loss)
        return state._asdict()

    def update(self, x: np.ndarray, y: np.ndarray) -> None:
        self.state["network"] = self.train(
            self.state["network"], self.batches(x, y), self.state["counts"] > 0
        )

    def trained(self) -> PyTree:
        return self.state["network"]

    def solve(self) -> Callable[[np.ndarray], jax.Array]:
        variables = self.trained()["variables"]
        return lambda x: forward(self.network, variables, (x - self.state["centre"]) / self.state["spread"])
