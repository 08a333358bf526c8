"""The columns that a model takes, and rows of them as one array."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from continual_jax.data.cells import (
    CATEGORY,
    CATEGORY_UNIT,
    NUMBER,
    OPEN,
    as_category,
    as_number,
    as_text,
    kind_of,
    why_no_number,
)

#: The first rows, which decide the columns' kinds.
HEAD = 500


class Columns(NamedTuple):
    """What a model knows of a table. It holds none of the table's values.

    Attributes:
      names: those of the inputs, or their numbers if a data frame's columns had no names.
      kinds: each one's kind in `cells`.
      flagged: the numeric columns whose gaps are features too.
      label: the column of labels, if the table was a file.
      left_out: that file's other columns.
    """

    names: tuple[Any, ...]
    kinds: tuple[str, ...]
    flagged: tuple[int, ...] = ()
    label: str = ""
    left_out: tuple[str, ...] = ()

    @classmethod
    def saved_in(cls, manifest: dict[str, Any]) -> "Columns | None":
        if saved := manifest.get("columns"):
            return cls(**{k: tuple(v) if isinstance(v, list) else v for k, v in saved.items()})  # type: ignore[arg-type]
        names = manifest.get("feature_names")  # Earlier models took only numbers.
        return cls(tuple(names), (NUMBER,) * len(names)) if names else None

    @property
    def named(self) -> bool:
        return isinstance(self.names[0], str)

    def encode(
        self, cells: Sequence[np.ndarray], rows: Sequence[int], advice: str, decimal: str = "."
    ) -> "Rows":
        """Takes each column's cells. For an error, `rows` numbers them and `advice` offers a remedy."""
        values = np.empty((len(cells), len(rows)))
        for i, kind in enumerate(self.kinds):
            try:
                values[i] = _encode(cells[i], kind, decimal)
            except TypeError:
                raise ValueError(
                    f"column {self.names[i]!r} must hold a real number or text in each cell"
                ) from None
        numeric = np.array([kind != CATEGORY for kind in self.kinds])[:, None]
        if (bad := np.isinf(values) & numeric).any():
            row, i = np.argwhere(bad.T)[0]
            (cell,) = cells[i][row : row + 1].tolist()
            raise ValueError(
                f"row {rows[row]}, column {self.names[i]!r}: {cell!r:.60} {why_no_number(cell, decimal)}. "
                f"Correct it, or {advice}"
            )
        return Rows(np.ascontiguousarray(values.T), self)


def column_kind(cells: np.ndarray) -> str:
    try:
        head = cells[:HEAD]
        if head.dtype.kind in "biufmM":
            return OPEN if np.isnan(head).all() else NUMBER
        return kind_of(head.tolist())
    except TypeError:  # Cells that are lists, which `encode` refuses by name.
        return CATEGORY


def name_key(name: Any) -> str:
    """What makes two column names the same."""
    return as_text(name).casefold()


def _encode(cells: np.ndarray, kind: str, decimal: str) -> Any:
    """A cell that does not suit the column becomes infinite."""
    if cells.dtype.kind in "mM":
        start = np.datetime64(0, "D") if cells.dtype.kind == "M" else np.timedelta64(0, "D")
        cells = (cells - start) / np.timedelta64(1, "D")
    if cells.dtype.kind == "c":
        raise TypeError
    if kind == CATEGORY:
        return [as_category(cell, decimal) for cell in cells.tolist()]
    numbers = None
    if cells.dtype.kind in "biuf" or (cells.dtype.kind == "O" and decimal == "."):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            numbers = cells.astype(np.float64)
    if numbers is not None:
        return np.where(abs(numbers) >= CATEGORY_UNIT, np.inf, numbers)
    takes_words = kind == OPEN and column_kind(cells) != NUMBER
    return [
        (as_category(cell, decimal) if takes_words else np.inf)
        if (number := as_number(cell, decimal)) is None
        else (np.inf if abs(number) >= CATEGORY_UNIT else number)
        for cell in cells.tolist()
    ]


@dataclasses.dataclass(frozen=True)
class Rows:
    """Stands in for its array `values`, `[N,columns]`, and tells a backbone what the columns are."""

    values: np.ndarray
    columns: Columns
    ndim = 2

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: slice | np.ndarray) -> Self:
        arrays = {name: a[index] for name, a in vars(self).items() if isinstance(a, np.ndarray)}
        return dataclasses.replace(self, **arrays)  # type: ignore[arg-type]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.values, dtype, copy=copy)


@dataclasses.dataclass(frozen=True)
class FileRows(Rows):
    """Rows that can be known again. As in `Images`, each has its place in the source and a hash."""

    rows: np.ndarray
    hashes: np.ndarray
