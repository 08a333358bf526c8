"""The true labels that come with the inputs of `continual-predict`, and how its predictions compare."""

import collections
from typing import Any, NamedTuple

from etils import epath

from continual_jax.data.cells import as_number, as_text, is_gap
from continual_jax.data.checks import as_labels
from continual_jax.data.columns import name_key
from continual_jax.data.folders import image_files
from continual_jax.data.npz import read_arrays
from continual_jax.data.sheets import is_table, open_sheet
from continual_jax.model import Model


class Comparison(NamedTuple):
    """Of the inputs that have a true label."""

    #: Each true label's number of inputs, and how many of those were predicted right.
    totals: collections.Counter
    right: collections.Counter
    #: The number of inputs for each pair of a true label and a wrong prediction.
    confusions: collections.Counter
    #: The true labels that the model has not learned.
    strangers: set


def label_column(model: Model, source: epath.Path, asked: str) -> str:
    """The name of a table's column of labels, or "" if it has none."""
    if not (is_table(source) and source.exists()):
        if asked:
            raise ValueError(f"--label names a table's column, and {source} is not a table")
        return ""
    names, columns = open_sheet(source).names, model.backbone.columns
    in_order = model.backbone.shape == (len(names),) and not (columns and columns.named)
    inputs = {*map(name_key, names if in_order else columns.names if columns else ())}
    spare = {name_key(name): name for name in names if name_key(name) not in inputs}
    if asked and name_key(asked) not in spare:
        raise ValueError(f"{source} has no column {asked!r} besides the model's inputs")
    wanted = asked, columns.label if columns else "", model.config.stream.label, "label"
    return next((spare[key] for key in map(name_key, wanted) if key and key in spare), "")


def compare(model: Model, source: epath.Path, column: str, predicted: list) -> Comparison | None:
    """None if `source` has no labels. Those of classes that the model has not learned count as wrong."""
    labels, text = model.labels.tolist(), model.labels.dtype.kind == "U"
    known = {as_text(label): label for label in labels} | {label: label for label in labels}

    def as_label(cell: Any) -> Any:
        """A file may spell the model's 3 as `3` or `3.0`. Among words, NA may well be a class."""
        if cell is None or not as_text(cell) or (is_gap(cell) and not (text and isinstance(cell, str))):
            return None
        spellings = (str(cell), as_text(cell)) if text else (as_text(cell), as_number(cell))
        return next((known[spelling] for spelling in spellings if spelling in known), as_text(cell))

    if not (cells := _true_labels(source, column, {*known}, len(predicted))):
        return None
    pairs = [pair for pair in zip(map(as_label, cells), predicted, strict=True) if pair[0] is not None]
    if not pairs:
        return None
    totals = collections.Counter(truth for truth, _ in pairs)
    right = collections.Counter(truth for truth, answer in pairs if truth == answer)
    confusions = collections.Counter(pair for pair in pairs if pair[0] != pair[1])
    return Comparison(totals, right, confusions, totals.keys() - labels)


def _true_labels(source: epath.Path, column: str, known: set, count: int) -> list:
    """One for each input, in their order, or else none."""
    if column:
        sheet = open_sheet(source)
        return [cell for chunk in sheet.chunks for cell in chunk.cells(sheet.names.index(column)).tolist()]
    if source.is_dir():
        return _folder_labels(source, known)
    if source.suffix.lower() == ".npz":
        arrays = read_arrays(source, ("x", "y", "y_test"))
        if (name := "y" if "x" in arrays else "y_test") in arrays:
            return as_labels(arrays[name], count, name).tolist()
    return []


def _folder_labels(root: epath.Path, known: set) -> list:
    """The names of the folders at the depth where most images lie under one of the model's labels."""
    folders = [[*map(as_text, path.parts[len(root.parts) : -1])] for path in image_files(root)]
    depths = collections.Counter(i for names in folders for i, name in enumerate(names) if name in known)
    if not depths:
        return []
    depth = depths.most_common(1)[0][0]
    return [names[depth] if depth < len(names) else None for names in folders]
