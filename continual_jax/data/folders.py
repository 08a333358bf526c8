"""Folders of images, with one subfolder a class."""

import unicodedata
from collections.abc import Iterator

import numpy as np
from etils import epath

from continual_jax.data.dataset import Dataset, hold_out
from continual_jax.data.images import Images, Shape

# The last row cannot be decoded. It is listed so that such files are reported, not passed over.
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
    *(".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm"),
}
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}
_TRAIN_NAMES = ("train", "training")
_TEST_NAMES = ("test", "testing", "val", "valid", "validation")

_Labelled = list[tuple[epath.Path, str]]


def load_folder(root: epath.Path, seed: int, holdout: float, shape: Shape | None) -> Dataset:
    """Loads `train/CLASS` with an optional test split, or bare `CLASS` folders with a hold-out."""
    folders = _subfolders(root)
    if len(folders) == 1 and _subfolders(inner := next(iter(folders.values()))).keys() & _TRAIN_NAMES:
        folders = _subfolders(inner)  # As an archive unpacks.
    train_folder = next((folders[name] for name in _TRAIN_NAMES if name in folders), None)
    train = _labelled(train_folder or root)
    test = [] if train_folder is None else _test_split([folders[n] for n in _TEST_NAMES if n in folders])

    paths, labels = zip(*train, *test, strict=True)
    x, y, n = open_images(list(paths), shape), np.array(labels), len(train)
    if train_folder is None and holdout:
        return hold_out(x, y, holdout, seed)
    return Dataset(x[:n], y[:n], x[n:], y[n:])


def open_images(paths: list[epath.Path], shape: Shape | None) -> Images:
    return Images.scan(lambda row: (str(paths[row]), paths[row].read_bytes()), len(paths), shape)


def image_files(folder: epath.Path) -> Iterator[epath.Path]:
    """Every image under `folder`, in an order that is the same on every system."""
    for path in _entries(folder):
        if path.suffix.lower() in _SUFFIXES and not path.is_dir():
            yield path
        elif path.is_dir():
            yield from image_files(path)


def _name(path: epath.Path) -> str:
    return unicodedata.normalize("NFC", path.name)  # macOS stores accents apart from their letters.


def _entries(folder: epath.Path) -> list[epath.Path]:
    return sorted(
        (p for p in folder.iterdir() if not p.name.startswith(".") and p.name not in _CLUTTER), key=_name
    )


def _subfolders(folder: epath.Path) -> dict[str, epath.Path]:
    return {path.name.lower(): path for path in _entries(folder) if path.is_dir()}


def _labelled(folder: epath.Path) -> _Labelled:
    annotations = folder / "val_annotations.txt"
    if annotations.exists():  # TinyImageNet's validation images share one folder.
        rows = [
            line.split() for line in annotations.read_text(encoding="utf-8-sig").splitlines() if line.strip()
        ]
        labels = {row[0]: row[1] for row in rows if len(row) > 1}
        if unlisted := [path for path in image_files(folder) if path.name not in labels]:
            raise ValueError(f"{annotations} gives no class for {unlisted[0]}")
        return [(path, labels[path.name]) for path in image_files(folder)]
    entries = _entries(folder)
    if loose := [path for path in entries if path.suffix.lower() in _SUFFIXES and not path.is_dir()]:
        raise ValueError(f"{loose[0]} has no class: put each image in a folder named after its class")
    found = [(path, _name(entry)) for entry in entries if entry.is_dir() for path in image_files(entry)]
    if not found:
        raise ValueError(f"{folder} holds no images in class folders")
    return found


def _test_split(candidates: list[epath.Path]) -> _Labelled:
    """The first split that has labels. A competition's `test` folder often has none."""
    for folder in candidates:
        if (folder / "val_annotations.txt").exists() or _subfolders(folder).keys() - {"images"}:
            return _labelled(folder)
    return []
