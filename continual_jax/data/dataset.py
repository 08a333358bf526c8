"""A training split and a test split."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from continual_jax.data.checks import as_inputs, as_labels
from continual_jax.data.images import Images
from continual_jax.numerics.trees import digest

Inputs = np.ndarray | Images


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Checked inputs and labels. A data set without a test split has an empty one."""

    x_train: Inputs
    y_train: np.ndarray
    x_test: Inputs
    y_test: np.ndarray

    @classmethod
    def from_arrays(cls, x_train: Any, y_train: Any, x_test: Any = None, y_test: Any = None) -> "Dataset":
        x_train = as_inputs(x_train, "x_train")
        y_train = as_labels(y_train, len(x_train), "y_train")
        if x_test is None and y_test is None:
            return cls(x_train, y_train, x_train[:0], y_train[:0])
        if x_test is None or y_test is None:
            raise ValueError("a test split needs both x_test and y_test")
        x_test = as_inputs(x_test, "x_test")
        y_test = as_labels(y_test, len(x_test), "y_test")
        if x_test.shape[1:] != x_train.shape[1:]:
            raise ValueError(
                f"samples have shape {x_train.shape[1:]} in x_train but {x_test.shape[1:]} in x_test"
            )
        if (y_train.dtype.kind == "U") != (y_test.dtype.kind == "U"):
            raise ValueError(f"labels are {y_train.dtype} in y_train but {y_test.dtype} in y_test")
        return cls(x_train, y_train, x_test, y_test)

    def fingerprint(self) -> str:
        """A hash of the content."""
        inputs = [x.hashes if isinstance(x, Images) else x for x in (self.x_train, self.x_test)]
        return digest([*inputs, self.y_train, self.y_test])


def hold_out(x: Inputs, y: np.ndarray, share: float, seed: int) -> Dataset:
    """Makes a test split of `share` of each class, leaving every class at least one training sample."""
    order = np.random.default_rng([seed, 1]).permutation(len(y))
    held = np.zeros(len(y), bool)
    for label in np.unique(y):
        rows = order[y[order] == label]
        held[rows[: min(len(rows) - 1, max(1, round(share * len(rows))))]] = True
    return Dataset(x[~held], y[~held], x[held], y[held])


def in_batches(x: Inputs, size: int = 2048) -> Iterator[np.ndarray]:
    """Decoded batches of `x`, in order."""
    return x.batches() if isinstance(x, Images) else (x[i : i + size] for i in range(0, len(x), size))
