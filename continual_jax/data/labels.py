"""A table's column of labels."""

import re
from typing import Any

import numpy as np

from continual_jax.data.cells import FRACTION, as_number, as_text, is_gap
from continual_jax.data.checks import as_labels
from continual_jax.limits import MAX_CLASSES, check_classes

_INTEGER = re.compile(r"([+-]?(?:0|[1-9]\d{0,17}))(?:[.,]0+)?", re.ASCII)


class LabelColumn:
    """Numbers the labels chunk by chunk, and then gives them the type that suits them all.

    Args:
      name: the column's name.
      text: whether text stays text. Otherwise `1` is an integer and `true` a boolean, if all are such.
    """

    def __init__(self, name: str, text: bool) -> None:
        self.name, self.text = name, text
        self._numbers: dict[Any, int] = {}
        self._first_rows: list[int] = []
        self._kind = ""

    def add(self, cells: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Returns numbers that `labels` takes."""
        if cells.dtype.kind not in "biufO" or not isinstance(cells[0], str | int | float | np.generic | None):
            raise self._error("labels must be integers or text")
        numbers = np.array([self._numbers.setdefault(cell, len(self._numbers)) for cell in cells.tolist()])
        found, firsts = np.unique(numbers, return_index=True)
        self._first_rows += rows[firsts[found >= len(self._first_rows)]].tolist()
        if len(self._numbers) > MAX_CLASSES:
            self.labels(numbers)  # It refuses them, without the rest of the file being read.
        return numbers

    def labels(self, numbers: np.ndarray) -> np.ndarray:
        """Once it has given labels of one type, it refuses any that would change the type."""
        labels = [as_text(cell) if isinstance(cell, str) else cell for cell in self._numbers]
        words = [label for label in labels if isinstance(label, str) and not is_gap(label)]
        convert = None if self.text or self._kind == "U" or not words else _converter(words)
        for label, row in zip(labels, self._first_rows, strict=True):
            # Among words, NA may well be a class.
            if label == "" or (is_gap(label) and (convert or not isinstance(label, str))):
                raise self._error(f"row {row} has no label: give it one, or remove the row")
            if isinstance(label, str) and re.search("[\r\n]", label):
                raise self._error(
                    f"the label in row {row} spans lines: look for a quote that is never closed"
                )
        try:
            typed = as_labels(list(map(convert, labels)) if convert else labels, len(labels), "it")
            check_classes(len(np.unique(typed)))
        except ValueError as error:
            raise self._error(f"{error}. --label names another column") from None
        if self._kind not in ("", typed.dtype.kind):
            raise self._error("text follows the first rows' numbers: name the column in stream.categories")
        self._kind = typed.dtype.kind
        return typed[numbers]

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"the label column, {self.name!r}: {problem}")


def _converter(words: list[str]) -> Any:
    """What turns each of `words` into a number or a boolean, or None if they are text, as `007` is."""
    if all(word.lower() in ("true", "false") for word in words):
        return lambda word: bool(as_number(word))
    if all(_INTEGER.fullmatch(word) for word in words):
        return lambda word: int(re.split("[.,]", word)[0])
    if all(_INTEGER.fullmatch(word) or FRACTION.fullmatch(word) for word in words):
        return lambda word: float(word.replace(",", "."))
    return None
