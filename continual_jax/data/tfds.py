"""Image data sets from TensorFlow Datasets. Reading prepared data needs no TensorFlow."""

import importlib.util
import threading
from typing import Any

import numpy as np

from continual_jax.data.dataset import Dataset
from continual_jax.data.images import Images, Shape


def load_tfds(name: str, shape: Shape | None) -> Dataset:
    """Loads `name` from `TFDS_DATA_DIR`, by default `~/tensorflow_datasets`, and prepares it if need be."""
    builder = _prepared_builder(name)
    import tensorflow_datasets as tfds

    info = builder.info
    image, label = info.supervised_keys or ("image", "label")
    kinds = {image: tfds.features.Image, label: tfds.features.ClassLabel}
    if "train" not in info.splits or not all(
        key in info.features and isinstance(info.features[key], kind) for key, kind in kinds.items()
    ):
        raise ValueError(f"the TFDS data set {name} has no train split of labelled images")

    def load(split: str, shape: Shape | None) -> tuple[Images, np.ndarray]:
        source = builder.as_data_source(split, decoders={image: tfds.decode.SkipDecoding()})
        labels, lock = np.zeros(len(source), np.int64), threading.Lock()

        def read(row: int) -> tuple[str, bytes]:
            with lock:  # The source opens its files on first use.
                example = source[row]
            labels[row] = example[label]
            return f"{name}/{split}[{row}]", bytes(example[image])

        return Images.scan(read, len(source), shape), labels

    x, y = load("train", shape)
    tests = (load(split, x.image_shape) for split in ("test", "validation") if split in info.splits)
    # TFDS marks the labels of a hidden test set as -1.
    return Dataset(x, y, *next((test for test in tests if test[1].min() >= 0), (x[:0], y[:0])))


def _prepared_builder(name: str) -> Any:
    import tensorflow_datasets as tfds  # Slow to import, and absent on some hosts.

    try:
        return tfds.core.read_only_builder.builder_from_files(name)
    except tfds.core.DatasetNotFoundError:
        pass
    try:
        # `tfds.builder` would search the network for a name that it does not know.
        tfds.core.registered.imported_builder_cls(name.split(":")[0].split("/")[0])
    except tfds.core.DatasetNotFoundError:
        raise ValueError(f"{name} does not exist as a file or a folder, and is not a TFDS data set") from None
    if importlib.util.find_spec("tensorflow") is None:
        raise ValueError(
            f"the TFDS data set {name} is not prepared yet, and preparing it needs TensorFlow: "
            "pip install tensorflow-cpu importlib_resources"
        )
    builder = tfds.builder(name, file_format="array_record")
    builder.download_and_prepare()
    return builder
