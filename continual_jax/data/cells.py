"""A table's cells as floats: a number is itself, a gap is NaN, and a category is a hash of its text."""

import datetime
import functools
import hashlib
import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

NUMBER, CATEGORY = "number", "category"
#: The kind of a column that has had no value yet.
OPEN = "open"

#: A category is this times a whole number of 24 bits. That is exact in float32, and no number is as large.
CATEGORY_UNIT = 2.0**80

# These include the marks that pandas reads as gaps, so that a file and its data frame agree.
GAPS = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")
_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(GAPS, math.nan)
_SWAP_MARKS = str.maketrans(",.", ".,")
_EPOCH, _DAY = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC), datetime.timedelta(days=1)

_FORMATTED = re.compile(r"[-+−(]?[$€£¥]? ?[.,]?\d[\d.,'\s]*[%$€£)-]?")
_LOCAL_DATE = re.compile(r"(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?[ -][A-Za-z]{3}[ -]\d{2,4})( \d\d?:.*)?")
FRACTION = re.compile(r"[-+]?\d*([.,])\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def as_text(cell: Any) -> str:
    return unicodedata.normalize("NFC", str(cell).strip())


def as_number(cell: Any, decimal: str = ".") -> float | None:
    """NaN for a gap, and None for what is no number. Dates count days since 1970."""
    if isinstance(cell, str):
        try:
            number = float(cell if decimal == "." else cell.translate(_SWAP_MARKS))
        except ValueError:
            return _word_as_number(cell)
        return None if "_" in cell else number
    if cell is None or type(cell).__name__ in ("NAType", "NaTType"):
        return math.nan
    if isinstance(cell, datetime.date):
        return _word_as_number(cell.isoformat())
    try:
        return cell / _DAY if isinstance(cell, datetime.timedelta) else float(cell)
    except (TypeError, ValueError, OverflowError):
        return None


@functools.lru_cache(1 << 12)
def _word_as_number(word: str) -> float | None:
    if (number := _WORDS.get(word.strip().lower())) is not None:
        return number
    try:
        moment = datetime.datetime.fromisoformat(word.strip())
    except ValueError:
        return None
    return (moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - _EPOCH) / _DAY


def is_gap(cell: Any) -> bool:
    return math.isnan(as_number(cell) or 0)


@functools.lru_cache(1 << 14)
def as_category(cell: Any, decimal: str = ".") -> float:
    """`"007"`, `7` and `7.0` are one category, because readers differ in which they give."""
    if is_gap(cell):
        return math.nan
    number = as_number(cell, decimal)
    text = as_text(cell) if number is None else repr(number + 0.0)
    hashed = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
    return (int.from_bytes(hashed[:3]) or 1) * CATEGORY_UNIT


def kind_of(cells: list[Any]) -> str:
    """Numbers, if most cells or most distinct ones are meant as such. A stray word is then an error."""
    numeric = {cell: _meant_as_number(cell) for cell in cells if not is_gap(cell)}
    if not numeric:
        return OPEN
    votes = [numeric[cell] for cell in cells if not is_gap(cell)], numeric.values()
    return NUMBER if any(2 * sum(vote) > len(vote) for vote in votes) else CATEGORY


def _meant_as_number(cell: Any) -> bool:
    return as_number(cell) is not None or any(
        form.fullmatch(as_text(cell)) for form in (_FORMATTED, FRACTION, _LOCAL_DATE)
    )


def decimal_mark(cells: Iterable[str], usual: str) -> str:
    """The mark in most fractions. `1,234` could be a thousand, so it does not count."""
    fractions = (FRACTION.fullmatch(cell) for cell in map(str.strip, cells) if not _THOUSANDS.fullmatch(cell))
    marks = [fraction[1] for fraction in fractions if fraction]
    return max((usual, ".", ","), key=marks.count)


def why_no_number(cell: Any, decimal: str) -> str:
    if as_number(cell, decimal) is not None:
        return "is infinite or too large"
    if _LOCAL_DATE.fullmatch(as_text(cell)):
        return "is not a date of the form 2024-01-31"
    if _FORMATTED.fullmatch(as_text(cell)):
        return f"is not a plain number such as -1234{decimal}5, without thousands separators or units"
    return "is not a number, as the rest of the column is"
