"""NumPy's `.npz` and `.npy` files. Nothing is unpickled."""

import contextlib
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
from etils import epath

from continual_jax.data.dataset import Dataset, naming
from continual_jax.data.tasks import NONE, USUAL_NAME, warn_unused

_MEDMNIST_NAMES = {
    "x_train": "train_images",
    "y_train": "train_labels",
    "x_test": "test_images",
    "y_test": "test_labels",
}


@contextlib.contextmanager
def _opened(path: epath.Path) -> Iterator[IO[bytes]]:
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    with path.open("rb") as file:
        try:
            yield file
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
            if "allow_pickle" in str(error):
                raise ValueError(
                    f"{path} holds pickled objects, which are never loaded: save plain arrays"
                ) from None
            raise ValueError(f"{path} is cut off, or is not a NumPy file: {error}") from None


@contextlib.contextmanager
def _archive(path: epath.Path) -> Iterator[np.lib.npyio.NpzFile]:
    with _opened(path) as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        yield archive


def _find(keys: Iterable[str], names: list[str]) -> dict[str, str]:
    """Arrays may have these names or MedMNIST's, in upper or lower case."""
    found = {name.lower(): name for name in names}
    return {key: name for key in keys if (name := found.get(key) or found.get(_MEDMNIST_NAMES.get(key, key)))}


def _find_task_ids(task_ids: str, names: list[str]) -> dict[str, str]:
    """`NAME_train` or `train_NAME`, and the same for the test split."""
    stem = re.escape(re.sub("^train_|_train$", "", task_ids)) or f"(t|{USUAL_NAME})"
    found: dict[str, str] = {}
    for split in ("train", "test"):
        pattern = f"{stem}_{split}|{split}_{stem}" + (f"|{stem}" if task_ids and split == "train" else "")
        matches = [name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)]
        if len(matches) > 1:
            raise ValueError(
                f"{' and '.join(matches)} could each be the task ids: name one in stream.task_ids"
            )
        found |= {f"task_{split}": name for name in matches}
    if task_ids and "task_train" not in found:
        raise ValueError(f"it has no task ids named {task_ids!r}; it holds {', '.join(names)}")
    return found


def load_npz(path: epath.Path, task_ids: str) -> Dataset:
    """`task_ids` is as in `StreamConfig`. A warning names any array that is not used."""
    with _archive(path) as archive:
        names = archive.files
    used = _find(_MEDMNIST_NAMES, names)
    if missing := [key for key in ("x_train", "y_train") if key not in used]:
        raise ValueError(f"{path} has no {' or '.join(missing)}; it holds {', '.join(names) or 'nothing'}")
    with naming(path):
        used |= {} if task_ids == NONE else _find_task_ids(task_ids, names)
    with _archive(path) as archive:
        arrays = {key: archive[name] for key, name in used.items()}
    with naming(path):
        data = Dataset.from_arrays(**arrays)
    if unused := [name for name in names if name not in used.values()]:
        hint = "" if task_ids or len(data.task_train) else " If one holds task ids, name it with --task_ids."
        warn_unused(f"These arrays of {path} are not used: {', '.join(unused)}.{hint}")
    return data


def read_arrays(path: epath.Path, keys: Iterable[str]) -> dict[str, np.ndarray]:
    """Those of the named arrays that the file has."""
    with _archive(path) as archive:
        return {key: archive[name] for key, name in _find(keys, archive.files).items()}


def read_inputs(path: epath.Path) -> np.ndarray:
    """The array in an `.npy`, or the first of `x`, `x_test`, `test_images` and `arr_0` in an `.npz`."""
    if path.suffix.lower() == ".npy":
        with _opened(path) as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    for key in ("x", "x_test", "arr_0"):
        if arrays := read_arrays(path, [key]):
            return arrays[key]
    raise ValueError(f"{path} has no array named x, x_test, test_images or arr_0")
