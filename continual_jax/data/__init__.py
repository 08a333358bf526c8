"""Data sets: the built-in digits, `.npz` files, tables, image folders and TensorFlow Datasets."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from etils import epath

from continual_jax.data.checks import as_inputs
from continual_jax.data.columns import Columns, Rows
from continual_jax.data.dataset import Dataset, Inputs, hold_out, in_batches
from continual_jax.data.folders import load_folder
from continual_jax.data.images import Shape
from continual_jax.data.npz import load_npz
from continual_jax.data.sheets import is_table
from continual_jax.data.tables import TableOptions, load_table, table_chunks
from continual_jax.data.tasks import NONE, warn_unused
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
    task_ids: str = "",
) -> Dataset:
    """Loads `"digits"`, an `.npz`, a table, an image folder or a TFDS name.

    Args:
      name: a name or a path. A path that exists wins over a TFDS name.
      seed: seeds the hold-out of a folder, a table or a TFDS data set that has no test split.
      holdout: the share that these hold out.
      shape: the height, width and maybe channels that image files are brought to, if not their own.
      table: which of a table's columns are what.
      task_ids: the column or array that gives each sample's task, or `"folders"`, or `"none"`.
    """
    path = epath.Path(name).expanduser()
    if is_table(path):
        return load_table(path, seed, holdout, shape, table or TableOptions(), task_ids)
    if table and (table.label or table.categories or table.ignore):
        raise ValueError(f"label, categories and ignore name a table's columns, and {name} is not a table")
    if name not in ("", "digits") and path.is_dir():
        return load_folder(path, seed, holdout, shape, task_ids)
    if path.suffix.lower() == ".npz":
        return load_npz(path, task_ids)
    if task_ids not in ("", NONE):
        raise ValueError(f"task ids come from an .npz, a table or a folder, and {name} is none of those")
    if name == "digits":
        from sklearn.datasets import load_digits  # Slow to import.

        digits = load_digits()
        return hold_out(as_inputs((digits.images / 16).astype(np.float32)), digits.target, 0.2, seed=0)
    if not path.exists() and re.fullmatch(r"[a-z]\w*(/[\w+.-]+)?(:[\d*]+(\.[\d*]+){2})?", name):
        return load_tfds(name, seed, holdout, shape)
    problem = "is not of a supported type" if name and path.exists() else "does not exist"
    raise ValueError(
        f"{name} {problem}: a data set is an .npz, a .csv, .tsv or .parquet table, "
        f"a folder of images, a TFDS name or digits"
    )


def load_for_run(name: str, config: Config, manifest: dict[str, Any] | None = None) -> Dataset:
    """Loads a data set as `config` says, and to suit the saved model that has this `manifest`."""
    stream = config.stream
    return load_dataset(name, config.seed, stream.holdout, *_reading(config, manifest), stream.task_ids)


def read_in_order(
    name: str, config: Config, manifest: dict[str, Any] | None = None, view: Callable = lambda x: x
) -> Iterator[tuple[np.ndarray | Rows, np.ndarray]]:
    """Yields the training inputs and labels in their own order, with no hold-out, a chunk at a time.

    `Model.create` and `Model.teach` take the inputs. A table is never held whole, so it may be of any length.
    `view` is a backbone's.
    """
    path, reading = epath.Path(name).expanduser(), _reading(config, manifest)
    if config.stream.task_ids not in ("", NONE) and not path.is_dir():
        raise ValueError("data that is read in its own order has no tasks, so it takes no task ids")
    if is_table(path):
        parts: Any = table_chunks(path, *reading)
    else:
        # Only folders need their tasks found, to tell them from the classes.
        data = load_dataset(name, config.seed, 0, *reading, config.stream.task_ids if path.is_dir() else NONE)
        if len(data.task_train):
            warn_unused(f"The task ids of {name} are not used: the samples come in their own order.")
        parts = [(data.x_train, data.y_train)]
    for x, y in parts:
        start = 0
        for batch in [x] if isinstance(x, Rows) else in_batches(view(x)):
            yield batch, y[start : (start := start + len(batch))]


def _reading(config: Config, manifest: dict[str, Any] | None) -> tuple[Shape | None, TableOptions]:
    stream, side = config.stream, config.stream.image_side
    options = TableOptions(stream.label, stream.categories, stream.ignore)
    if manifest is None:
        return (side, side) if side else None, options
    return tuple(manifest["input_shape"]), options._replace(
        columns=Columns.saved_in(manifest), text_labels=manifest["label_dtype"] == "str"
    )
