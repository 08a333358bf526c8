"""A whole model: a backbone, a learner, and the labels that its class numbers stand for."""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from continual_jax.backbones import FITTING_SAMPLES, Backbone
from continual_jax.data import Inputs, in_batches
from continual_jax.devices import by_shares
from continual_jax.learner import Event, Learner, Parts
from continual_jax.limits import MAX_FEATURES, check_classes, check_limit
from continual_jax.numerics.batching import joined
from continual_jax.run.streams import Samples
from continual_jax.scores import Scores
from continual_jax.settings import Config
from continual_jax.store import Store


@dataclasses.dataclass
class Model:
    """The commands and the estimators both work through this. Inputs have passed `inputs.as_inputs`."""

    config: Config
    backbone: Backbone
    learner: Learner
    #: The label of each class number.
    labels: np.ndarray

    #: The first inputs and labels, kept while there are too few to fit the backbone for good.
    opening: tuple[np.ndarray, np.ndarray] | None = None
    _behind: bool = False

    @classmethod
    def create(
        cls,
        learner_type: type[Learner],
        config: Config,
        x: np.ndarray,
        labels: np.ndarray,
        custom: Any = None,
        provisional: bool = False,
    ) -> "Model":
        """An untrained model.

        Args:
          learner_type: the method.
          config: its config.
          x: the start of the stream.
          labels: the classes known ahead, in the order of their numbers.
          custom: the backbone, if the config names `custom`.
          provisional: `x` may be too short, so `teach` fits the backbone again once it has enough.
        """
        backbone = Backbone.fit(config, x, custom)
        check_limit(backbone.dimension, MAX_FEATURES, "features", "use a backbone, or reduce the dimension")
        provisional = provisional and backbone.learns_from_data and len(x) < _enough(learner_type)
        opening = (x[:0], labels[:0]) if provisional else None
        return cls(config, backbone, learner_type(config, backbone, len(labels)), labels, opening)

    @property
    def holds_raw_samples(self) -> bool:
        return self.opening is not None or self.learner.holds_raw_samples

    def class_numbers(self, y: np.ndarray) -> np.ndarray:
        """The class number of each label, or -1 if the model has not met it."""
        if len(self.labels) and (self.labels.dtype.kind == "U") != (y.dtype.kind == "U"):
            raise ValueError(
                f"the model's labels are like {self.labels[0].item()!r}, but got {y[0].item()!r}"
            )
        numbers = {label: i for i, label in enumerate(self.labels.tolist())}
        return np.array([numbers.get(label, -1) for label in y.tolist()], np.int32)

    def _labels_with(self, y: np.ndarray) -> np.ndarray:
        """The labels, with the new ones in `y` after them in order of arrival."""
        unknown = y[self.class_numbers(y) < 0]
        labels = np.concatenate([self.labels, unknown[np.sort(np.unique(unknown, return_index=True)[1])]])
        check_classes(len(labels))
        return labels if len(unknown) else self.labels

    def learn(self, features: np.ndarray, y: np.ndarray) -> list[Event]:
        """Learns from the backbone's features."""
        labels = self._labels_with(y)
        events = self.learner.learn(features, dataclasses.replace(self, labels=labels).class_numbers(y))
        self.labels, self.opening = labels, None
        return events

    def teach(self, x: np.ndarray, y: np.ndarray, ends_task: bool) -> None:
        """Learns from inputs. Bad input raises before anything changes."""
        features = self.features(in_batches(x))
        if self.opening is None:
            self.learn(features, y)
        else:
            self.labels = self._labels_with(y)
            self.opening = np.concatenate([self.opening[0], x]), np.concatenate([self.opening[1], y])
            self._behind = True
            if len(self.opening[1]) >= _enough(type(self.learner)) or (
                ends_task and not self.learner.task_free
            ):
                self._catch_up()
                self.opening = None
        if ends_task:
            self.learner.end_task()

    def _catch_up(self) -> None:
        """Starts afresh from the opening samples. They may come one by one, so this waits until needed."""
        if self._behind and self.opening is not None:
            x, y = self.opening
            fresh = Model.create(type(self.learner), self.config, x, self.labels)
            fresh.learn(fresh.features(in_batches(x)), y)
            self.backbone, self.learner, self._behind = fresh.backbone, fresh.learner, False

    def features(self, batches: Iterable[np.ndarray]) -> np.ndarray:
        return joined([self.backbone(x) for x in batches])

    def stream_features(self, samples: Samples) -> np.ndarray:
        """The features of part of a stream. Joined hosts each read and extract a share."""
        return by_shares(lambda share: self.features(samples[share].batches()), len(samples))

    def scores(self, x: Inputs) -> Iterator[Scores]:
        """Scores inputs in batches, because scores hold a value for every component and class."""
        self._catch_up()
        return (self.learner.scores(self.backbone(batch)) for batch in in_batches(x))

    def without_samples(self) -> "Model":
        """A model that predicts the same, with its raw samples folded in or dropped."""
        self._catch_up()
        return dataclasses.replace(self, learner=self.learner.without_samples(), opening=None)

    def parts(self) -> Parts:
        self._catch_up()
        parts = {"backbone": self.backbone.state, **self.learner.parts()}
        if self.opening is not None:
            parts["opening"] = {"x": self.opening[0], "y": self.class_numbers(self.opening[1])}
        return parts

    def save(self, store: Store, extra: dict[str, Any] | None = None) -> None:
        description = {
            "method": self.learner.name,
            "holds_raw_samples": self.holds_raw_samples,
            "config": self.config.flat(),
            "backbone": self.backbone.config.name,
            "input_shape": self.backbone.shape,
            "labels": self.labels.tolist(),
            "label_dtype": self.labels.dtype.name if self.labels.dtype.kind != "U" else "str",
        }
        store.save(description | (extra or {}), self.parts())

    @classmethod
    def load(cls, store: Store, learner_types: Iterable[type[Learner]], backbone: Any = None) -> "Model":
        """Opens a model of any of the given methods.

        `backbone` is the custom backbone that it was trained with, or a new place for its pretrained weights.
        """
        method = store.manifest()["method"]
        learner_type = next((kind for kind in learner_types if kind.name == method), None)
        if learner_type is None:
            raise ValueError(f"{store.folder} holds a model of another method, {method}")
        manifest, parts = store.load()
        config = learner_type.config_type.create(overrides=manifest["config"])
        if isinstance(backbone, str | os.PathLike):
            config.backbone.weights, backbone = os.fspath(backbone), None
        resolved = dataclasses.replace(config.backbone, name=manifest["backbone"])
        custom = backbone[0] if isinstance(backbone, tuple) else backbone
        fitted = Backbone(resolved, tuple(manifest["input_shape"]), parts.pop("backbone"), custom)
        fitted.verify()
        labels, opening = np.array(manifest["labels"], manifest["label_dtype"]), parts.pop("opening", None)
        learner = learner_type(config, fitted, len(labels))
        learner.restore(parts)
        return cls(config, fitted, learner, labels, opening and (opening["x"], labels[opening["y"]]))


def _enough(learner_type: type[Learner]) -> int:
    """The samples that settle the backbone. A task-free model must not depend on its first call's size."""
    return FITTING_SAMPLES if learner_type.task_free else 16
