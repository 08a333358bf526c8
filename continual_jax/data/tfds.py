"""Image data sets from TensorFlow Datasets. Reading prepared data needs no TensorFlow."""

import contextlib
import importlib.util
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from continual_jax.data.dataset import Dataset, hold_out_files
from continual_jax.data.images import Images, Shape
from continual_jax.devices import by_shares


def load_tfds(name: str, seed: int, holdout: float, shape: Shape | None) -> Dataset:
    """Loads `name` from `TFDS_DATA_DIR`, by default `~/tensorflow_datasets`, and prepares it if need be."""
    builder = _prepared_builder(name)
    import tensorflow_datasets as tfds

    info = builder.info
    image, label, *_ = info.supervised_keys or ("image", "label")
    kinds = [(image, tfds.features.Image), (label, tfds.features.ClassLabel)]
    splits = [split for split in info.splits if info.splits[split].num_examples]
    if "train" not in splits or not all(
        isinstance(key, str) and key in info.features and isinstance(info.features[key], kind)
        for key, kind in kinds
    ):
        raise ValueError(f"the TFDS data set {name} has no train split of labelled images")

    def load(split: str, shape: Shape | None) -> tuple[Images, np.ndarray]:
        example_at = _reader(builder, split, {image: tfds.decode.SkipDecoding()})
        labels, lock = np.zeros(info.splits[split].num_examples, np.int64), threading.Lock()

        def read(row: int) -> tuple[str, bytes]:
            with lock:  # A source opens its files on first use.
                example = example_at(row)
            labels[row] = example[label]
            return f"{name}/{split}[{row}]", bytes(example[image])

        images = Images.scan(read, len(labels), shape)
        return images, by_shares(labels.__getitem__, len(labels))  # A host has read only its own share.

    x, y = load("train", shape)
    for split in ("test", "validation", "valid", "val"):
        # TFDS marks the labels of a hidden test set as -1.
        if split in splits and (test := load(split, x.image_shape))[1].min() >= 0:
            return Dataset(x, y, *test)
    return hold_out_files(x, y, holdout, seed)


def _reader(builder: Any, split: str, decoders: dict[str, Any]) -> Callable[[int], Any]:
    """Gives an example by its row. TFDS has no such access to TFRecord files, so they are indexed here."""
    info = builder.info
    formats = {kind.value for kind in info.available_file_formats()} or {"tfrecord"}
    if formats & {"array_record", "parquet"}:
        return builder.as_data_source(split, decoders=decoders).__getitem__
    records = []
    for path in info.splits[split].filepaths:
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            end, start = file.seek(0, 2), file.seek(0)
            # A record is an 8-byte length, a 4-byte checksum, the example and another checksum.
            while start + 16 + (length := int.from_bytes(file.read(8), "little")) <= end:
                records.append((path, start + 12, length))
                start = file.seek(start + 16 + length)
    if len(records) != info.splits[split].num_examples:
        raise ValueError(
            f"the {split} files in {builder.data_dir} are cut off, missing, or neither ArrayRecord nor "
            "TFRecord: delete that folder to have them prepared again"
        )

    def example_at(row: int) -> Any:
        path, start, length = records[row]
        with path.open("rb") as file:
            file.seek(start)
            return info.features.deserialize_example_np(file.read(length), decoders=decoders)

    return example_at


def _prepared_builder(name: str) -> Any:
    if importlib.util.find_spec("tensorflow_datasets") is None:
        raise ValueError(f"{name} does not exist, and TFDS names need: pip install tensorflow-datasets")
    import tensorflow_datasets as tfds  # Slow to import.

    data_dir = os.environ.get("TFDS_DATA_DIR")  # TFDS itself looks only once, on import.
    with contextlib.suppress(tfds.core.DatasetNotFoundError):
        return tfds.core.read_only_builder.builder_from_files(name, data_dir=data_dir)
    try:
        # `tfds.builder` would search the network for a name that it does not know.
        kind = tfds.core.registered.imported_builder_cls(name.split(":")[0].split("/")[0])
    except tfds.core.DatasetNotFoundError:
        raise ValueError(f"{name} does not exist as a file or a folder, and is not a TFDS data set") from None
    manual = ""
    if steps := kind.MANUAL_DOWNLOAD_INSTRUCTIONS:
        manual = f". Its files must be downloaded by hand into TFDS_DATA_DIR/downloads/manual: {steps}"
    if importlib.util.find_spec("tensorflow") is None:
        cause = "preparing it needs TensorFlow: pip install tensorflow-cpu importlib_resources"
    else:
        try:
            builder = tfds.builder(name, data_dir=data_dir, file_format="array_record")
            builder.download_and_prepare()
            return builder
        except Exception as error:  # Each data set runs its own code, which may raise anything.
            cause = "preparing it failed: " + (str(error).strip() or repr(error)).splitlines()[0].rstrip(".:")
    raise ValueError(" ".join(f"the TFDS data set {name} is not prepared yet, and {cause}{manual}".split()))
