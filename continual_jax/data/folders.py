"""Folders of image files."""

import re
import unicodedata
from collections.abc import Iterator

import numpy as np
from etils import epath

from continual_jax.data.dataset import Dataset, hold_out_files
from continual_jax.data.decoding import FORMATS
from continual_jax.data.images import Images, Shape
from continual_jax.data.layouts import Folder, find_splits, find_task_splits, task_folders
from continual_jax.data.tasks import FOLDERS, NONE, warn_unused

# The last row cannot be decoded. It is listed so that such files are reported, not passed over.
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
    *(".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm"),
}
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}
_TASK_FOLDER = re.compile(r"(task|domain)([ _-].+|\d+)", re.IGNORECASE)


def load_folder(
    root: epath.Path, seed: int, holdout: float, shape: Shape | None, task_ids: str = ""
) -> Dataset:
    """Loads `train/CLASS` with an optional test split, or bare `CLASS` folders with a hold-out.

    With task folders, each task has such a layout.
    """
    tree = _walk(root)
    if not tree.entries:
        raise ValueError(f"{root} holds no images of a supported type: {', '.join(FORMATS)}")
    by_task = _are_tasks(folders := task_folders(tree), task_ids)
    splits = find_task_splits(tree) if by_task else {"": find_splits(tree)}
    if not (by_task or task_ids):
        _warn_of_domains(folders)
    unsplit = [task for task, (_, test) in splits.items() if test is None]
    if 0 < len(unsplit) < len(splits):
        raise ValueError(
            f"task {unsplit[0]} of {root} has no train folder, as others have: lay them out alike"
        )
    train, test = (
        [(path, label, task) for task, pair in splits.items() for path, label in pair[side] or []]
        for side in (0, 1)
    )
    paths, labels, ids = zip(*train, *test, strict=True)
    x, y, tasks = open_images(list(paths), shape), np.array(labels), np.array(ids) if by_task else None
    if unsplit:
        return hold_out_files(x, y, holdout, seed, tasks)
    return Dataset.from_rows(x, y, tasks, slice(len(train)), slice(len(train), None))


def _are_tasks(folders: list[Folder], task_ids: str) -> bool:
    if task_ids not in ("", FOLDERS, NONE):
        raise ValueError(f"for a folder, stream.task_ids is {FOLDERS} or {NONE}, not {task_ids!r}")
    if task_ids:
        return task_ids == FOLDERS
    return bool(folders) and all(_TASK_FOLDER.fullmatch(f.name) and not f.files for f in folders)


def _warn_of_domains(folders: list[Folder]) -> None:
    if len(folders) > 1 and len(set.intersection(*(set() if f.files else f.names for f in folders))) > 1:
        warn_unused(
            f"Folders such as {folders[0].path} are taken for classes, though they have the same subfolders. "
            f"If they are tasks or domains, give --task_ids={FOLDERS}."
        )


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
