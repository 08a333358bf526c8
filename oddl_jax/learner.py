"""The expansion loop: plain Python around jitted steps."""

import copy
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.backbones import Backbone
from continual_jax.learner import Event, Learner, Parts
from continual_jax.numerics.batching import pad_rows
from continual_jax.scores import Scores
from oddl_jax.config import ODDLConfig
from oddl_jax.expansion import should_expand
from oddl_jax.kde import KDEMixture
from oddl_jax.memory import Memory, append, empty_memory, remove
from oddl_jax.mixture import Mixture
from oddl_jax.neural import NeuralMixture
from oddl_jax.selection import select_leaving
from oddl_jax.tracking import Labelled, RiskTracker


class ODDL(Learner):
    """Task-free learning. Samples are taken in rounds of a fixed size, however the calls cut the stream."""

    name = "oddl"
    config_type = ODDLConfig
    task_free = True

    def __init__(self, config: ODDLConfig, backbone: Backbone, num_classes: int) -> None:
        self.config = config
        self.mixture: Mixture = (KDEMixture if config.components == "kde" else NeuralMixture)(
            config, backbone, num_classes
        )
        self.memory = empty_memory(config.memory_size, backbone.dimension)
        self.samples_seen = 0
        # The samples of a round that is not complete yet.
        self._x, self._y = np.zeros((0, backbone.dimension), np.float32), np.zeros(0, np.int32)
        self._settled: Mixture | None = None
        self._tracker = RiskTracker(config.seed, backbone.dimension) if config.track_risks else None

    @property
    def num_components(self) -> int:
        return self._final().num_components

    @property
    def holds_raw_samples(self) -> bool:
        return bool(self.memory.size or len(self._y)) or self.mixture.holds_raw_samples or self.tracks_risks

    @property
    def tracks_risks(self) -> bool:
        return self._tracker is not None

    def risks(self, x_test: np.ndarray, y_test: np.ndarray) -> Event:
        if self._tracker is None or not self.samples_seen:
            return {}
        return self._tracker.measure(self.mixture, self.memory, Labelled(x_test, y_test))

    def learn(self, x: np.ndarray, y: np.ndarray) -> list[Event]:
        self._settled = None
        x, y = np.concatenate([self._x, x]), np.concatenate([self._y, y], dtype=np.int32)
        size = self.config.round_size
        whole = len(y) // size * size
        self._x, self._y = x[whole:].copy(), y[whole:]
        events = []
        for start in range(0, whole, size):
            rows = slice(start, start + size)
            if self._tracker:
                self._tracker.visit(x[rows], y[rows], self.samples_seen)
            self._take(x[rows], y[rows])
            if int(self.memory.size) + size > self.config.memory_size:
                events.append(self._expand_or_make_room())
        return events

    def end_task(self) -> None:
        pass

    def _take(self, x: np.ndarray, y: np.ndarray) -> None:
        size = self.config.round_size
        self.memory = append(self.memory, pad_rows(x, size), pad_rows(y, size), len(y))
        self.samples_seen += len(y)
        self.mixture.train(self.memory, int(y.max()))

    def _expand_or_make_room(self) -> Event:
        config, mixture = self.config, self.mixture
        event: Event = {"samples": self.samples_seen}
        assess_key, select_key = _keys(config.seed, self.samples_seen % 2**31)
        grows = config.max_components > 1
        expand, diversity = grows and not mixture.num_frozen, np.zeros(config.memory_size, np.float32)
        if grows and not expand:
            discrepancies, diversity = jax.device_get(mixture.assess(self.memory, assess_key))
            event["discrepancy"] = float(discrepancies.min())
            expand = bool(should_expand(discrepancies, config.threshold))
        if expand and mixture.num_frozen and mixture.num_components >= config.max_components:
            expand = False
            warnings.warn("ODDL is at max_components: the last one learns all that is new", stacklevel=2)
        if expand:
            mixture.expand(self.memory)
            if self._tracker:
                self._tracker.freeze(self.memory)
            leaving = np.ones(config.memory_size, bool)
        else:
            leaving = np.asarray(
                select_leaving(self.memory, diversity, select_key, config.evict, config.selection)
            )
            mixture.retire(self.memory, leaving)
        self.memory = remove(self.memory, leaving)
        return event | {"components": mixture.num_frozen}

    def _final(self) -> Mixture:
        """The mixture as it would be if the stream ended here, so that the newest samples count too."""
        if self._settled is None:
            twin = copy.copy(self)
            twin.mixture, twin.memory = self.mixture.copy(), jax.tree.map(jnp.array, self.memory)
            if len(self._y):
                twin._take(self._x, self._y)
            if twin.memory.size:
                twin.mixture.retire(twin.memory, np.asarray(twin.memory.used))
            self._settled = twin.mixture
        return self._settled

    def scores(self, x: np.ndarray) -> Scores:
        return self._final().scores(x)

    def embed(self, x: np.ndarray) -> np.ndarray:
        return self._final().embed(x)

    def generate(self, count: int) -> np.ndarray | None:
        return self._final().generate(count)

    def without_samples(self) -> "ODDL":
        twin = copy.copy(self)
        twin.mixture, twin._settled, twin._tracker = self._final().without_samples(), None, None
        twin.memory, twin._x, twin._y = empty_memory(*self.memory.x.shape), self._x[:0], self._y[:0]
        return twin

    def parts(self) -> Parts:
        size = self.config.round_size
        memory = {
            "buffer": jax.tree.map(np.array, self.memory),
            "round": Memory(pad_rows(self._x, size), pad_rows(self._y, size), np.asarray(len(self._y))),
            "samples_seen": np.asarray(self.samples_seen),
        }
        tracked = self._tracker.parts() if self._tracker else {}
        return self.mixture.parts() | self._final().tuned() | {"memory": memory} | tracked

    def restore(self, parts: Parts) -> None:
        self.mixture.restore(parts)
        self.memory = jax.tree.map(jnp.array, Memory(**parts["memory"]["buffer"]))
        x, y, size = Memory(**parts["memory"]["round"])
        self._x, self._y = np.array(x[:size]), np.array(y[:size])
        self.samples_seen = int(parts["memory"]["samples_seen"])
        self._final().restore_tuned(parts)
        if self._tracker and "visited" in parts:
            self._tracker.restore(parts)
        else:
            self._tracker = None  # An exported model has dropped the samples.


@jax.jit
def _keys(seed: int, step: int) -> tuple[jax.Array, ...]:
    return tuple(jax.random.split(jax.random.fold_in(jax.random.key(seed + 1), step)))
