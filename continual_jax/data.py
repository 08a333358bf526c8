"""Data sets: the built-in digits, and `.npz` files."""

import dataclasses
import zipfile
import zlib
from typing import Any

import numpy as np
from etils import epath

from continual_jax.arrays import digest
from continual_jax.inputs import as_inputs, as_labels


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Checked inputs and labels. A data set without a test split has an empty one."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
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
        return digest([self.x_train, self.y_train, self.x_test, self.y_test])


def hold_out(x: np.ndarray, y: np.ndarray, share: float, seed: int) -> Dataset:
    """Makes a test split of `share` of each class, leaving every class at least one training sample."""
    order = np.random.default_rng([seed, 1]).permutation(len(y))
    held = np.zeros(len(y), bool)
    for label in np.unique(y):
        rows = order[y[order] == label]
        held[rows[: min(len(rows) - 1, max(1, round(share * len(rows))))]] = True
    return Dataset(x[~held], y[~held], x[held], y[held])


def load_dataset(name: str, seed: int = 0) -> Dataset:
    """Loads `"digits"`, or an `.npz` with `x_train`, `y_train` and optionally `x_test`, `y_test`."""
    if name == "digits":
        from sklearn.datasets import load_digits  # Slow to import.

        digits = load_digits()
        return hold_out(as_inputs((digits.images / 16).astype(np.float32)), digits.target, 0.2, seed=0)
    arrays = read_npz(epath.Path(name), ("x_train", "y_train"), ("x_test", "y_test"))
    try:
        return Dataset.from_arrays(**arrays)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def read_npz(path: epath.Path, required: tuple[str, ...], optional: tuple[str, ...] = ()) -> dict[str, Any]:
    """Reads the named arrays from an `.npz`. Nothing is unpickled."""
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            found = archive.files
            arrays = {key: archive[key] for key in required + optional if key in found}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise ValueError(f"{path} is not a complete .npz of plain arrays: {error}") from None
    if missing := [key for key in required if key not in arrays]:
        raise ValueError(f"{path} has no {' or '.join(missing)}; it holds {', '.join(found) or 'nothing'}")
    return arrays
