"""Labels files with a saved model, and writes the result as CSV."""

import csv
import io
import re
from collections.abc import Iterable

import numpy as np
from etils import epath

from continual_jax.backbones import Backbone
from continual_jax.data import Inputs
from continual_jax.data.cells import NUMBER
from continual_jax.data.checks import as_inputs
from continual_jax.data.columns import Columns, Rows
from continual_jax.data.folders import IMAGE_SUFFIXES, image_files, open_images
from continual_jax.data.npz import read_inputs
from continual_jax.data.sheets import TABLE_SUFFIXES, is_table, open_sheet
from continual_jax.data.tables import unlabelled_chunks
from continual_jax.model import Model
from continual_jax.storage.files import write_text

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def write_predictions(
    model: Model,
    source: epath.PathLike,
    output: epath.PathLike,
    top: int = 3,
    label: str = "",
    rate: float = 0.05,
) -> list:
    """Writes a row for each input in an image, a folder, a table or a NumPy file. Returns their labels.

    A row has the `top` likeliest labels. `label` is a table's column that is no input. About `rate` of
    the inputs of known classes are marked unknown.
    """
    source, output, top = epath.Path(source), epath.Path(output), min(top, len(model.labels))
    if output.suffix.lower() != ".csv":
        raise ValueError(f"the output must be a .csv file, got {output}")
    if output.resolve() == source.resolve():
        raise ValueError(f"the output would replace the input, {source}")
    text, labels, least = io.StringIO(), [], model.least_familiarity(rate)
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    others = [f"{name}_{rank}" for rank in range(2, top + 1) for name in ("label", "probability")]
    writer.writerow(["input", "label", "probability", "novelty", "unknown", *others])
    for names, x in _read(source, model.backbone, label):
        for name, row in zip(names, _predictions(model, x, top, least), strict=True):
            writer.writerow(map(spreadsheet_safe, (name, *row)))
            labels.append(row[0])
    output.parent.mkdir(parents=True, exist_ok=True)
    write_text(output, "\ufeff" + text.getvalue())  # Without the mark, Excel does not take it for UTF-8.
    return labels


def _predictions(model: Model, x: Inputs, top: int, least: float | None) -> Iterable[tuple]:
    for scores in model.scores(x):
        probabilities = scores.probabilities(len(model.labels))
        # The answer comes first, though with the paper's GKDE it may not be the most probable class.
        is_answer = np.arange(len(model.labels)) == scores.predict()[:, None]
        ranked = np.argsort(-np.where(is_answer, 2, probabilities), kind="stable")[:, :top]
        chances = np.take_along_axis(probabilities, ranked, 1).round(6)
        columns = [column for pair in zip(model.labels[ranked].T, chances.T, strict=True) for column in pair]
        unknown = np.full(len(ranked), "") if least is None else (scores.familiarity < least).astype(int)
        columns[2:2] = -scores.familiarity.astype(np.float64).round(6), unknown
        yield from zip(*(column.tolist() for column in columns), strict=True)


def _read(source: epath.Path, backbone: Backbone, label: str) -> Iterable[tuple[list, Inputs]]:
    """The inputs and their names, in chunks."""
    shape = backbone.shape
    if not source.exists():
        raise ValueError(f"{source} does not exist")
    if is_table(source):
        chunks = unlabelled_chunks(source, shape, _columns(source, backbone, label))
        return ((names, backbone.checked(x) if len(shape) == 1 else x) for names, x in chunks)
    if source.suffix.lower() in (".npz", ".npy") and not source.is_dir():
        x = read_inputs(source)
        lone = x.shape == shape or (*x.shape, 1) == shape
        x = as_inputs(x[None] if lone else x, str(source))
        return [(list(range(len(x))), x)]
    if not source.is_dir() and source.suffix.lower() not in IMAGE_SUFFIXES and len(shape) == 1:
        raise ValueError(f"{source} is not of a supported type: {', '.join(TABLE_SUFFIXES)}, .npy or .npz")
    paths = list(image_files(source)) if source.is_dir() else [source]
    if not paths:
        raise ValueError(f"{source} holds no images")
    return [([str(path) for path in paths], open_images(paths, shape))]


def _columns(table: epath.Path, backbone: Backbone, label: str) -> Columns | None:
    """A model whose inputs have no names takes a table's columns in order, apart from its labels."""
    columns, count = backbone.columns, backbone.shape[0]
    if not label or len(backbone.shape) > 1 or (columns and columns.named):
        return columns
    names = open_sheet(table).names
    # Reading it as for a new model leaves out its ids.
    if len(names) > count + 1 and isinstance(rows := next(unlabelled_chunks(table, (), None))[1], Rows):
        names = list(rows.columns.names)
    inputs = tuple(name for name in names if name != label)
    return (
        Columns(inputs, columns.kinds if columns else (NUMBER,) * count) if len(inputs) == count else columns
    )


def spreadsheet_safe(cell: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(cell, str):
        return cell
    cell = cell.encode(errors="backslashreplace").decode()
    risky = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return "'" + cell if risky and not _NUMBER.fullmatch(cell) else cell
