"""Data sets: the built-in digits, `.npz` files, tables, image folders and TensorFlow Datasets."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from continual_jax.data.checks import as_inputs
from continual_jax.data.columns import Columns, Rows
from continual_jax.data.dataset import Dataset, Inputs, hold_out, in_batches
from continual_jax.data.folders import load_folder
from continual_jax.data.images import Shape
from continual_jax.data.npz import read_npz
from continual_jax.data.sheets import is_table
from continual_jax.data.tables import TableOptions, load_table, table_chunks
from continual_jax.data.tfds import load_tfds
from continual_jax.settings import Config

__all__ = [
    "Dataset",
    "Inputs",
    "TableOptions",
    "hold_out",
    "in_batches",
    "load_dataset",
    "load_for_run",
    "read_in_order",
]


def load_dataset(
    name: str,
    seed: int = 0,
    holdout: float = 0.2,
    shape: Shape | None = None,
    table: TableOptions | None = None,
) -> Dataset:
    """Loads `"digits"`, an `.npz`, a table, an image folder or a TFDS name.

    Args:
      name: a name or a path. A path that exists wins over a TFDS name.
      seed: seeds the hold-out of a folder, a table or a TFDS data set that has no test split.
      holdout: the share that these hold out.
      shape: the height, width and maybe channels that image files are brought to, if not their own.
      table: which of a table's columns are what.
    """
    path = epath.Path(name).expanduser()
    if is_table(path):
        return load_table(path, seed, holdout, shape, table or TableOptions())
    if table and (table.label or table.categories or table.ignore):
        raise ValueError(f"label, categories and ignore name a table's columns, and {name} is not a table")
    if name == "digits":
        from sklearn.datasets import load_digits  # Slow to import.

        digits = load_digits()
        return hold_out(as_inputs((digits.images / 16).astype(np.float32)), digits.target, 0.2, seed=0)
    if name and path.is_dir():
        return load_folder(path, seed, holdout, shape)
    if path.suffix.lower() != ".npz":
        if not path.exists() and re.fullmatch(r"[a-z]\w*(/[\w+.-]+)?(:[\d*]+(\.[\d*]+){2})?", name):
            return load_tfds(name, seed, holdout, shape)
        problem = "is not of a supported type" if name and path.exists() else "does not exist"
        raise ValueError(
            f"{name} {problem}: a data set is an .npz, a .csv, .tsv or .parquet table, "
            f"a folder of images, a TFDS name or digits"
        )
    arrays = read_npz(path, ("x_train", "y_train"), ("x_test", "y_test"))
    try:
        return Dataset.from_arrays(**arrays)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def load_for_run(name: str, config: Config, manifest: dict[str, Any] | None = None) -> Dataset:
    """Loads a data set as `config` says, and to suit the saved model that has this `manifest`."""
    return load_dataset(name, config.seed, config.stream.holdout, *_reading(config, manifest))


def read_in_order(
    name: str, config: Config, manifest: dict[str, Any] | None = None
) -> Iterator[tuple[np.ndarray | Rows, np.ndarray]]:
    """Yields the training inputs and labels in their own order, with no hold-out, a chunk at a time.

    `Model.create` and `Model.teach` take the inputs. A table is never held whole, so it may be of any length.
    """
    path, reading = epath.Path(name).expanduser(), _reading(config, manifest)
    if is_table(path):
        parts: Any = table_chunks(path, *reading)
    else:
        data = load_dataset(name, config.seed, 0, *reading)
        parts = [(data.x_train, data.y_train)]
    for x, y in parts:
        start = 0
        for batch in [x] if isinstance(x, Rows) else in_batches(x):
            yield batch, y[start : (start := start + len(batch))]


def _reading(config: Config, manifest: dict[str, Any] | None) -> tuple[Shape | None, TableOptions]:
    stream, side = config.stream, config.stream.image_side
    options = TableOptions(stream.label, stream.categories, stream.ignore)
    if manifest is None:
        return (side, side) if side else None, options
    return tuple(manifest["input_shape"]), options._replace(
        columns=Columns.saved_in(manifest), text_labels=manifest["label_dtype"] == "str"
    )
