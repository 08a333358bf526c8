"""A training split and a test split."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from continual_jax.data.checks import as_inputs, as_labels, label_key
from continual_jax.data.columns import FileRows, Rows
from continual_jax.data.images import Images
from continual_jax.data.tasks import as_task_ids, ids_by_class, no_ids
from continual_jax.numerics.trees import digest

Inputs = np.ndarray | Images | Rows
#: Inputs whose samples each have a place in their source, and a hash.
Hashed = Images | FileRows

_FEWEST_TO_HOLD_OUT = 10


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Checked inputs and labels. A data set without a test split has an empty one.

    `held_out` says that the test split was taken from the training data, and did not come with it.
    `task_train` and `task_test` are each sample's task id, and are empty if the data brings none.
    """

    x_train: Inputs
    y_train: np.ndarray
    x_test: Inputs
    y_test: np.ndarray
    held_out: bool = False
    task_train: np.ndarray = dataclasses.field(default_factory=no_ids)
    task_test: np.ndarray = dataclasses.field(default_factory=no_ids)

    @classmethod
    def from_arrays(
        cls,
        x_train: Any,
        y_train: Any,
        x_test: Any = None,
        y_test: Any = None,
        task_train: Any = None,
        task_test: Any = None,
    ) -> "Dataset":
        x_train = as_inputs(x_train, "x_train")
        y_train = _one_spelling(as_labels(y_train, len(x_train), "y_train"))
        task_train = as_task_ids(task_train, len(x_train), "task_train")
        task_test = as_task_ids(task_test, 0 if x_test is None else len(np.atleast_1d(x_test)), "task_test")
        if len(task_test) and not len(task_train):
            raise ValueError("the test samples have task ids, but the training samples have none")
        if x_test is None and y_test is None:
            return cls(x_train, y_train, x_train[:0], y_train[:0], task_train=task_train)
        if x_test is None or y_test is None:
            raise ValueError("a test split needs both x_test and y_test")
        x_test = as_inputs(x_test, "x_test")
        y_test = _one_spelling(as_labels(y_test, len(x_test), "y_test"))
        if x_test.shape[1:] != x_train.shape[1:]:
            raise ValueError(
                f"samples have shape {x_train.shape[1:]} in x_train but {x_test.shape[1:]} in x_test"
            )
        if (y_train.dtype.kind == "U") != (y_test.dtype.kind == "U"):
            raise ValueError(f"labels are {y_train.dtype} in y_train but {y_test.dtype} in y_test")
        if len(task_train) and not len(task_test):
            task_test = ids_by_class(y_test, y_train, task_train)
        return cls(x_train, y_train, x_test, y_test, task_train=task_train, task_test=task_test)

    @classmethod
    def from_rows(
        cls, x: Inputs, y: np.ndarray, tasks: np.ndarray | None, train: Any, test: Any, held_out: bool = False
    ) -> "Dataset":
        """`train` and `test` are the masks or slices that pick each split."""
        ids = () if tasks is None else (tasks[train], tasks[test])
        return cls(x[train], y[train], x[test], y[test], held_out, *ids)

    def fingerprint(self) -> str:
        """A hash of the content."""
        inputs = [x.hashes if isinstance(x, Hashed) else x for x in (self.x_train, self.x_test)]
        names = self.x_train.columns.names if isinstance(self.x_train, Rows) else ()
        tasks = (self.task_train, self.task_test) if len(self.task_train) else ()
        return digest([*inputs, self.y_train, self.y_test, *names, *tasks])


@contextlib.contextmanager
def naming(path: epath.Path) -> Iterator[None]:
    """Puts the file's name before any complaint about its content."""
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _one_spelling(y: np.ndarray) -> np.ndarray:
    return np.array([label_key(label) for label in y.tolist()]) if y.dtype.kind == "U" else y


def hold_out(x: Inputs, y: np.ndarray, share: float, seed: int) -> Dataset:
    """Makes a test split of `share` of each class, leaving every class at least one training sample."""
    order = np.random.default_rng([seed, 1]).permutation(len(y))
    held = np.zeros(len(y), bool)
    for label in np.unique(y):
        rows = order[y[order] == label]
        held[rows[: min(len(rows) - 1, max(1, round(share * len(rows))))]] = True
    return Dataset.from_rows(x, y, None, ~held, held, held_out=True)


def hold_out_files(
    x: Hashed, y: np.ndarray, share: float, seed: int, tasks: np.ndarray | None = None
) -> Dataset:
    """Holds out about `share` of the files, or of a table's rows. A place follows from a hash and the seed.

    Two guards make exceptions, and only move files to the training split: a small class spares none, and an
    unlucky class gets back its highest draws until it has two thirds of the training files it should expect.
    """
    if not share:
        return Dataset.from_rows(x, y, tasks, slice(None), slice(0))
    salt = f"{seed}:".encode()
    draws = (
        np.array([int.from_bytes(hashlib.sha256(salt + h.tobytes()).digest()[:6]) for h in x.hashes]) / 2**48
    )
    held = np.zeros(len(y), bool)
    _, classes, counts = np.unique(y, return_inverse=True, return_counts=True)
    for label in np.flatnonzero(counts >= _FEWEST_TO_HOLD_OUT):
        rows = classes == label
        fewest_kept = int(counts[label] * (1 - share) * 2 / 3) + 1
        held[rows] = draws[rows] < min(share, np.sort(draws[rows])[-fewest_kept])
    return Dataset.from_rows(x, y, tasks, ~held, held, held_out=True)


def in_batches(x: Inputs, size: int = 2048) -> Iterator[np.ndarray]:
    """Decoded batches of `x`, in order."""
    return (
        x.batches()
        if isinstance(x, Images)
        else (np.asarray(x[i : i + size]) for i in range(0, len(x), size))
    )
