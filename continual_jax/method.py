"""What a continual-learning method is: three pure functions over a pytree of state."""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Generic, TypeVar

import flax.linen as nn
import jax
import numpy as np

from continual_jax.anytime import Batch, Follower, Refit, through
from continual_jax.backbones import Backbone
from continual_jax.backbones.adapters import Adaptation
from continual_jax.numerics import Array, PyTree
from continual_jax.numerics.batching import padded_like
from continual_jax.numerics.trees import from_dictionaries
from continual_jax.predictor import Predictor
from continual_jax.settings import Config

State = TypeVar("State")
#: What an update has to log: named scalars, or columns of one length with NaN in the gaps.
Info = dict[str, Any]
#: A state as named pytrees. Each is saved as one checkpoint.
Parts = dict[str, PyTree]


@dataclasses.dataclass(frozen=True)
class Method(abc.ABC, Generic[State]):
    """A method sees features, and classes numbered from 0. It never sees a task id, and holds no state.

    Write `init`, `update` and `predictor`. None may change its arguments. The rest has working defaults.
    """

    config: Any
    #: Needed only by a method that fine-tunes it.
    backbone: Backbone | None = None

    name: ClassVar[str]
    config_type: ClassVar[type[Config]] = Config
    #: The method as published, if this is its default.
    paper: ClassVar[type["Method"] | None] = None
    #: True if the result does not depend on how the stream is cut into updates. Otherwise each is a task.
    task_free: ClassVar[bool] = False
    #: True if `update` also takes `weights`. Batches then come in few shapes, padded with rows of weight 0.
    weighted: ClassVar[bool] = False
    #: If set, the predictor is saved with the state, so that loading solves nothing. Its fields are arrays.
    saved_predictor: ClassVar[type[Predictor] | None] = None

    @abc.abstractmethod
    def init(self, dimension: int, num_classes: int) -> State:
        """The state before any sample, with room for `num_classes` classes."""

    @abc.abstractmethod
    def update(self, state: State, x: Array, y: Array) -> tuple[State, Info]:
        """The state after the features `[N,D]` of the classes `[N]`."""

    @abc.abstractmethod
    def predictor(self, state: State) -> Predictor:
        """Fits whatever prediction needs. Learning goes on from `state`, as if this had not been called."""

    def grow(self, state: State, dimension: int, num_classes: int) -> State:
        """Makes room for more classes: every array is padded with zeros to the shape that `init` gives it."""
        return padded_like(state, jax.eval_shape(functools.partial(self.init, dimension, num_classes)))

    def adaptation(self, examples: Batch) -> Adaptation | None:
        """The pass that adapts a pretrained backbone, if the config `ADAPTS` and `examples` are enough."""
        return None

    def learn(self, state: State, *batch: Array) -> tuple[State, Info]:
        """`update` as the host calls it. Override it for what cannot be traced, such as a warning."""
        return self.update(state, *batch)

    def due(self, waiting: int, y: np.ndarray) -> int:
        """How many of `waiting` samples, and then those of classes `y`, an estimator must learn now.

        The rest wait, and `schedule` says when they are learned.
        """
        return waiting + len(y)

    def refits(self, learned: int) -> Iterator[Refit]:
        """The refits to come after `learned` samples, by their counts alone. By default each brings one."""
        return (Refit(count, count) for count in itertools.count(1))

    def schedule(self, state: State, waiting: Batch, notes: Any) -> tuple[list[Refit], Any]:
        """The refits that the waiting samples bring, and then the next one.

        Also returns notes that save time. They come back with the same state and more samples, or are None.
        """
        return through(self.refits(0), len(waiting.y)), None

    def learn_noted(self, state: State, count: int, notes: Any) -> State | None:
        """The state after `count` waiting samples, if `schedule`'s notes give a shortcut to it."""
        return None

    def follower(self, state: State) -> Follower:
        """Predicts between refits. Only a method that refits less often than each sample needs its own."""
        return Follower(self.predictor(state))

    def events(self, state: State) -> list:
        """The changes that the method has found in the stream."""
        return []

    def end_task(self, state: State) -> State:
        """The state at a task boundary. A task-free method leaves it as it is."""
        return state

    def risks(self, state: State, x: np.ndarray, y: np.ndarray) -> Info:
        """Figures on test samples, which a run logs as it goes if the config has `track_risks`."""
        return {}

    def holds_raw_samples(self, state: State) -> bool:
        """Whether a training sample, or its features, can be read from the state. Unless told, it can."""
        return True

    def without_samples(self, state: State) -> State:
        """A state that predicts the same, with its raw samples folded in or dropped."""
        return state

    def parts(self, state: State) -> Parts:
        """Divides the state for saving. A part that has not changed is not written again."""
        return {"state": {"state": state}}

    def restore(self, parts: Parts, dimension: int) -> State:
        """The inverse of `parts`, each of which comes back as nested dictionaries."""
        template = jax.eval_shape(functools.partial(self.init, dimension, 1))
        return from_dictionaries(template, parts["state"]["state"])

    def from_format_1(self, parts: Parts) -> Parts:
        """Today's parts, for those of a model in format 1."""
        return parts

    @property
    def trunk(self) -> nn.Module | None:
        """The backbone's network, if the method must train it."""
        return self.backbone.network if self.backbone and self.backbone.fine_tuned else None

    @property
    def trunk_variables(self) -> PyTree:
        return self.backbone.variables if self.backbone and self.backbone.fine_tuned else None

    @classmethod
    def for_config(cls, config: Config) -> type["Method"]:
        """This method or its published form, whichever `config` is for."""
        return cls.paper if cls.paper and isinstance(config, cls.paper.config_type) else cls


class Correctable(Method[State]):
    """A method whose state can be corrected without the old samples. These run on the host."""

    @abc.abstractmethod
    def class_weights(self, state: State) -> np.ndarray:
        """The total weight of each class number's samples, up to the last that has any."""

    @abc.abstractmethod
    def relabel(self, state: State, numbers: np.ndarray) -> State:
        """`numbers` has each class's new one. Classes that share one are joined, and -1 drops a class."""

    @abc.abstractmethod
    def unlearn(self, state: State, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> State:
        """The state without samples that it has learned."""

    @abc.abstractmethod
    def merge(
        self, state: State, other: State, numbers: np.ndarray, shift: Any = 0, one_task: bool = False
    ) -> State:
        """One state of all that both have learned.

        Args:
          state: whose class numbers and features the result has.
          other: the state to add.
          numbers: the new number of each of its classes.
          shift: what to add to its features.
          one_task: whether it is part of the latest task of `state`.
        """


def numbered_parts(name: str, trees: Iterable[PyTree]) -> Parts:
    """A part for each frozen tree, so that it is written once."""
    return {f"{name}-{i}": tree for i, tree in enumerate(trees)}


def numbered(name: str, parts: Parts) -> list[PyTree]:
    """The inverse of `numbered_parts`."""
    return [parts[f"{name}-{i}"] for i in range(sum(key.startswith(f"{name}-") for key in parts))]
