"""CSV and Parquet files, as column names and chunks of cells."""

import collections
import contextlib
import csv
import io
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from continual_jax.data.cells import GAPS, as_text, decimal_mark
from continual_jax.data.columns import HEAD
from continual_jax.limits import MAX_COVARIANCE_FEATURES, check_limit

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
# The comma is last, so that it loses a tie: in a file with semicolons it marks decimals.
_SEPARATORS = "\t;|,"
_SAMPLE_BYTES, _CHUNK_CELLS = 1 << 20, 1 << 18


class Chunk(NamedTuple):
    """An Arrow table, and its rows' numbers. In a CSV file those are as a spreadsheet shows them."""

    table: Any
    rows: np.ndarray

    def cells(self, i: int, count: int | None = None) -> np.ndarray:
        column = self.table.column(i)[:count]
        # NumPy would lose the gaps in a dictionary.
        return (column.cast(column.type.value_type) if _is_dictionary(column) else column).to_numpy()

    def numbers(self, i: int, decimal: str) -> np.ndarray:
        """The cells as floats if all are plain numbers or gaps, which is the quick way. Else as they are."""
        import pyarrow as pa
        from pyarrow import compute

        if not pa.types.is_string((column := self.table.column(i)).type):
            return self.cells(i)
        if decimal == ",":  # A point may then stand between thousands, so the cast must fail on it.
            column = compute.replace_substring(compute.replace_substring(column, ".", "'"), ",", ".")
        column = compute.ascii_trim_whitespace(column)
        gaps = compute.is_in(column, pa.array([*GAPS, *map(str.upper, GAPS)]))
        try:
            return compute.if_else(gaps, None, column).cast(pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            return self.cells(i)


def _is_dictionary(column: Any) -> bool:
    return hasattr(column.type, "index_type")


class Sheet(NamedTuple):
    names: list[str]
    #: The first one has at least `HEAD` rows, if the file does.
    chunks: Iterator[Chunk]
    #: For a CSV file, an estimate.
    num_rows: int
    #: The decimal mark of a CSV file. None says that the cells have types, and are not all text.
    decimal: str | None = None
    categories: frozenset[str] = frozenset()


def is_table(path: epath.Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir()


def open_sheet(path: epath.Path) -> Sheet:
    sheet = _open_parquet(path) if path.suffix.lower() == ".parquet" else _open_csv(path)
    check_limit(len(sheet.names), MAX_COVARIANCE_FEATURES, "columns", "save the data as an .npz")
    return sheet


def _chunk_rows(width: int) -> int:
    return max(HEAD, _CHUNK_CELLS // max(width, 1))


def _open_csv(path: epath.Path) -> Sheet:
    encoding, sample, share = _sample(path)
    lines = io.StringIO(sample, newline="").readlines()
    try:
        readings = {s: list(itertools.islice(csv.reader(lines, delimiter=s), HEAD)) for s in _SEPARATORS}
    except csv.Error as error:
        raise ValueError(f"it is not a table, or a quote in it is never closed: {error}") from None
    separator = max(_SEPARATORS, key=lambda s: _rows_of_one_width(readings[s]))
    head = readings[separator]
    filled = [sum(bool(cell.strip()) for cell in row) for row in head]
    if not any(filled):
        raise ValueError("it is empty")
    # A title, or a note about the export, fills no more than half of a row.
    header = next(i for i, count in enumerate(filled) if 2 * count > max(filled))
    names = [as_text(name) or f"Unnamed: {i}" for i, name in enumerate(head[header])]  # As pandas has them.
    decimal = decimal_mark(itertools.chain(*head[header + 1 :]), "," if separator == ";" else ".")
    chunks = _csv_chunks(path, encoding, separator, header + 1, len(names))
    return Sheet(names, chunks, round(len(lines) / share), decimal)


def _sample(path: epath.Path) -> tuple[str, str, float]:
    """The file's encoding, the start of its text, and what share of the file that is."""
    import charset_normalizer  # Slow to import.

    with path.open("rb") as file:
        start = file.read(_SAMPLE_BYTES)
        while start[-1:] >= b"\x80" and (more := file.read(2)):  # A character must not be cut.
            start += more
    match = charset_normalizer.from_bytes(
        start, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in str(match)[:16] or start.startswith(b"PK\3\4"):
        raise ValueError("it is not text in UTF-8, UTF-16 or Windows-1252: save it as CSV UTF-8")
    return match.encoding.replace("_", "-"), str(match), len(start) / max(1, path.stat().length)


def _rows_of_one_width(rows: list[list[str]]) -> tuple[int, int]:
    widths = collections.Counter(len(row) for row in rows if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def _csv_chunks(path: epath.Path, encoding: str, separator: str, header: int, width: int) -> Iterator[Chunk]:
    """Every cell is read as text, so that no chunk guesses its own types."""
    import pyarrow as pa  # Slow to import.
    from pyarrow import csv as arrow_csv

    odd: dict[int, Any] = {}  # Rows of another width, by number.

    def note(row: Any) -> str:
        odd[row.number] = row
        ragged = row.number > header and row.text.replace(separator, "").strip()
        return "error" if ragged else "skip"

    names = [str(i) for i in range(width)]
    options = (
        arrow_csv.ReadOptions(
            use_threads=False, block_size=max(1 << 20, width << 10), column_names=names, encoding=encoding
        ),
        arrow_csv.ParseOptions(
            delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=note
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    held: list[tuple[Any, np.ndarray]] = []
    last = 0
    try:
        with path.open("rb") as file, arrow_csv.open_csv(file, *options) as batches:
            for batch in filter(len, batches):
                skipped = [number for number in odd if number > last]
                rows = np.setdiff1d(last + 1 + np.arange(len(batch) + len(skipped)), skipped)[: len(batch)]
                last, kept = rows[-1], (rows > header) & ~_blank_rows(batch)
                if sum(len(numbers) for _, numbers in held) >= _chunk_rows(width):
                    yield _joined(held)
                    held = []
                held += [(batch if kept.all() else batch.filter(kept), rows[kept])] if kept.any() else []
    except (pa.ArrowInvalid, UnicodeError) as error:
        if "columns, got" in str(error):
            raise ValueError(
                f"row {max(odd)} has {odd[max(odd)].actual_columns} cells, but the header in row {header} "
                f"has {width}: look for a stray quote or {separator!r}"
            ) from None
        raise ValueError(
            f"after row {last}, a quote is left open or the text is not {encoding}: {error}"
        ) from None
    if held:
        chunk = _joined(held)
        if chunk.table.column(width - 1)[-1].as_py().count("\n") > 1:  # Arrow lets a file end within quotes.
            raise ValueError(f"row {chunk.rows[-1]} has a quote that runs to the end of the file")
        yield chunk


def _blank_rows(batch: Any) -> np.ndarray:
    from pyarrow import compute

    blank = np.ones(len(batch), bool)
    for column in batch.columns:
        blank &= compute.binary_length(compute.utf8_trim_whitespace(column)).to_numpy() == 0
        if not blank.any():
            break
    return blank


def _joined(parts: list[tuple[Any, np.ndarray]]) -> Chunk:
    import pyarrow as pa

    batches, rows = zip(*parts, strict=True)
    return Chunk(pa.Table.from_batches(batches), np.concatenate(rows))


def _open_parquet(path: epath.Path) -> Sheet:
    import pyarrow as pa  # Slow to import.
    from pyarrow import parquet

    @contextlib.contextmanager
    def opened() -> Iterator[Any]:
        with path.open("rb") as file:
            try:
                yield parquet.ParquetFile(file, pre_buffer=False)
            except (pa.ArrowException, OSError) as error:
                raise ValueError(f"it is cut off, or is not a Parquet file: {error}") from None

    with opened() as source:
        schema, num_rows = source.schema_arrow, source.metadata.num_rows
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    fields = {i: field for i, field in enumerate(schema) if field.name not in index}

    def chunks() -> Iterator[Chunk]:
        with opened() as source:
            start = 1
            for batch in source.iter_batches(_chunk_rows(len(schema)), use_threads=False):
                yield Chunk(
                    pa.table(batch.select(list(fields))), np.arange(start, start := start + len(batch))
                )

    categories = frozenset(as_text(field.name) for field in fields.values() if _is_dictionary(field))
    return Sheet([as_text(field.name) for field in fields.values()], chunks(), num_rows, None, categories)
