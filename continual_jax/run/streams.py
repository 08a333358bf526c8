"""Turns a data set into a stream of tasks."""

import csv
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from continual_jax.data import Dataset, Inputs, hold_out, in_batches
from continual_jax.limits import check_classes
from continual_jax.settings import StreamConfig


@dataclasses.dataclass(frozen=True)
class Samples:
    """Some rows of a split. Inputs are read only when asked for."""

    source: Inputs
    rows: np.ndarray
    y: np.ndarray
    #: In the permuted scenario, the task's order of the flattened inputs.
    columns: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: slice) -> "Samples":
        return dataclasses.replace(self, rows=self.rows[index], y=self.y[index])

    def batches(self) -> Iterator[np.ndarray]:
        for x in in_batches(self.source[self.rows]):
            yield x if self.columns is None else x.reshape(len(x), -1)[:, self.columns].reshape(x.shape)

    @property
    def x(self) -> np.ndarray:
        return np.concatenate(list(self.batches()))


class Stage(NamedTuple):
    """A stretch of the stream. Only the evaluation looks at `task`."""

    task: int
    samples: Samples


class Stream(NamedTuple):
    """The training stages in order, and each task's classes and test samples."""

    stages: list[Stage]
    classes: list[np.ndarray]
    tests: list[Samples]

    def opening(self, count: int) -> np.ndarray:
        """The first `count` inputs, whichever stages they are in."""
        blocks: list[np.ndarray] = []
        for _, samples in self.stages:
            if missing := count - sum(map(len, blocks)):
                blocks.append(samples[:missing].x)
        return np.concatenate(blocks)


def make_stream(data: Dataset, config: StreamConfig, seed: int) -> Stream:
    """Builds the stream. Its order depends on the seed and on the classes' order, never on their names."""
    if config.validation:
        data = hold_out(data.x_train, data.y_train, config.validation, seed)
    rng = np.random.default_rng([seed, 2])
    order = _class_order(data.y_train, config)
    check_classes(len(order))
    if config.scenario == "permuted":
        return _permuted(data, order, config, rng)

    num_tasks = config.num_tasks or min(5, len(order))
    if num_tasks > len(order):
        raise ValueError(f"{num_tasks} tasks need at least as many classes, but there are {len(order)}")
    classes = np.array_split(order, num_tasks)
    rows = rng.permutation(len(data.y_train))
    if config.scenario == "imbalanced":
        rows = _long_tail(rows, data.y_train, rng.permutation(order), config.imbalance, rng)
    tasks = _task_of(data.y_train[rows], classes)
    if config.scenario == "blurry":
        moved = rng.random(len(rows)) < config.blur
        tasks = np.where(moved, rng.integers(num_tasks, size=len(rows)), tasks)

    cycles = config.cycles if config.scenario == "recurring" else 1
    visits = [np.array_split(rows[tasks == t][: config.samples_per_task], cycles) for t in range(num_tasks)]
    stages = [
        Stage(t, Samples(data.x_train, visit[cycle], data.y_train[visit[cycle]]))
        for cycle in range(cycles)
        for t, visit in enumerate(visits)
        if len(visit[cycle])
    ]
    test_tasks = _task_of(data.y_test, classes)
    tests = [_test_samples(data, np.flatnonzero(test_tasks == t), config) for t in range(num_tasks)]
    return Stream(stages, classes, tests)


def _test_samples(
    data: Dataset, rows: np.ndarray, config: StreamConfig, columns: np.ndarray | None = None
) -> Samples:
    # Evenly spaced, because test splits are often sorted by class.
    count = min(len(rows), config.tests_per_task or len(rows))
    rows = rows[np.linspace(0, len(rows), count, endpoint=False).astype(int)]
    return Samples(data.x_test, rows, data.y_test[rows], columns)


def _class_order(labels: np.ndarray, config: StreamConfig) -> np.ndarray:
    classes = np.unique(labels)
    if config.class_order and config.order_seed is not None:
        raise ValueError("give stream.class_order or stream.order_seed, not both")
    if config.order_seed is not None:
        return np.random.default_rng(config.order_seed).permutation(classes)
    if not config.class_order:
        return classes
    names = [str(int(c)) if classes.dtype.kind == "f" else str(c) for c in classes]
    wanted = next(csv.reader([config.class_order], skipinitialspace=True))
    if sorted(wanted) != sorted(names):
        odd = sorted(set(wanted) ^ set(names)) or [name for name in names if wanted.count(name) > 1]
        raise ValueError(f"stream.class_order must name each class once; check {', '.join(odd[:5])}")
    return classes[[names.index(name) for name in wanted]]


def _task_of(labels: np.ndarray, classes: list[np.ndarray]) -> np.ndarray:
    """Each label's task. A class that was never trained joins the last task, so that it is still scored."""
    tasks = np.full(len(labels), len(classes) - 1)
    for task, members in enumerate(classes):
        tasks[np.isin(labels, members)] = task
    return tasks


def _long_tail(
    rows: np.ndarray, labels: np.ndarray, ranking: np.ndarray, ratio: float, rng: np.random.Generator
) -> np.ndarray:
    """Thins the classes geometrically, down to `1 / ratio` of the last one."""
    keep = np.zeros(len(rows), bool)
    for label, share in zip(ranking, np.geomspace(1, 1 / ratio, len(ranking)), strict=True):
        members = np.flatnonzero(labels[rows] == label)
        keep[members[: max(1, round(share * len(members)))]] = True
    return rng.permutation(rows[keep])  # Otherwise the rare classes would all come early.


def _permuted(data: Dataset, classes: np.ndarray, config: StreamConfig, rng: np.random.Generator) -> Stream:
    """Every task has all the classes, with its own permutation of the inputs."""
    stages, tests = [], []
    for task in range(config.num_tasks or 5):
        columns = rng.permutation(int(np.prod(data.x_train.shape[1:])))
        rows = rng.permutation(len(data.y_train))[: config.samples_per_task]
        stages.append(Stage(task, Samples(data.x_train, rows, data.y_train[rows], columns)))
        tests.append(_test_samples(data, np.arange(len(data.y_test)), config, columns))
    return Stream(stages, [classes] * len(stages), tests)
