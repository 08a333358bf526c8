"""What a continual learner offers to the code that feeds, evaluates and stores it."""

from typing import Any, ClassVar, Protocol, Self

import numpy as np

from continual_jax.backbones import Backbone
from continual_jax.numerics import PyTree
from continual_jax.scores import Scores
from continual_jax.settings import Config

#: A learner's state, as named trees of arrays. Each part becomes one checkpoint.
Parts = dict[str, PyTree]
#: Named scalars for the log.
Event = dict[str, float]


class Learner(Protocol):
    """A learner sees features, and classes numbered from 0. It never sees a task id."""

    name: ClassVar[str]
    config_type: ClassVar[type[Config]]
    #: True if the result does not depend on how the stream is cut into calls. Otherwise a call is a task.
    task_free: ClassVar[bool] = False

    def __init__(self, config: Any, backbone: Backbone, num_classes: int) -> None:
        """`num_classes` is a hint that saves compilations. More classes may follow."""

    @property
    def num_components(self) -> int:
        """The task models or mixture components so far."""

    @property
    def holds_raw_samples(self) -> bool:
        """Whether `parts` would contain training samples or their features, one by one."""

    @property
    def tracks_risks(self) -> bool:
        """Whether a run should log `risks` as it goes."""
        return False

    def risks(self, x_test: np.ndarray, y_test: np.ndarray) -> Event:
        """The method's risks and bounds as they stand."""
        return {}

    def learn(self, x: np.ndarray, y: np.ndarray) -> list[Event]:
        """Learns from the next samples of the stream."""

    def end_task(self) -> None:
        """Marks a task boundary. A task-free learner ignores it."""

    def scores(self, x: np.ndarray) -> Scores:
        """Scores each sample on its own. Learning goes on as if this had not been called."""

    def embed(self, x: np.ndarray) -> np.ndarray:
        """The samples in the space in which the learner compares them."""
        return x

    def generate(self, count: int) -> np.ndarray | None:
        """`[K,count,D]` samples from each component's VAE, if components have one."""
        return None

    def without_samples(self) -> Self:
        """A learner that predicts the same, with its raw samples folded in or dropped."""
        return self

    def parts(self) -> Parts:
        """The whole state. A frozen part is the same object at every call."""

    def restore(self, parts: Parts) -> None:
        """Takes over the state that `parts` gave."""
