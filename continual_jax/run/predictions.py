"""Labels files with a saved model, and writes the result as CSV."""

import csv
import io
import re

import numpy as np
from etils import epath

from continual_jax.data import Inputs
from continual_jax.data.checks import as_inputs
from continual_jax.data.folders import image_files, open_images
from continual_jax.data.npz import read_inputs
from continual_jax.model import Model
from continual_jax.storage.files import write_text

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def write_predictions(model: Model, source: epath.PathLike, output: epath.PathLike) -> int:
    """Writes a row for each input in an image, a folder, an `.npy` or an `.npz`. Returns their number."""
    source, output = epath.Path(source), epath.Path(output)
    if output.suffix.lower() != ".csv":
        raise ValueError(f"the output must be a .csv file, got {output}")
    names, x = _read(source, model.backbone.shape)
    rows: list[tuple] = []
    for scores in model.scores(x):
        classes = scores.predict()
        probabilities = scores.probabilities()[np.arange(len(classes)), classes]
        figures = (
            np.round(np.float64(1) * column, 6).tolist() for column in (probabilities, -scores.familiarity)
        )
        rows += zip(model.labels[classes].tolist(), *figures, strict=True)

    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(["input", "label", "probability", "novelty"])
    writer.writerows([_as_text(cell) for cell in (name, *row)] for name, row in zip(names, rows, strict=True))
    output.parent.mkdir(parents=True, exist_ok=True)
    write_text(output, "\ufeff" + text.getvalue())  # Without the mark, Excel does not take it for UTF-8.
    return len(rows)


def _read(source: epath.Path, shape: tuple[int, ...]) -> tuple[list[str] | list[int], Inputs]:
    if not source.exists():
        raise ValueError(f"{source} does not exist")
    if source.suffix.lower() in (".npz", ".npy") and not source.is_dir():
        x = read_inputs(source)
        lone = x.shape == shape or (*x.shape, 1) == shape
        x = as_inputs(x[None] if lone else x, str(source))
        return list(range(len(x))), x
    paths = list(image_files(source)) if source.is_dir() else [source]
    if not paths:
        raise ValueError(f"{source} holds no images")
    return [str(path) for path in paths], open_images(paths, shape)


def _as_text(cell: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(cell, str):
        return cell
    cell = cell.encode(errors="backslashreplace").decode()
    risky = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return "'" + cell if risky and not _NUMBER.fullmatch(cell) else cell
