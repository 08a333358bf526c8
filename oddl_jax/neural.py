"""The paper's mixture: each component is a classifier and a VAE, and samples are routed by ELBO."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from continual_jax.devices import on_cpu, parallel
from continual_jax.nn.layers import cross_entropy
from continual_jax.nn.optimise import TrainState, train_step
from continual_jax.numerics import Array, PyTree
from continual_jax.numerics.batching import map_in_parts, map_rows
from continual_jax.numerics.stacks import map_stack
from continual_jax.predictor import Predictor
from continual_jax.scores import Scores
from oddl_jax.expansion import Assessment, class_distance, discrepancy, zero_one
from oddl_jax.memory import Memory, sample
from oddl_jax.networks import Component
from oddl_jax.selection import diversity_scores

# So many images' feature maps stay in a CPU's cache.
_CPU_IMAGES = 16


class Weights(NamedTuple):
    """One component's variables, and a mask of the classes that it has trained on."""

    variables: PyTree
    seen: Array


def _outputs(network: Component, weights: Weights, x: Array) -> tuple[jax.Array, jax.Array]:
    apply = functools.partial(network.apply, weights.variables)
    with jax.default_matmul_precision("highest"):  # So that a GPU routes as a CPU does.
        logits, elbo = map_in_parts(apply, x, _CPU_IMAGES) if network.vae.in_colour and on_cpu() else apply(x)
    return jnp.where(weights.seen, logits, -jnp.inf), jnp.asarray(elbo)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def train_steps(
    network: Component,
    batch_size: int,
    count: int,
    state: TrainState,
    seen: jax.Array,
    memory: Memory,
    key: jax.Array,
    learning_rate: float,
) -> tuple[TrainState, jax.Array, jax.Array]:
    """Steps of the evaluator on the memory (Eq. 12, 13). Returns its state, its classes and the losses."""
    seen = seen.at[memory.y].max(memory.used)
    batch_key, noise_key = jax.random.split(key)

    def step(state: TrainState, _: None) -> tuple[TrainState, jax.Array]:
        x, y = sample(memory, jax.random.fold_in(batch_key, state.step), batch_size)

        def loss(outputs: tuple[jax.Array, jax.Array]) -> jax.Array:
            logits, elbo = outputs
            return (cross_entropy(logits, y, seen) - elbo).mean()

        return train_step(network, optax.adam(learning_rate), state, noise_key, x, loss)

    state, losses = jax.lax.scan(step, state, length=count)
    return state, seen, losses


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def assess(
    network: Component,
    routed: bool,
    generated: int,
    stack: Weights,
    size: int,
    evaluator: Weights,
    memory: Memory,
    key: jax.Array,
) -> Assessment:
    """Compares the memory with each of the `size` frozen components, on samples from its VAE (Eq. 17, 19)."""
    on_memory = _outputs(network, evaluator, memory.x)

    def predictions(
        own: tuple[jax.Array, jax.Array], other: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        first, second = own[0].argmax(1), other[0].argmax(1)
        return first, jnp.where(other[1] > own[1], second, first) if routed else second

    def compare(weights: Weights) -> PyTree:
        x = jnp.asarray(network.apply(weights.variables, key, generated, method=Component.generate))
        source = predictions(_outputs(network, weights, x), _outputs(network, evaluator, x))
        return source, predictions(_outputs(network, weights, memory.x), on_memory)

    source, target = map_stack(compare, stack, size)
    loss = zero_one if routed else class_distance
    frozen = jnp.arange(len(stack.seen)) < size
    estimates = discrepancy(source, target, loss=loss, target_weights=memory.used)
    return Assessment(
        jnp.where(frozen, estimates, jnp.inf), diversity_scores(loss(*target), loss(*source), frozen)
    )


@parallel
def _route(network: Component, members: tuple[Weights, int], x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Every component's logits `[B,K,C]` and ELBO `[B,K]`."""
    logits, elbos = map_stack(lambda weights: _outputs(network, weights, x), *members)
    return logits.swapaxes(0, 1), elbos.T


class NeuralMixture(Predictor):
    """The frozen components, and the evaluator once it has trained. `classes` is as in `Scores`."""

    network: Component = struct.field(pytree_node=False)
    classes: tuple[tuple[int, ...], ...] = struct.field(pytree_node=False)
    stack: Weights

    def logits(self, x: Array) -> jax.Array:
        logits, elbos = map_stack(
            lambda weights: _outputs(self.network, weights, x), self.stack, len(self.classes)
        )
        return jnp.asarray(self._combine(logits.swapaxes(0, 1), elbos.T).logits)

    def scores(self, x: np.ndarray) -> Scores:
        """The component with the highest ELBO answers (Eq. 9)."""
        return self._combine(
            *map_rows(functools.partial(_route, self.network, (self.stack, len(self.classes))), x)
        )

    def _combine(self, logits: Array, elbos: Array) -> Scores:
        size = len(self.classes)
        return Scores.from_components(elbos[:, :size], logits[:, :size], np.array(self.classes))

    def generate(self, count: int) -> np.ndarray:
        draw = functools.partial(
            self.network.apply, key=jax.random.key(0), count=count, method=Component.generate
        )
        return np.asarray(map_stack(draw, self.stack.variables, len(self.classes)))[: len(self.classes)]
