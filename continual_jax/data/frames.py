"""Data frames, which may have text categories and gaps. pandas is never imported."""

from typing import Any

import numpy as np

from continual_jax.data.cells import CATEGORY, CATEGORY_UNIT, as_category, as_number
from continual_jax.data.columns import Columns, Rows, column_kind, name_key

_ADVICE = 'give the column the "category" type from the start'
# Up to this many rows, one array of objects costs less than asking pandas for each column.
_FEW_ROWS = 16


def is_frame(x: Any) -> bool:
    return hasattr(x, "columns") and hasattr(type(x), "dtypes") and 0 not in x.shape


def without_extras(frame: Any, columns: Columns) -> Any:
    """Drops the label and what else a command left out of the file that it learned from."""
    extras = set(map(name_key, (columns.label, *columns.left_out))) - set(map(name_key, columns.names))
    return frame[[name for name in frame.columns if name_key(name) not in extras]] if columns.label else frame


def encode_frame(frame: Any, columns: Columns | None = None) -> Rows:
    """Takes the frame's columns by position. Without `columns`, their names and kinds are the frame's."""
    if columns and len(frame) <= _FEW_ROWS and (values := _encode_few(frame, columns)) is not None:
        return Rows(values, columns)
    series = [s for _, s in frame.items()] if hasattr(frame, "items") else [frame[n] for n in frame.columns]
    cells = [np.asarray(column) for column in series]
    if columns is None:
        names = tuple(frame.columns)
        declared = [str(column.dtype).lower().startswith(("categor", "enum")) for column in series]
        columns = Columns(
            names if isinstance(names[0], str) else tuple(range(len(names))),
            tuple(CATEGORY if is_so else column_kind(c) for is_so, c in zip(declared, cells, strict=True)),
        )
    return columns.encode(cells, range(len(frame)), _ADVICE)


def _encode_few(frame: Any, columns: Columns) -> np.ndarray | None:
    """None if a cell needs a closer look."""
    cells = frame.to_numpy()
    if cells.dtype.kind not in "biufO":
        return None
    readers = [as_category if kind == CATEGORY else _plain_number for kind in columns.kinds]
    try:
        return np.array([[read(c) for read, c in zip(readers, row, strict=True)] for row in cells.tolist()])
    except TypeError:
        return None


def _plain_number(cell: Any) -> float:
    if (number := as_number(cell)) is None or abs(number) >= CATEGORY_UNIT:
        raise TypeError
    return number
