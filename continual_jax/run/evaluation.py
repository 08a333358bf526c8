"""Measures a model on a stream's test tasks."""

import collections
import functools
from typing import Any

import numpy as np

from continual_jax.backbones import Backbone
from continual_jax.backbones.extraction import host_features
from continual_jax.devices import by_shares
from continual_jax.method import Info
from continual_jax.model import Model
from continual_jax.run import metrics
from continual_jax.run.streams import Samples, Stream
from continual_jax.scores import Scores

# How many of a task's training samples find the component that stands for the task.
_PROBES = 128
# The test samples that risks are tracked on.
_TEST_SAMPLE = 2048


def stream_features(backbone: Backbone, samples: Samples, cache_dir: str | None = None) -> np.ndarray:
    """The features of part of a stream, on the host. Joined hosts each read and extract a share."""
    return by_shares(lambda share: host_features(backbone, samples[share].batches(), cache_dir), len(samples))


class Evaluation:
    """Each test sample goes through the backbone once, however often it is scored."""

    def __init__(self, backbone: Backbone, stream: Stream, cache_dir: str | None) -> None:
        self.stream, self._extract = stream, functools.partial(stream_features, backbone, cache_dir=cache_dir)
        self.features = functools.cache(lambda task: self._extract(stream.tests[task]))
        self._latest: dict[int, Scores] = {}

    def risks(self, model: Model) -> Info:
        """The method's own figures, on evenly spaced test samples from all tasks."""
        tests = {task: test for task, test in enumerate(self.stream.tests) if len(test)}
        step = -(-sum(map(len, tests.values())) // _TEST_SAMPLE)
        x = [
            np.zeros((0, model.backbone.dimension), np.float32),
            *(self.features(task)[::step] for task in tests),
        ]
        y = [np.zeros(0, np.int32), *(model.class_numbers(test.y[::step]) for test in tests.values())]
        return model.method.risks(model.state, np.concatenate(x), np.concatenate(y))

    def row(self, model: Model, stage: int, ended: bool = True) -> list[float | None]:
        """The accuracy on each task that has arrived by `stage`, and `None` for the others."""
        tests, last = self.stream.tests, stage == len(self.stream.stages) - 1
        arrived = (
            range(len(tests)) if last and ended else sorted({t for t, _ in self.stream.stages[: stage + 1]})
        )
        self._latest = {t: model.predictor[1].scores(self.features(t)) for t in arrived if len(tests[t])}
        return [
            metrics.accuracy(self._latest[t], model.class_numbers(test.y)) if t in self._latest else None
            for t, test in enumerate(tests)
        ]

    def so_far(self, model: Model, stage: int) -> float:
        """The accuracy during a stage, on the tasks that have begun."""
        row = np.array([self.row(model, stage, ended=False)], float)
        return float(metrics.accuracy_so_far(row, [len(test) for test in self.stream.tests])[0])

    def summary(self, model: Model, matrix: list[list[float | None]]) -> dict[str, Any]:
        """The final figures, which are `None` if there are no test samples."""
        if not self._latest:
            self.row(model, len(self.stream.stages) - 1)
        names, tests = ["accuracy", "grouped_accuracy", "within_task_accuracy"], self.stream.tests
        summary: dict[str, Any] = dict.fromkeys(names)
        if self._latest:
            per_task = [self._accuracies(model, task, scores) for task, scores in self._latest.items()]
            means = np.average(per_task, axis=0, weights=[len(tests[task]) for task in self._latest])
            summary |= dict(zip(names, means.tolist(), strict=True))
        losses = metrics.forgetting(np.array(matrix, float)) if matrix else np.zeros(0)
        summary |= {
            "forgetting": float(np.mean(losses)) if len(losses) else None,
            "forgetting_tasks": len(losses),
        }
        tested = collections.Counter(label for test in tests for label in test.y.tolist())
        numbers = model.class_numbers(np.array(list(tested)))
        components, routes = model.num_components, {t: s.route.argmax(1) for t, s in self._latest.items()}
        return summary | {
            "accuracy_matrix": matrix,
            "num_components": components,
            "routing": [
                np.bincount(routes.get(t, np.zeros(0, int)), minlength=components).tolist()
                for t in range(len(tests))
            ],
            "test_sizes": [len(test) for test in tests],
            "tested_classes": sorted(map(list, tested.items())),
            "untested_classes": np.sort(np.delete(model.labels, numbers[numbers >= 0])).tolist(),
            "untrained_test_samples": sum(int((model.class_numbers(test.y) < 0).sum()) for test in tests),
        }

    def _accuracies(self, model: Model, task: int, scores: Scores) -> tuple[float, float, float]:
        labels, classes = (
            model.class_numbers(y) for y in (self.stream.tests[task].y, self.stream.classes[task])
        )
        classes, component = classes[classes >= 0], 0
        probes = next((samples[:_PROBES] for t, samples in self.stream.stages if t == task), None)
        if probes is not None:
            probe_scores = model.predictor[1].scores(self._extract(probes))
            component = metrics.best_component(probe_scores, model.class_numbers(probes.y), classes)
        return (
            metrics.accuracy(scores, labels),
            metrics.grouped_accuracy(scores, labels),
            metrics.within_task_accuracy(scores, labels, component, classes),
        )
