"""A training split and a test split."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from continual_jax.data.checks import as_inputs, as_labels, label_key
from continual_jax.data.columns import FileRows, Rows
from continual_jax.data.images import Images
from continual_jax.numerics.trees import digest

Inputs = np.ndarray | Images | Rows
#: Inputs whose samples each have a place in their source, and a hash.
Hashed = Images | FileRows

_FEWEST_TO_HOLD_OUT = 10


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Checked inputs and labels. A data set without a test split has an empty one.

    `held_out` says that the test split was taken from the training data, and did not come with it.
    """

    x_train: Inputs
    y_train: np.ndarray
    x_test: Inputs
    y_test: np.ndarray
    held_out: bool = False

    @classmethod
    def from_arrays(cls, x_train: Any, y_train: Any, x_test: Any = None, y_test: Any = None) -> "Dataset":
        x_train = as_inputs(x_train, "x_train")
        y_train = _one_spelling(as_labels(y_train, len(x_train), "y_train"))
        if x_test is None and y_test is None:
            return cls(x_train, y_train, x_train[:0], y_train[:0])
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
        return cls(x_train, y_train, x_test, y_test)

    def fingerprint(self) -> str:
        """A hash of the content."""
        inputs = [x.hashes if isinstance(x, Hashed) else x for x in (self.x_train, self.x_test)]
        names = self.x_train.columns.names if isinstance(self.x_train, Rows) else ()
        return digest([*inputs, self.y_train, self.y_test, *names])


def _one_spelling(y: np.ndarray) -> np.ndarray:
    return np.array([label_key(label) for label in y.tolist()]) if y.dtype.kind == "U" else y


def hold_out(x: Inputs, y: np.ndarray, share: float, seed: int) -> Dataset:
    """Makes a test split of `share` of each class, leaving every class at least one training sample."""
    order = np.random.default_rng([seed, 1]).permutation(len(y))
    held = np.zeros(len(y), bool)
    for label in np.unique(y):
        rows = order[y[order] == label]
        held[rows[: min(len(rows) - 1, max(1, round(share * len(rows))))]] = True
    return Dataset(x[~held], y[~held], x[held], y[held], held_out=True)


def hold_out_files(x: Hashed, y: np.ndarray, share: float, seed: int) -> Dataset:
    """Holds out about `share` of the files, or of a table's rows. A place follows from a hash and the seed.

    Two guards make exceptions, and only move files to the training split: a small class spares none, and an
    unlucky class gets back its highest draws until it has two thirds of the training files it should expect.
    """
    if not share:
        return Dataset(x, y, x[:0], y[:0])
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
    return Dataset(x[~held], y[~held], x[held], y[held], held_out=True)


def in_batches(x: Inputs, size: int = 2048) -> Iterator[np.ndarray]:
    """Decoded batches of `x`, in order."""
    return (
        x.batches()
        if isinstance(x, Images)
        else (np.asarray(x[i : i + size]) for i in range(0, len(x), size))
    )
