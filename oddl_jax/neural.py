"""The paper's mixture: each component is a classifier and a VAE, and samples are routed by ELBO."""

import copy
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.backbones import Backbone
from continual_jax.devices import highest, on_cpu, parallel, replicate
from continual_jax.learner import Parts
from continual_jax.nn.layers import MLP, cross_entropy, widen
from continual_jax.nn.optimise import TrainState, adam_step, check_finite, init_state
from continual_jax.numerics import Array, PyTree
from continual_jax.numerics.batching import bucket, map_rows
from continual_jax.numerics.stacks import map_stack, stack_trees
from continual_jax.scores import Scores
from oddl_jax.config import ODDLConfig
from oddl_jax.expansion import Assessment, class_distance, discrepancy, zero_one
from oddl_jax.memory import Memory, sample
from oddl_jax.mixture import PART_PREFIX, Mixture
from oddl_jax.networks import VAE, Component
from oddl_jax.selection import diversity_scores


class Weights(NamedTuple):
    """One component's variables, and a mask of the classes that it has trained on."""

    variables: PyTree
    seen: Array


def _outputs(network: Component, weights: Weights, x: Array) -> tuple[jax.Array, jax.Array]:
    logits, elbo = network.apply(weights.variables, x)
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

        return adam_step(network, state, noise_key, x, loss, learning_rate)

    state, losses = step(state, None) if count == 1 else jax.lax.scan(step, state, length=count)
    return state, seen, losses


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _assess(
    network: Component,
    routed: bool,
    generated: int,
    stack: Weights,
    size: int,
    evaluator: Weights,
    memory: Memory,
    key: jax.Array,
) -> Assessment:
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


@jax.jit
def _component_key(seed: int, index: int) -> jax.Array:
    return jax.random.fold_in(jax.random.PRNGKey(seed), index)


class NeuralMixture(Mixture):
    """The evaluator counts as a component once it has trained."""

    def __init__(self, config: ODDLConfig, backbone: Backbone, num_classes: int) -> None:
        self.config, self.backbone = config, backbone
        vae = VAE(
            backbone.dimension,
            config.hidden,
            config.latent,
            backbone.shape if backbone.gives_pixels else None,
        )
        self.network = Component(backbone.trunk or MLP((config.hidden,)), vae, max(num_classes, 2))
        self.frozen: list[Weights] = []
        self._stacks: dict[bool, Weights] = {}
        self._start_evaluator()

    @property
    def num_frozen(self) -> int:
        return len(self.frozen)

    @property
    def num_components(self) -> int:
        return len(self.frozen) + bool(self.seen.any())

    @property
    def _key(self) -> jax.Array:
        return _component_key(self.config.seed, len(self.frozen))

    def _start_evaluator(self) -> None:
        x = np.zeros((1, self.backbone.dimension), np.float32)
        self.state = init_state(self.network, self._key, x, self.backbone.trunk_variables)
        self.seen = jnp.zeros(self.network.num_classes, bool)

    def train(self, memory: Memory, newest_class: int) -> None:
        if newest_class >= self.network.num_classes:
            width = bucket(newest_class + 1, 16)
            self.network = self.network.clone(num_classes=width)
            self.state, (_, self.seen) = widen((self.state, Weights(None, self.seen)), width)
            self._stacks.clear()
        # On a CPU the gradient of a convolution is tens of times slower inside `scan`, even one of length 1.
        config, convolves = self.config, self.backbone.trunk is not None or self.network.vae.in_colour
        calls = config.steps if convolves and on_cpu() else 1
        state, seen, memory, key = replicate((self.state, self.seen, memory, self._key))
        for _ in range(calls):
            state, seen, losses = train_steps(
                self.network,
                config.batch_size,
                config.steps // calls,
                state,
                seen,
                memory,
                key,
                config.learning_rate,
            )
        # The old state is not donated, so that a round that diverges is dropped.
        check_finite(losses)
        self.state, self.seen = state, seen
        self._stacks.pop(True, None)

    def _stack(self, with_evaluator: bool) -> Weights:
        if with_evaluator not in self._stacks:
            members = self.frozen + [Weights(self.state.variables, self.seen)] * with_evaluator
            members = widen(members, self.network.num_classes)
            self._stacks[with_evaluator] = replicate(stack_trees(members, bucket(len(members), 16)))
        return self._stacks[with_evaluator]

    def assess(self, memory: Memory, key: jax.Array) -> Assessment:
        routed, evaluator = self.config.discrepancy == "routed", Weights(self.state.variables, self.seen)
        assessment = _assess(
            self.network,
            routed,
            self.config.generated,
            self._stack(False),
            len(self.frozen),
            evaluator,
            memory,
            key,
        )
        # Hosts whose rounding differed would otherwise part ways here.
        return highest(jax.device_get(assessment))

    def expand(self, memory: Memory) -> None:
        self.frozen.append(jax.tree.map(np.array, Weights(self.state.variables, self.seen)))
        self._stacks.clear()
        # The paper trains the first component and the first evaluator side by side, so that one goes on.
        if len(self.frozen) > 1:
            self._start_evaluator()

    def retire(self, memory: Memory, leaving: np.ndarray) -> None:
        pass

    def copy(self) -> "NeuralMixture":
        twin = copy.copy(self)
        twin.frozen, twin._stacks = list(self.frozen), {}
        return twin

    def scores(self, x: np.ndarray) -> Scores:
        size = self.num_components
        stack = self._stack(size > len(self.frozen))
        logits, elbos = map_rows(functools.partial(_route, self.network, (stack, size)), x)
        classes = np.where(np.asarray(stack.seen)[:size], np.arange(self.network.num_classes), -1)
        return Scores.from_components(elbos[:, :size], logits[:, :size], classes)

    def generate(self, count: int) -> np.ndarray:
        size = self.num_components
        draw = functools.partial(self.network.apply, key=self._key, count=count, method=Component.generate)
        return np.asarray(map_stack(draw, self._stack(size > len(self.frozen)).variables, size))[:size]

    def parts(self) -> Parts:
        frozen = {f"{PART_PREFIX}{i}": weights for i, weights in enumerate(self.frozen)}
        return frozen | {"evaluator": jax.tree.map(np.array, {"state": self.state, "seen": self.seen})}

    def restore(self, parts: Parts) -> None:
        count = sum(name.startswith(PART_PREFIX) for name in parts)
        self.frozen = [Weights(**parts[f"{PART_PREFIX}{i}"]) for i in range(count)]
        self.state = jax.tree.map(jnp.array, TrainState(**parts["evaluator"]["state"]))
        self.seen = jnp.array(parts["evaluator"]["seen"])
        self.network = self.network.clone(num_classes=len(self.seen))
