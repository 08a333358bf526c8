"""ODDL as published: a host loop around jitted steps, because its mixture of networks grows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.devices import highest, replicate
from continual_jax.method import Info, Method, Parts, numbered, numbered_parts
from continual_jax.nn.layers import MLP
from continual_jax.nn.optimise import TrainState, adam, check_finite, init_state
from continual_jax.numerics import Array
from continual_jax.numerics.batching import bucket, copied, pad_rows, padded_like
from continual_jax.numerics.stacks import set_slot
from continual_jax.numerics.trees import from_dictionaries
from oddl_jax.config import PaperODDLConfig
from oddl_jax.expansion import Assessment, decide, step_keys, warn_if_refused
from oddl_jax.memory import Memory, append, empty_memory, remove, room
from oddl_jax.networks import VAE, Component
from oddl_jax.neural import NeuralMixture, Weights, assess, train_steps
from oddl_jax.tracking import Labelled, Tracked


class NeuralState(NamedTuple):
    #: The frozen components as they are saved, and all of them stacked on the device.
    frozen: tuple[Weights, ...]
    stack: Weights
    evaluator: TrainState
    #: `[C]`, the classes that the evaluator has trained on.
    seen: Array
    memory: Memory
    samples_seen: int
    tracked: Tracked | None

    @property
    def weights(self) -> Weights:
        return Weights(self.evaluator.variables, self.seen)


class PaperODDL(Method[NeuralState]):
    """The evaluator trains after each round of samples, however the updates cut the stream."""

    name = "oddl"
    config_type = PaperODDLConfig
    task_free = True

    def network(self, dimension: int, num_classes: int) -> Component:
        image = self.backbone.shape if self.backbone and self.backbone.gives_pixels else None
        vae = VAE(dimension, self.config.hidden, self.config.latent, image)
        return Component(self.trunk or MLP((self.config.hidden,)), vae, num_classes)

    def _network(self, state: NeuralState) -> Component:
        return self.network(state.memory.x.shape[1], len(state.seen))

    def _evaluator(self, dimension: int, num_classes: int, index: int) -> tuple[TrainState, Array]:
        key, x = _component_key(self.config.seed, index), np.zeros((1, dimension), np.float32)
        optimiser, network = adam(self.config.learning_rate), self.network(dimension, num_classes)
        return init_state(network, optimiser, key, x, self.trunk_variables), jnp.zeros(num_classes, bool)

    def init(self, dimension: int, num_classes: int) -> NeuralState:
        evaluator, seen = self._evaluator(dimension, max(num_classes, 2), 0)
        stack = _stack([], Weights(evaluator.variables, seen))
        tracked = Tracked.empty(dimension) if self.config.track_risks else None
        return NeuralState(
            (), stack, evaluator, seen, empty_memory(self.config.memory_size, dimension), 0, tracked
        )

    def grow(self, state: NeuralState, dimension: int, num_classes: int) -> NeuralState:
        return state  # `update` widens the networks just where a class arrives, so that cuts have no effect.

    def update(self, state: NeuralState, x: Array, y: Array) -> tuple[NeuralState, Info]:
        x, y, size, events = np.asarray(x, np.float32), np.asarray(y, np.int32), self.config.round_size, []
        state = state._replace(memory=copied(state.memory))
        ends = np.arange(size - state.samples_seen % size, len(y), size)
        for new_x, new_y in zip(np.split(x, ends), np.split(y, ends), strict=True):
            if new_y.max() >= len(state.seen):
                state = self._widen(state, bucket(int(new_y.max()) + 1, 16))
            rows = Memory(pad_rows(new_x, size), pad_rows(new_y, size), np.int32(0))
            memory = append(state.memory, rows, np.arange(size) < len(new_y))
            state = state._replace(memory=memory, samples_seen=state.samples_seen + len(new_y))
            if state.samples_seen % size:
                break
            if state.tracked:
                state = state._replace(
                    tracked=state.tracked.visit(memory, size, state.samples_seen, self.config.seed)
                )
            state = self._train(state)
            if not room(memory._replace(size=np.asarray(memory.size)), state.samples_seen, size):
                state, discrepancy = self.expand_or_make_room(state)
                events.append((state.samples_seen, discrepancy, len(state.frozen)))
        return state, dict(
            zip(["samples", "discrepancy", "components"], zip(*events, strict=True), strict=False)
        )

    def _widen(self, state: NeuralState, width: int) -> NeuralState:
        evaluator, seen = jax.eval_shape(lambda: self._evaluator(state.memory.x.shape[1], width, 0))
        evaluator, seen = padded_like((state.evaluator, state.seen), (evaluator, seen))
        return state._replace(evaluator=evaluator, seen=seen)

    def _train(self, state: NeuralState) -> NeuralState:
        config, network = self.config, self._network(state)
        key = _component_key(config.seed, len(state.frozen))
        evaluator, seen, memory, key = replicate((state.evaluator, state.seen, state.memory, key))
        evaluator, seen, losses = train_steps(
            network, config.batch_size, config.steps, evaluator, seen, memory, key, config.learning_rate
        )
        check_finite(losses)
        return state._replace(evaluator=evaluator, seen=seen)

    def expand_or_make_room(self, state: NeuralState, force: bool = False) -> tuple[NeuralState, float]:
        """Tests a full memory, and returns the least discrepancy too. `force` expands whatever it is."""
        config, memory, frozen = self.config, state.memory, len(state.frozen)
        keys = step_keys(config.seed, state.samples_seen % 2**31)
        assessment = Assessment(np.full(1, np.nan, np.float32), np.zeros(config.memory_size, np.float32))
        if frozen:
            state = state._replace(stack=_with_room(state))
            settings = self._network(state), config.discrepancy == "routed", config.generated
            found = assess(*settings, state.stack, frozen, state.weights, memory, keys[0])
            # Hosts whose rounding differed would otherwise part ways here.
            discrepancies, diversity = highest(jax.device_get(found))
            assessment = Assessment(discrepancies.min(keepdims=True), diversity)
        expand, refused, leaving = jax.device_get(
            decide(config.expansion, assessment, memory, frozen, frozen + 1, keys[1])
        )
        warn_if_refused(refused)
        if expand or force:
            tracked = state.tracked and state.tracked.freeze(memory, config.seed)
            state = state._replace(
                frozen=(*state.frozen, jax.device_get(state.weights)),
                stack=_with_evaluator(state),
                tracked=tracked,
            )
            # The paper trains the first component and the first evaluator side by side, so that one goes on.
            if frozen:
                evaluator, seen = self._evaluator(memory.x.shape[1], len(state.seen), frozen + 1)
                state = state._replace(evaluator=evaluator, seen=seen)
        return state._replace(memory=remove(memory, leaving | force)), float(assessment.discrepancies[0])

    def _mixture(self, state: NeuralState) -> NeuralMixture:
        stack = _with_evaluator(state)
        seen = np.asarray(stack.seen)[: len(state.frozen) + 1]
        classes = np.where(seen, np.arange(seen.shape[1]), -1)[seen.any(1)]
        return NeuralMixture(self._network(state), tuple(map(tuple, classes.tolist())), stack)

    def _end_round(self, state: NeuralState) -> NeuralState:
        """Trains on a round that is not complete, so that the newest samples count too."""
        missing = -state.samples_seen % self.config.round_size
        return self._train(state)._replace(samples_seen=state.samples_seen + missing) if missing else state

    def predictor(self, state: NeuralState) -> NeuralMixture:
        return self._mixture(self._end_round(state))

    def due(self, waiting: int, y: np.ndarray) -> int:
        return 0 if waiting + len(y) < self.config.round_size else waiting + len(y)

    def risks(self, state: NeuralState, x: np.ndarray, y: np.ndarray) -> Info:
        """The risks and their bounds, if they are tracked and a round has been learned."""
        if not state.tracked or state.samples_seen < self.config.round_size:
            return {}
        return state.tracked.measure(self.predictor(state), state.memory, Labelled(x, y), self.config.seed)

    def holds_raw_samples(self, state: NeuralState) -> bool:
        return bool(state.memory.size or state.tracked)

    def without_samples(self, state: NeuralState) -> NeuralState:
        return self._end_round(state)._replace(memory=empty_memory(*state.memory.x.shape), tracked=None)

    def parts(self, state: NeuralState) -> Parts:
        parts = numbered_parts("component", state.frozen) | {
            "evaluator": {"state": state.evaluator, "seen": state.seen}
        }
        if state.tracked:
            parts |= numbered_parts("source", state.tracked.sources) | {"visited": state.tracked.visited}
        return parts | {"memory": {"buffer": state.memory, "samples_seen": state.samples_seen}}

    def restore(self, parts: Parts, dimension: int) -> NeuralState:
        template, seen = (
            jax.eval_shape(lambda: self._evaluator(dimension, 2, 0))[0],
            parts["evaluator"]["seen"],
        )
        evaluator = from_dictionaries(template, parts["evaluator"]["state"])
        frozen = tuple(Weights(**part) for part in numbered("component", parts))
        sources = tuple(Labelled(**part) for part in numbered("source", parts))
        tracked = Tracked(Labelled(**parts["visited"]), sources) if "visited" in parts else None
        memory, samples_seen = Memory(**parts["memory"]["buffer"]), int(parts["memory"]["samples_seen"])
        return NeuralState(
            frozen,
            _stack(frozen, Weights(evaluator.variables, seen)),
            evaluator,
            seen,
            memory,
            samples_seen,
            tracked,
        )

    def from_format_1(self, parts: Parts) -> Parts:
        memory, samples_seen = format_1_memory(parts)
        return parts | {"memory": {"buffer": memory._asdict(), "samples_seen": samples_seen}}


def format_1_memory(parts: Parts) -> tuple[Memory, int]:
    """The memory and the position. Format 1 kept the samples of an unfinished round apart."""
    memory, unfinished = (
        jax.tree.map(jnp.array, Memory(**parts["memory"][key])) for key in ("buffer", "round")
    )
    return append(memory, unfinished, unfinished.used), int(parts["memory"]["samples_seen"] + unfinished.size)


def _stack(members: Sequence[Weights], evaluator: Weights) -> Weights:
    """Stacks components, each as wide as the evaluator."""
    members = [padded_like(member, evaluator) for member in members]
    return jax.tree.map(
        lambda own, *rest: np.array(rest, own.dtype).reshape(-1, *own.shape), evaluator, *members
    )


def _with_room(state: NeuralState) -> Weights:
    """The frozen stack with a spare slot, and as wide as the evaluator. It is seldom too small."""
    slots = bucket(len(state.frozen) + 1, 16)
    template = jax.tree.map(lambda a: jax.ShapeDtypeStruct((slots, *a.shape), a.dtype), state.weights)
    return replicate(padded_like(state.stack, template))


def _with_evaluator(state: NeuralState) -> Weights:
    return set_slot(_with_room(state), len(state.frozen), state.weights)


@jax.jit
def _component_key(seed: int, index: int) -> Any:
    # A raw key, because `replicate` sends it between hosts as NumPy.
    return jax.random.fold_in(jax.random.PRNGKey(seed), index)
