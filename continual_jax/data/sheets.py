"""CSV and Parquet files, as column names and chunks of cells."""

import collections
import csv
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from continual_jax.data.cells import as_text, decimal_mark
from continual_jax.data.columns import HEAD
from continual_jax.limits import MAX_COVARIANCE_FEATURES, check_limit

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
# The comma is last, so that it loses a tie: in a file with semicolons it marks decimals.
_SEPARATORS = "\t;|,"
_SAMPLE_BYTES, _CHUNK_CELLS = 1 << 20, 1 << 16


class Chunk(NamedTuple):
    """Each column's cells, and their rows' numbers. In a CSV file those are as a spreadsheet shows them."""

    cells: list[np.ndarray]
    rows: np.ndarray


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
    return max(HEAD, _CHUNK_CELLS // width)


def _open_csv(path: epath.Path) -> Sheet:
    encoding, sample, share = _sample(path)
    lines = io.StringIO(sample, newline="").readlines()
    try:
        readings = {s: list(itertools.islice(_records(lines, s), HEAD)) for s in _SEPARATORS}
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
    encoding = "utf-8-sig" if match.encoding == "utf_8" else match.encoding
    return encoding, str(match), len(start) / max(1, path.stat().length)


def _records(lines: Iterable[str], separator: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _rows_of_one_width(rows: list[list[str]]) -> tuple[int, int]:
    widths = collections.Counter(len(row) for row in rows if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def _csv_chunks(path: epath.Path, encoding: str, separator: str, header: int, width: int) -> Iterator[Chunk]:
    cells: list[str] = []
    rows: list[int] = []
    number, size = 0, _chunk_rows(width)

    def chunk() -> Chunk:
        return Chunk(list(np.array(cells, object).reshape(-1, width).T), np.array(rows))

    with io.TextIOWrapper(path.open("rb"), encoding, newline="") as file:
        try:
            for number, row in enumerate(_records(file, separator, strict=True), 1):
                if number <= header or not any(map(str.strip, row)):
                    continue
                if len(row) != width and (len(row) < width or any(map(str.strip, row[width:]))):
                    raise ValueError(
                        f"row {number} has {len(row)} cells, but the header in row {header} has {width}: "
                        f"look for a stray quote or {separator!r}"
                    )
                cells += row[:width]
                rows.append(number)
                if len(rows) == size:
                    yield chunk()
                    cells, rows = [], []
        except csv.Error as error:
            raise ValueError(
                f"row {number + 1} has a quote that is misplaced or never closed: {error}"
            ) from None
        except UnicodeError:
            raise ValueError(f"after row {number} it is no longer {encoding}: save it as CSV UTF-8") from None
    if rows:
        yield chunk()


def _open_parquet(path: epath.Path) -> Sheet:
    import pyarrow as pa  # Slow to import.
    from pyarrow import parquet

    def read() -> Iterator[Any]:
        """The sheet, and then its chunks."""
        with path.open("rb") as file:
            try:
                source = parquet.ParquetFile(file, pre_buffer=False)
                index = (source.schema_arrow.pandas_metadata or {}).get("index_columns", [])
                fields = {i: field for i, field in enumerate(source.schema_arrow) if field.name not in index}
                names = [as_text(field.name) for field in fields.values()]
                categories = {as_text(f.name) for f in fields.values() if pa.types.is_dictionary(f.type)}
                yield Sheet(names, chunks, source.metadata.num_rows, None, frozenset(categories))
                start = 1
                for batch in source.iter_batches(4 * _chunk_rows(len(names)), use_threads=False):
                    cells = [pa.chunked_array([batch.column(i)]) for i in fields]
                    plain = [
                        c.cast(c.type.value_type) if pa.types.is_dictionary(c.type) else c for c in cells
                    ]
                    yield Chunk([c.to_numpy() for c in plain], start + np.arange(len(batch)))
                    start += len(batch)
            except (pa.ArrowException, OSError) as error:
                raise ValueError(f"it is cut off, or is not a Parquet file: {error}") from None

    chunks = read()
    return next(chunks)
