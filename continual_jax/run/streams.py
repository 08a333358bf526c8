"""Turns a data set into a stream of tasks."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from continual_jax.data import Dataset, Inputs, hold_out, in_batches
from continual_jax.data.columns import Rows
from continual_jax.data.dataset import Hashed
from continual_jax.limits import check_classes
from continual_jax.run.tasks import Shuffler, class_order, divide_classes, order_task_ids
from continual_jax.run.taught import ids_in, sample_ids
from continual_jax.settings import StreamConfig


@dataclasses.dataclass(frozen=True)
class Samples:
    """Some rows of a split. Inputs are read only when asked for."""

    source: Inputs
    rows: np.ndarray
    y: np.ndarray
    #: The `sample_ids` of the whole source.
    source_ids: np.ndarray
    #: In the permuted scenario, the task's order of the flattened inputs.
    columns: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: slice | np.ndarray) -> "Samples":
        return dataclasses.replace(self, rows=self.rows[index], y=self.y[index])

    @property
    def ids(self) -> np.ndarray:
        return self.source_ids[self.rows]

    def batches(self) -> Iterator[np.ndarray]:
        for x in in_batches(self.source[self.rows]):
            yield x if self.columns is None else x.reshape(len(x), -1)[:, self.columns].reshape(x.shape)

    @property
    def x(self) -> np.ndarray:
        return np.concatenate(list(self.batches()))

    def described(self, x: np.ndarray) -> Any:
        """Inputs from this source, with their columns if it is a table."""
        return Rows(x, self.source.columns) if isinstance(self.source, Rows) else x


class Stage(NamedTuple):
    """A stretch of the stream. Only the evaluation looks at `task`."""

    task: int
    samples: Samples


class Stream(NamedTuple):
    """The training stages in order, and each task's classes and test samples."""

    stages: list[Stage]
    classes: list[np.ndarray]
    tests: list[Samples]
    #: Each task's own id, if the data brought any.
    ids: tuple[str, ...] = ()

    def opening(self, count: int) -> np.ndarray:
        """The first `count` inputs, whichever stages they are in."""
        blocks: list[np.ndarray] = []
        for _, samples in self.stages:
            if missing := count - sum(map(len, blocks)):
                blocks.append(samples[:missing].x)
        return np.concatenate(blocks)

    def for_model(self, view: Callable[[Inputs], Inputs], taught: np.ndarray) -> "Stream":
        """The stream with its files in a backbone's `view`, and without the samples that were `taught`."""

        def new(samples: Samples) -> Samples:
            return dataclasses.replace(samples, source=view(samples.source))[
                ~np.isin(samples.ids, ids_in(taught))
            ]

        stages = [Stage(task, kept) for task, samples in self.stages if len(kept := new(samples))]
        return self._replace(stages=stages, tests=list(map(new, self.tests)))


def make_stream(
    data: Dataset, config: StreamConfig, seed: int, shuffler: Shuffler = np.random.RandomState
) -> Stream:
    """Builds the stream. Its order depends on the seed and on the classes' order, never on their names."""
    if (config.first_task or config.increment) and config.scenario in ("ordered", "permuted"):
        raise ValueError(
            f"first_task and increment divide classes, which the {config.scenario} scenario does not"
        )
    train, test = (
        Samples(x, np.arange(len(y)), y, sample_ids(x, y))
        for x, y in [(data.x_train, data.y_train), (data.x_test, data.y_test)]
    )
    if config.validation:
        split = hold_out(train.rows, train.y, config.validation, seed)
        train, test = train[np.asarray(split.x_train)], train[np.asarray(split.x_test)]
    rng = np.random.default_rng([seed, 2])
    check_classes(len(np.unique(train.y)))
    if len(data.task_train):
        train_ids = data.task_train[train.rows]
        test_ids = (data.task_train if config.validation else data.task_test)[test.rows]
        ids = order_task_ids(train_ids, test_ids, config, shuffler)
        numbers = {name: task for task, name in enumerate(ids)}
        tasks, test_tasks = (
            np.array([numbers[i] for i in own.tolist()], int) for own in (train_ids, test_ids)
        )
        order, num_tasks = np.unique(train.y), tasks.max() + 1
        classes = [
            np.unique(train.y[tasks == t] if t < num_tasks else test.y[test_tasks == t])
            for t in range(len(ids))
        ]
    elif config.scenario == "ordered":
        return _ordered(train, test, config, data.held_out or config.validation > 0)
    else:
        order = class_order(np.unique(train.y), config, shuffler)
        if config.scenario == "permuted":
            return _permuted(train, test, order, config, rng)
        ids, classes = (), divide_classes(order, config)
        tasks, test_tasks, num_tasks = _task_of(train.y, classes), _task_of(test.y, classes), len(classes)

    rows = np.arange(len(train)) if config.scenario == "ordered" else rng.permutation(len(train))
    if config.scenario == "imbalanced":
        rows = _long_tail(rows, train.y, rng.permutation(order), config.imbalance, rng)
    tasks = tasks[rows]
    if config.scenario == "blurry":
        moved = rng.random(len(rows)) < config.blur
        tasks = np.where(moved, rng.integers(num_tasks, size=len(rows)), tasks)

    cycles = config.cycles if config.scenario == "recurring" else 1
    visits = [np.array_split(rows[tasks == t][: config.samples_per_task], cycles) for t in range(num_tasks)]
    stages = [
        Stage(t, train[visit[cycle]])
        for cycle in range(cycles)
        for t, visit in enumerate(visits)
        if len(visit[cycle])
    ]
    tests = [_thinned(test[test_tasks == t], config) for t in range(len(classes))]
    return Stream(stages, classes, tests, ids)


def _thinned(test: Samples, config: StreamConfig) -> Samples:
    # Evenly spaced, because test splits are often sorted by class.
    count = min(len(test), config.tests_per_task or len(test))
    return test[np.linspace(0, len(test), count, endpoint=False).astype(int)]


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


def _ordered(train: Samples, test: Samples, config: StreamConfig, held_out: bool) -> Stream:
    """Cuts the data set's own order into tasks. Each is tested on samples like those of its stretch."""
    if config.class_order or config.order_seed is not None:
        raise ValueError("the ordered scenario keeps the data's order, so it takes no order of classes")
    num_tasks = config.num_tasks or min(5, len(train))
    if num_tasks > len(train):
        raise ValueError(f"{num_tasks} tasks need at least as many samples, but there are {len(train)}")
    tasks = np.arange(len(train)) * num_tasks // len(train)
    if held_out and isinstance(train.source, Hashed) and isinstance(test.source, Hashed):
        before = np.searchsorted(train.source.rows[train.rows], test.source.rows[test.rows]) - 1
        test_tasks = tasks[before.clip(0)]
    else:  # Each class's test samples are dealt out as its training samples are.
        test_tasks = np.full(len(test), num_tasks - 1)
        for label in np.intersect1d(train.y, test.y):
            own, rows = tasks[train.y == label], np.flatnonzero(test.y == label)
            test_tasks[rows] = own[(2 * np.arange(len(rows)) + 1) * len(own) // (2 * len(rows))]
    stages = [Stage(t, train[tasks == t][: config.samples_per_task]) for t in range(num_tasks)]
    tests = [_thinned(test[test_tasks == t], config) for t in range(num_tasks)]
    return Stream(stages, [np.unique(samples.y) for _, samples in stages], tests)


def _permuted(
    train: Samples, test: Samples, classes: np.ndarray, config: StreamConfig, rng: np.random.Generator
) -> Stream:
    """Every task has all the classes, with its own permutation of the inputs, which makes other samples."""
    if isinstance(train.source, Rows):
        raise ValueError("the permuted scenario is for arrays and images, not for a table's named columns")
    stages, tests = [], []
    for task in range(config.num_tasks or 5):
        columns = rng.permutation(int(np.prod(train.source.shape[1:])))
        salt = sample_ids(columns[None], np.zeros(1))
        own_train, own_test = (
            dataclasses.replace(s, columns=columns, source_ids=s.source_ids ^ salt) for s in (train, test)
        )
        stages.append(Stage(task, own_train[rng.permutation(len(train))[: config.samples_per_task]]))
        tests.append(_thinned(own_test, config))
    return Stream(stages, [classes] * len(stages), tests)
