"""A whole model: a backbone, a learner, and the labels that its class numbers stand for."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from continual_jax.backbones import Backbone
from continual_jax.learner import Event, Learner, Parts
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

    @classmethod
    def create(
        cls, learner_type: type[Learner], config: Config, x: np.ndarray, labels: np.ndarray
    ) -> "Model":
        """An untrained model. `x` is the start of the stream, and `labels` are the classes known ahead."""
        backbone = Backbone.fit(config.backbone, x, config.seed)
        return cls(config, backbone, learner_type(config, backbone, len(labels)), labels)

    def class_numbers(self, y: np.ndarray) -> np.ndarray:
        """The class number of each label, or -1 if the model has not met it."""
        if len(self.labels) and (self.labels.dtype.kind == "U") != (y.dtype.kind == "U"):
            raise ValueError(
                f"the model's labels are like {self.labels[0].item()!r}, but got {y[0].item()!r}"
            )
        numbers = {label: i for i, label in enumerate(self.labels.tolist())}
        return np.array([numbers.get(label, -1) for label in y.tolist()], np.int32)

    def learn(self, features: np.ndarray, y: np.ndarray) -> list[Event]:
        """Learns from the backbone's features. New labels are numbered in order of arrival."""
        unknown = y[self.class_numbers(y) < 0]
        labels = np.concatenate([self.labels, unknown[np.sort(np.unique(unknown, return_index=True)[1])]])
        events = self.learner.learn(features, dataclasses.replace(self, labels=labels).class_numbers(y))
        self.labels = labels
        return events

    def features(self, batches: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate([self.backbone(x) for x in batches])

    def scores(self, features: np.ndarray, batch_size: int = 4096) -> Iterator[Scores]:
        """Scores in batches, because they hold a value for every component and class."""
        for start in range(0, len(features), batch_size):
            yield self.learner.scores(features[start : start + batch_size])

    def parts(self) -> Parts:
        return {"backbone": self.backbone.state, **self.learner.parts()}

    def save(self, store: Store, extra: dict[str, Any] | None = None) -> None:
        description = {
            "method": self.learner.name,
            "holds_raw_samples": self.learner.holds_raw_samples,
            "config": self.config.flat(),
            "backbone": self.backbone.config.name,
            "input_shape": self.backbone.shape,
            "labels": self.labels.tolist(),
            "label_dtype": self.labels.dtype.name if self.labels.dtype.kind != "U" else "str",
        }
        store.save(description | (extra or {}), self.parts())

    @classmethod
    def load(cls, store: Store, learner_types: Iterable[type[Learner]]) -> "Model":
        """Opens a model of any of the given methods."""
        method = store.manifest()["method"]
        learner_type = next((kind for kind in learner_types if kind.name == method), None)
        if learner_type is None:
            raise ValueError(f"{store.folder} holds a model of another method, {method}")
        manifest, parts = store.load()
        config = learner_type.config_type.create(overrides=manifest["config"])
        resolved = dataclasses.replace(config.backbone, name=manifest["backbone"])
        backbone = Backbone(resolved, tuple(manifest["input_shape"]), parts.pop("backbone"))
        labels = np.array(manifest["labels"], manifest["label_dtype"])
        learner = learner_type(config, backbone, len(labels))
        learner.restore(parts)
        return cls(config, backbone, learner, labels)
