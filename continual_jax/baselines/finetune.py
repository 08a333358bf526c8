"""Fine-tuning: one network trained on each batch as it arrives. It is the floor."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from continual_jax.baselines.base import Baseline
from continual_jax.devices import replicate
from continual_jax.nn.layers import MLP, Classifier, cross_entropy, forward
from continual_jax.nn.optimise import TrainState, adam, check_finite, init_state, train_step
from continual_jax.numerics import PyTree
from continual_jax.numerics.batching import copied, pad_rows
from continual_jax.settings import Config, setting


@dataclasses.dataclass(frozen=True)
class NetworkConfig(Config):
    hidden: int = setting(400, "Units in each of the two hidden layers.", least=1)
    batch_size: int = setting(10, "New samples in a gradient step.", least=1)
    learning_rate: float = setting(3e-4, "Adam's step size.", above=0)

    FINE_TUNED_BACKBONE = "slim_resnet18"


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _step(
    network: Classifier, state: TrainState, x: jax.Array, y: jax.Array, seen: jax.Array, learning_rate: float
) -> tuple[TrainState, jax.Array]:
    def loss(logits: jax.Array) -> jax.Array:
        return cross_entropy(logits, jnp.maximum(y, 0), seen).mean(where=y >= 0)

    return train_step(network, optax.adam(learning_rate), state, jax.random.key(0), x, loss)


@functools.cache  # The same function for the same network, so that `jit` knows it again.
def _scorer(network: Classifier) -> Callable:
    return lambda variables, centre, spread, x: forward(network, variables, (x - centre) / spread)


class FineTune(Baseline):
    name = "finetune"
    config_type: ClassVar[type[Config]] = NetworkConfig

    def network(self, num_classes: int) -> Classifier:
        return Classifier(self.trunk or MLP((self.config.hidden,) * 2), num_classes)

    def init(self, dimension: int, num_classes: int) -> PyTree:
        x, key, optimiser = np.zeros((1, dimension), np.float32), jax.random.key(self.config.seed), adam(1.0)
        network = init_state(self.network(max(num_classes, 1)), optimiser, key, x, self.trunk_variables)
        return {
            "counts": np.zeros(num_classes, np.int64),
            "network": network,
            "centre": x[0],
            "spread": np.float32(1),
        }

    def scaling(self, state: PyTree, x: np.ndarray) -> PyTree:
        """The first task brings features to unit spread, unless a fine-tuned backbone needs pixels."""
        if state["counts"].any() or self.trunk is not None:
            return state
        return state | {"centre": x.mean(0), "spread": np.float32((x - x.mean(0)).std() or 1)}

    def batches(self, x: np.ndarray, y: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each gradient step's features and labels. A label of -1 marks padding."""
        size = self.config.batch_size
        for start in range(0, len(x), size):
            yield pad_rows(x[start : start + size], size), pad_rows(y[start : start + size], size, -1)

    def train(self, state: PyTree, batches: Iterable[tuple], decay: float = 1.0) -> PyTree:
        weights, seen = replicate(copied(state["network"])), state["counts"] > 0
        network, rate = self.network(len(seen)), decay * self.config.learning_rate
        for x, y in batches:
            seen = seen | np.isin(np.arange(len(seen)), y)
            weights, loss = _step(
                network, weights, *replicate(((x - state["centre"]) / state["spread"], y, seen)), rate
            )
        check_finite(loss)
        return state | {"network": weights}

    def changes(self, state: PyTree, x: np.ndarray, y: np.ndarray) -> PyTree:
        return self.train(self.scaling(state, x), self.batches(x, y))

    def solve(self, state: PyTree) -> tuple:
        return (
            _scorer(self.network(len(state["counts"]))),
            state["network"].variables,
            state["centre"],
            state["spread"],
        )
