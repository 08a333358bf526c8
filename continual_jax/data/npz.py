"""NumPy's `.npz` and `.npy` files. Nothing is unpickled."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from etils import epath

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


def read_npz(path: epath.Path, required: tuple[str, ...], optional: tuple[str, ...] = ()) -> dict[str, Any]:
    """Reads the named arrays, under these names or MedMNIST's, in upper or lower case."""
    with _opened(path) as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        found = {name.lower(): name for name in archive.files}
        names = {
            key: found.get(key) or found.get(_MEDMNIST_NAMES.get(key, key)) for key in required + optional
        }
        arrays = {key: archive[name] for key, name in names.items() if name}
    if missing := [key for key in required if key not in arrays]:
        raise ValueError(f"{path} has no {' or '.join(missing)}; it holds {', '.join(found) or 'nothing'}")
    return arrays


def read_inputs(path: epath.Path) -> np.ndarray:
    """The array in an `.npy`, or the first of `x`, `x_test`, `test_images` and `arr_0` in an `.npz`."""
    if path.suffix.lower() == ".npy":
        with _opened(path) as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    for name in ("x", "x_test", "arr_0"):
        if arrays := read_npz(path, (), (name,)):
            return arrays[name]
    raise ValueError(f"{path} has no array named x, x_test, test_images or arr_0")
