"""Which classes, or which of a user's own ids, make up the tasks, and in what order."""

import csv
from collections.abc import Callable

import numpy as np

from continual_jax.data.tasks import NONE, sorted_ids
from continual_jax.limits import check_limit
from continual_jax.settings import StreamConfig

#: Makes the generator that `order_seed` seeds. iCaRL and PyCIL use `RandomState`.
Shuffler = Callable[[int], np.random.RandomState | np.random.Generator]

_USUAL_TASKS = 5
# The accuracy matrix grows with the square of this.
_MAX_TASK_IDS = 1000


def class_order(
    classes: np.ndarray, config: StreamConfig, shuffler: Shuffler, noun: str = "class"
) -> np.ndarray:
    """The sorted `classes` in their order of arrival."""
    if config.class_order and config.order_seed is not None:
        raise ValueError("give stream.class_order or stream.order_seed, not both")
    if config.order_seed is not None:
        return shuffler(config.order_seed).permutation(classes)
    if not config.class_order:
        return classes
    names = [str(int(c)) if classes.dtype.kind == "f" else str(c) for c in classes]
    wanted = next(csv.reader([config.class_order], skipinitialspace=True))
    if sorted(wanted) != sorted(names):
        odd = sorted(set(wanted) ^ set(names)) or [name for name in names if wanted.count(name) > 1]
        raise ValueError(f"stream.class_order must name each {noun} once; check {', '.join(odd[:5])}")
    return classes[[names.index(name) for name in wanted]]


def divide_classes(order: np.ndarray, config: StreamConfig) -> list[np.ndarray]:
    """Each task's classes. `num_tasks` counts the first task too."""
    first = config.first_task or 0
    if first >= len(order):
        raise ValueError(f"stream.first_task must leave some of the {len(order)} classes for later tasks")
    if config.increment:
        classes = np.split(order, range(first or config.increment, len(order), config.increment))
        if config.num_tasks not in (None, len(classes)):
            raise ValueError(
                f"stream.increment makes {len(classes)} tasks, but num_tasks is {config.num_tasks}: "
                f"give --num_tasks={len(classes)}"
            )
        return classes
    leading, rest = [order[:first]] if first else [], order[first:]
    later = config.num_tasks - len(leading) if config.num_tasks else min(_USUAL_TASKS, len(rest))
    if not later:
        raise ValueError("num_tasks counts the first task too, so with stream.first_task it is at least 2")
    if later > len(rest):
        raise ValueError(f"{config.num_tasks} tasks need {first + later} classes, but there are {len(order)}")
    return leading + np.array_split(rest, later)


def order_task_ids(
    train: np.ndarray, test: np.ndarray, config: StreamConfig, shuffler: Shuffler
) -> tuple[str, ...]:
    """Given each sample's id, the ids in order of arrival, and then those that only test samples have."""
    ids, untrained = sorted_ids(train), sorted_ids(np.setdiff1d(test, train))
    remedy = f"set stream.task_ids={NONE} to do without the ids"
    check_limit(len(ids) + len(untrained), _MAX_TASK_IDS, "task ids", remedy)
    if config.first_task or config.increment or config.scenario == "permuted":
        raise ValueError(
            f"the data's ids define the tasks: drop first_task, increment and permuted, or {remedy}"
        )
    if config.num_tasks not in (None, len(ids)):
        raise ValueError(
            f"the data's ids define {len(ids)} tasks, not {config.num_tasks}: change num_tasks, or {remedy}"
        )
    if config.scenario == "ordered" and not config.class_order and config.order_seed is None:
        ids = train[np.sort(np.unique(train, return_index=True)[1])]
    return (*class_order(ids, config, shuffler, "task id").tolist(), *untrained.tolist())
