"""NumPy's `.npz` and `.npy` files. Nothing is unpickled."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from etils import epath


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
    """Reads the named arrays, whichever case their names are in."""
    with _opened(path) as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        found = {name.lower(): name for name in archive.files}
        arrays = {key: archive[found[key]] for key in required + optional if key in found}
    if missing := [key for key in required if key not in arrays]:
        raise ValueError(f"{path} has no {' or '.join(missing)}; it holds {', '.join(found) or 'nothing'}")
    return arrays


def read_inputs(path: epath.Path) -> np.ndarray:
    """The array in an `.npy`, or the first of `x`, `x_test` and `arr_0` in an `.npz`."""
    if path.suffix.lower() == ".npy":
        with _opened(path) as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    for name in ("x", "x_test", "arr_0"):
        if arrays := read_npz(path, (), (name,)):
            return arrays[name]
    raise ValueError(f"{path} has no array named x, x_test or arr_0")
