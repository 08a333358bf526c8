"""Measures a model on a stream's test tasks."""

import functools
from typing import Any

import numpy as np

from continual_jax.model import Model
from continual_jax.run import metrics
from continual_jax.run.streams import Stream
from continual_jax.scores import Scores

# How many of a task's training samples find the component that stands for the task.
_PROBES = 128
_TEST_SAMPLE = 2048


class Evaluation:
    """Each test sample goes through the backbone once, however often it is scored."""

    def __init__(self, model: Model, stream: Stream) -> None:
        self.model, self.stream = model, stream
        self._features: dict[int, np.ndarray] = {}
        self._latest: dict[int, Scores] = {}

    def features(self, task: int) -> np.ndarray:
        if task not in self._features:
            self._features[task] = self.model.stream_features(self.stream.tests[task])
        return self._features[task]

    @functools.cached_property
    def test_sample(self) -> tuple[np.ndarray, np.ndarray]:
        """The features and class numbers of evenly spaced test samples, from all tasks."""
        tasks = [task for task, test in enumerate(self.stream.tests) if len(test)]
        if not tasks:
            return np.zeros((0, self.model.backbone.dimension), np.float32), np.zeros(0, np.int32)
        step = -(-sum(map(len, self.stream.tests)) // _TEST_SAMPLE)
        x, y = (
            np.concatenate([column(task)[::step] for task in tasks])
            for column in (self.features, self._labels)
        )
        return x, y

    def _labels(self, task: int) -> np.ndarray:
        return self.model.class_numbers(self.stream.tests[task].y)

    def row(self, stage: int) -> list[float | None]:
        """The accuracy on each task that has arrived by `stage`, and `None` for the others."""
        tasks = range(len(self.stream.tests))
        last = stage == len(self.stream.stages) - 1
        arrived = set(tasks) if last else {task for task, _ in self.stream.stages[: stage + 1]}
        self._latest = {
            t: self.model.learner.scores(self.features(t))
            for t in sorted(arrived)
            if len(self.stream.tests[t])
        }
        return [
            metrics.accuracy(self._latest[t], self._labels(t)) if t in self._latest else None for t in tasks
        ]

    def summary(self, matrix: list[list[float | None]]) -> dict[str, Any]:
        """The final figures, which are `None` if there are no test samples."""
        if not self._latest:
            self.row(len(self.stream.stages) - 1)
        names = ["accuracy", "grouped_accuracy", "within_task_accuracy"]
        sizes = [len(test) for test in self.stream.tests]
        summary: dict[str, Any] = dict.fromkeys([*names, "forgetting"])
        if self._latest:
            per_task = [self._accuracies(task, scores) for task, scores in self._latest.items()]
            means = np.average(per_task, axis=0, weights=[sizes[task] for task in self._latest])
            summary |= dict(zip(names, means.tolist(), strict=True))
            summary["forgetting"] = metrics.forgetting(np.array(matrix, float))
        components = self.model.learner.num_components
        routing = {
            t: np.bincount(s.route.argmax(1), minlength=components).tolist() for t, s in self._latest.items()
        }
        return summary | {
            "accuracy_matrix": matrix,
            "num_components": components,
            "routing": [routing.get(task, [0] * components) for task in range(len(sizes))],
            "test_sizes": sizes,
            "untrained_test_samples": sum(int((self._labels(task) < 0).sum()) for task in self._latest),
        }

    def _accuracies(self, task: int, scores: Scores) -> tuple[float, float, float]:
        labels, classes = self._labels(task), self.model.class_numbers(self.stream.classes[task])
        classes = classes[classes >= 0]
        probes = next((samples[:_PROBES] for t, samples in self.stream.stages if t == task), None)
        component = 0
        if probes is not None:
            probe_scores = self.model.learner.scores(self.model.stream_features(probes))
            component = metrics.best_component(probe_scores, self.model.class_numbers(probes.y), classes)
        return (
            metrics.accuracy(scores, labels),
            metrics.grouped_accuracy(scores, labels),
            metrics.within_task_accuracy(scores, labels, component, classes),
        )
