"""Folders of image files."""

import unicodedata
from collections.abc import Iterator

import numpy as np
from etils import epath

from continual_jax.data.dataset import Dataset, hold_out_files
from continual_jax.data.decoding import FORMATS
from continual_jax.data.images import Images, Shape
from continual_jax.data.layouts import Folder, find_splits

# The last row cannot be decoded. It is listed so that such files are reported, not passed over.
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
    *(".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm"),
}
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}


def load_folder(root: epath.Path, seed: int, holdout: float, shape: Shape | None) -> Dataset:
    """Loads `train/CLASS` with an optional test split, or bare `CLASS` folders with a hold-out."""
    tree = _walk(root)
    if not tree.entries:
        raise ValueError(f"{root} holds no images of a supported type: {', '.join(FORMATS)}")
    train, test = find_splits(tree)
    paths, labels = zip(*train, *test or [], strict=True)
    x, y, n = open_images(list(paths), shape), np.array(labels), len(train)
    return hold_out_files(x, y, holdout, seed) if test is None else Dataset(x[:n], y[:n], x[n:], y[n:])


def open_images(paths: list[epath.Path], shape: Shape | None) -> Images:
    return Images.scan(lambda row: (str(paths[row]), paths[row].read_bytes()), len(paths), shape)


def image_files(folder: epath.Path) -> Iterator[epath.Path]:
    """Every image under `folder`, in an order that is the same on every system."""
    return _walk(folder).images()


def _name(path: epath.Path) -> str:
    return unicodedata.normalize("NFC", path.name)  # macOS stores accents apart from their letters.


def _walk(folder: epath.Path) -> Folder:
    entries: list[Folder | epath.Path] = []
    for path in sorted(folder.iterdir(), key=_name):
        if path.name.startswith(".") or path.name in _CLUTTER:
            continue
        if not path.is_dir():
            entries += [path] if path.suffix.lower() in IMAGE_SUFFIXES else []
        elif (subfolder := _walk(path)).entries:
            entries.append(subfolder)
    return Folder(folder, _name(folder), entries)
