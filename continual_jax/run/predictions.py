"""Labels files with a saved model, and writes the result as CSV."""

import csv
import io
import re
from collections.abc import Iterable

import numpy as np
from etils import epath

from continual_jax.backbones import Backbone
from continual_jax.data import Inputs
from continual_jax.data.checks import as_inputs
from continual_jax.data.folders import IMAGE_SUFFIXES, image_files, open_images
from continual_jax.data.npz import read_inputs
from continual_jax.data.sheets import TABLE_SUFFIXES, is_table
from continual_jax.data.tables import unlabelled_chunks
from continual_jax.model import Model
from continual_jax.storage.files import write_text

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def write_predictions(model: Model, source: epath.PathLike, output: epath.PathLike) -> int:
    """Writes a row for each input in an image, a folder, a table or a NumPy file. Returns their number."""
    source, output = epath.Path(source), epath.Path(output)
    if output.suffix.lower() != ".csv":
        raise ValueError(f"the output must be a .csv file, got {output}")
    if output.resolve() == source.resolve():
        raise ValueError(f"the output would replace the input, {source}")
    text, count = io.StringIO(), 0
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(["input", "label", "probability", "novelty"])
    for names, x in _read(source, model.backbone):
        rows = zip(names, _predictions(model, x), strict=True)
        writer.writerows([_as_text(cell) for cell in (name, *row)] for name, row in rows)
        count += len(names)
    output.parent.mkdir(parents=True, exist_ok=True)
    write_text(output, "\ufeff" + text.getvalue())  # Without the mark, Excel does not take it for UTF-8.
    return count


def _predictions(model: Model, x: Inputs) -> Iterable[tuple]:
    for scores in model.scores(x):
        classes = scores.predict()
        probabilities = scores.probabilities()[np.arange(len(classes)), classes]
        figures = (
            np.round(np.float64(1) * column, 6).tolist() for column in (probabilities, -scores.familiarity)
        )
        yield from zip(model.labels[classes].tolist(), *figures, strict=True)


def _read(source: epath.Path, backbone: Backbone) -> Iterable[tuple[list, Inputs]]:
    """The inputs and their names, in chunks."""
    shape = backbone.shape
    if not source.exists():
        raise ValueError(f"{source} does not exist")
    if is_table(source):
        chunks = unlabelled_chunks(source, shape, backbone.columns)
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


def _as_text(cell: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(cell, str):
        return cell
    cell = cell.encode(errors="backslashreplace").decode()
    risky = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return "'" + cell if risky and not _NUMBER.fullmatch(cell) else cell
