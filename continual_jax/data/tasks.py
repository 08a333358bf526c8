"""A user's own task or domain ids. They are kept as text."""

import re
import warnings
from typing import Any

import numpy as np

from continual_jax.data.cells import as_number, as_text
from continual_jax.data.checks import as_labels

#: Values of `stream.task_ids` that name no array or column.
NONE, FOLDERS = "none", "folders"
#: What ids are usually called.
USUAL_NAME = "(task|domain)s?([ _-]?(id|label)s?)?"


class UnusedDataWarning(UserWarning):
    """Part of a data set is not used, or may not be used as it was meant."""


def warn_unused(message: str) -> None:
    warnings.warn(message, UnusedDataWarning, stacklevel=2)


def no_ids() -> np.ndarray:
    return np.zeros(0, "U1")


def as_task_ids(ids: Any, length: int, name: str) -> np.ndarray:
    if ids is None or not np.size(ids):
        return no_ids()
    try:
        values = as_labels(ids, length, name).tolist()
    except ValueError:
        raise ValueError(
            f"{name} must hold a task id, an integer or text, for each of the {length} samples. "
            f"To do without, set stream.task_ids={NONE}"
        ) from None
    return np.array([as_text(value if isinstance(value, str) else int(value)) for value in values])


def sorted_ids(ids: np.ndarray) -> np.ndarray:
    """Each id once. Numbers count by their value, so `task2` comes before `task10`."""
    names = np.unique(ids).tolist()
    numbers = np.array([as_number(name) for name in names], float)
    if np.isfinite(numbers).all():
        return np.array(names, str)[numbers.argsort(kind="stable")]
    return np.array(sorted(names, key=lambda name: re.sub(r"\d+", lambda run: run[0].zfill(20), name)))


def ids_by_class(y_test: np.ndarray, y_train: np.ndarray, task_train: np.ndarray) -> np.ndarray:
    """The test samples' tasks, where each class has one. A class that was never trained joins the last."""
    task_of: dict[Any, str] = {}
    for label, task in zip(y_train.tolist(), task_train.tolist(), strict=True):
        if task_of.setdefault(label, task) != task:
            raise ValueError(f"class {label!r} is in several tasks, so the test samples need task ids too")
    last = sorted_ids(task_train)[-1]
    return np.array([task_of.get(label, last) for label in y_test.tolist()], str)
