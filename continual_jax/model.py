"""A whole model, as one immutable value: a backbone, a method's state, and its classes' labels."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from continual_jax.backbones import FITTING_SAMPLES, Backbone
from continual_jax.backbones.extraction import device_features, host_features
from continual_jax.data import Inputs, in_batches
from continual_jax.data.checks import exact_array, label_key
from continual_jax.limits import MAX_FEATURES, check_classes, check_limit
from continual_jax.method import Info, Method
from continual_jax.numerics import Array
from continual_jax.numerics.batching import BLOCK, bucket, pad_rows
from continual_jax.predictor import Predictor
from continual_jax.scores import Scores
from continual_jax.settings import Config


class Batch(NamedTuple):
    """Samples that a model holds back, with their class numbers."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray

    def after(self, earlier: "Batch | None") -> "Batch":
        return Batch(*(np.concatenate(pair) for pair in zip(earlier or self.empty, self, strict=True)))

    @property
    def empty(self) -> "Batch":
        return Batch(*(column[:0] for column in self))


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """The commands and the estimators both work through this. Inputs have passed `checks.as_inputs`."""

    method: Method
    backbone: Backbone
    state: Any
    #: The label of each class number.
    labels: np.ndarray
    #: The first inputs, kept while there are too few to fit the backbone for good.
    opening: Batch | None = None
    #: The features of small calls, which gather until they are worth an update.
    waiting: Batch | None = None
    #: The `sample_ids` of what commands have taught it, in order.
    taught: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, "<u8"))
    #: The predictor, if it was saved with this state.
    fitted: Predictor | None = None

    @classmethod
    def create(
        cls,
        kind: type[Method],
        config: Config,
        x: np.ndarray,
        labels: np.ndarray,
        custom: Any = None,
        weights: Any = None,
    ) -> "Model":
        """An untrained model.

        Args:
          kind: the method.
          config: its config, or that of its published form.
          x: the start of the stream, which the backbone is fitted on.
          labels: the classes known ahead, in the order of their numbers.
          custom: the backbone, if the config names `custom`.
          weights: those of `x`.
        """
        backbone = Backbone.fit(config, x, custom, weights)
        check_limit(backbone.dimension, MAX_FEATURES, "features", "use a backbone, or reduce the dimension")
        method = kind.for_config(config)(config, backbone)
        return cls(method, backbone, method.init(backbone.dimension, len(labels)), labels)

    @property
    def config(self) -> Any:
        return self.method.config

    def but(self, **changes: Any) -> "Model":
        return dataclasses.replace(self, fitted=changes.pop("fitted", None), **changes)

    def class_numbers(self, y: np.ndarray) -> np.ndarray:
        """The class number of each label, or -1 if the model has not met it."""
        if len(self.labels) and len(y) and (self.labels.dtype.kind == "U") != (y.dtype.kind == "U"):
            raise ValueError(
                f"the model's labels are like {self.labels[0].item()!r}, but got {y[0].item()!r}"
            )
        return np.array([self._numbers.get(label_key(label), -1) for label in y.tolist()], np.int32)

    @functools.cached_property
    def _numbers(self) -> dict[Any, int]:
        return {label_key(label): i for i, label in enumerate(self.labels.tolist())}

    def with_labels(self, y: np.ndarray) -> "Model":
        """A model with room for the new labels in `y`, which are numbered in order of arrival."""
        new: dict[Any, Any] = {}
        for label in y[self.class_numbers(y) < 0].tolist():
            new.setdefault(label_key(label), label)
        if not new:
            return self
        check_classes(len(self.labels) + len(new))
        labels, dtype = exact_array([*self.labels.tolist(), *new.values()]), np.result_type(self.labels, y)
        labels = labels.astype(dtype) if dtype.kind == labels.dtype.kind else labels
        return self.but(
            labels=labels, state=self.method.grow(self.state, self.backbone.dimension, len(labels))
        )

    def features(self, batches: Iterable[np.ndarray], count: int) -> Array:
        """The features of `count` inputs on the device, with spare rows if the method takes padding."""
        return device_features(self.backbone, batches, self._padded(count))

    def _padded(self, count: int) -> int:
        return bucket(count, BLOCK) if self.method.weighted else count

    def learn(
        self, features: Array, y: np.ndarray, weights: np.ndarray | None = None
    ) -> tuple["Model", Info]:
        """One update, from the backbone's features and their class numbers."""
        size, batch = self._padded(len(y)), [features, y]
        if self.method.weighted:
            weights = np.ones(len(y), np.float32) if weights is None else weights
            batch = [a if len(a) == size else pad_rows(a, size) for a in (features, y, weights)]
        state, info = self.method.learn(self.state, *batch)
        return self.but(state=state), info

    def teach(self, x: np.ndarray, y: np.ndarray, weights: np.ndarray, ends_task: bool = False) -> "Model":
        """The model after some labelled inputs."""
        model = self.with_labels(y)
        if model.opening and x.ndim == 4 and x.dtype != model.opening.x.dtype:
            model = model.caught_up  # The type tells the pixels' scale, so two cannot share an array.
        batch = Batch(x, model.class_numbers(y), weights)
        if model.opening is not None:
            host_features(model.backbone, in_batches(x))  # Bad input must fail now.
            batch = batch.after(model.opening)
            model = model.but(opening=batch)
            if len(batch.y) >= self.opening_size:
                model = model.caught_up
        elif self.method.can_wait(len(y) + (len(model.waiting.y) if model.waiting else 0), batch.y):
            model = model.but(
                waiting=batch._replace(x=host_features(model.backbone, [x])).after(model.waiting)
            )
        elif model.waiting:
            model = model.but(
                waiting=batch._replace(x=host_features(model.backbone, in_batches(x))).after(model.waiting)
            ).caught_up
        else:
            model = model.learn(model.features(in_batches(x), len(y)), *batch[1:])[0]
        return model.end_task() if ends_task else model

    @property
    def opening_size(self) -> int:
        """The samples that settle the backbone. A task-free model must not depend on its first call."""
        return FITTING_SAMPLES if self.method.task_free else 16

    def end_task(self) -> "Model":
        model = self if self.method.task_free else self.caught_up
        return model.but(state=self.method.end_task(model.state))

    @functools.cached_property
    def _caught_up(self) -> "Model":
        if self.opening is None:
            return self.but(waiting=None).learn(*self.waiting)[0]  # type: ignore[misc]
        if self.fitted is not None:  # It was saved with the opening learned.
            return self.but(opening=None)
        x, y, weights = self.opening
        fresh = Model.create(
            type(self.method), self.config, self.backbone.described(x), self.labels, weights=weights
        )
        return fresh.but(taught=self.taught).learn(fresh.features(in_batches(x), len(y)), y, weights)[0]

    @property
    def caught_up(self) -> "Model":
        """The model with nothing held back."""
        return self._caught_up if self.opening or self.waiting else self

    @functools.cached_property
    def predictor(self) -> tuple[Backbone, Predictor]:
        """Fitted on first use. It is a function of this model alone, so threads that race here agree."""
        if self.fitted is not None:
            return self.backbone, self.fitted
        return self.caught_up.backbone, self.method.predictor(self.caught_up.state)

    def scores(self, x: Inputs) -> Iterator[Scores]:
        """Scores inputs in batches, because scores hold a value for every component and class."""
        backbone, head = self.predictor
        return (head.scores(host_features(backbone, [batch])) for batch in in_batches(backbone.view(x)))

    @property
    def num_components(self) -> int:
        return len(self.predictor[1].scores(np.zeros((1, self.backbone.dimension), np.float32)).classes)

    @property
    def holds_raw_samples(self) -> bool:
        return bool(self.opening or self.waiting) or self.method.holds_raw_samples(self.state)

    def without_samples(self) -> "Model":
        """A model that predicts the same, with its raw samples folded in or dropped."""
        return self.caught_up.but(
            state=self.method.without_samples(self.caught_up.state),
            taught=self.taught[:0],
            fitted=self.predictor[1],
        )
