"""Data sets: the built-in digits, `.npz` files, image folders and TensorFlow Datasets."""

import re

import numpy as np
from etils import epath

from continual_jax.data.checks import as_inputs
from continual_jax.data.dataset import Dataset, Inputs, hold_out, in_batches
from continual_jax.data.folders import load_folder
from continual_jax.data.images import Shape
from continual_jax.data.npz import read_npz
from continual_jax.data.tfds import load_tfds

__all__ = ["Dataset", "Inputs", "hold_out", "in_batches", "load_dataset"]


def load_dataset(name: str, seed: int = 0, holdout: float = 0.2, shape: Shape | None = None) -> Dataset:
    """Loads `"digits"`, an `.npz`, an image folder or a TFDS name.

    Args:
      name: a name or a path. A path that exists wins over a TFDS name.
      seed: seeds the hold-out of a folder without splits, or of a TFDS data set without a test split.
      holdout: the share that these hold out.
      shape: the height, width and maybe channels that image files are brought to, if not their own.
    """
    path = epath.Path(name).expanduser()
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
            f"{name} {problem}: a data set is an .npz, a folder of images, a TFDS name or digits"
        )
    arrays = read_npz(path, ("x_train", "y_train"), ("x_test", "y_test"))
    try:
        return Dataset.from_arrays(**arrays)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
