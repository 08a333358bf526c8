"""Tables as data sets: which columns are inputs, image paths or labels, and what their rows hold."""

import csv
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from continual_jax.data.cells import CATEGORY, NUMBER, OPEN, as_number, as_text, is_gap
from continual_jax.data.columns import HEAD, Columns, FileRows, Rows, column_kind, name_key
from continual_jax.data.dataset import Dataset, hold_out_files, naming
from continual_jax.data.folders import IMAGE_SUFFIXES, open_images
from continual_jax.data.images import Images, Shape
from continual_jax.data.labels import LabelColumn
from continual_jax.data.sheets import Chunk, open_sheet
from continual_jax.data.tasks import NONE, USUAL_NAME, warn_unused
from continual_jax.limits import MAX_TABLE_CELLS, check_limit

_ADVICE = "name the column in stream.categories or stream.ignore"
_ID_NAME = re.compile(r"(?i:unnamed: 0|index|(.*[ _.-])?id)|.*[a-z]I[dD]")
# With fewer rows, a column of categories may have no repeats.
_FEWEST_TO_SEE_IDS = 100
_TEST_SPLITS = ("test", "val", "valid", "validation")


class TableOptions(NamedTuple):
    """How to read a table.

    Attributes:
      label, categories, ignore: as in `StreamConfig`.
      columns: those of the model that the table is for. They are matched by name.
      text_labels: whether that model's labels are text, so that `1` must be too.
    """

    label: str = ""
    categories: str = ""
    ignore: str = ""
    columns: Columns | None = None
    text_labels: bool = False


def load_table(
    path: epath.Path,
    seed: int,
    holdout: float,
    shape: Shape | None,
    options: TableOptions,
    task_ids: str = "",
) -> Dataset:
    """Holds the whole table, at eight bytes a cell. Without a `split` column it gets a hold-out."""
    with naming(path):
        table = _Table(path, shape, options, task_column="" if task_ids == NONE else task_ids)
        cells = table.sheet.num_rows * len(table.inputs)
        check_limit(cells, MAX_TABLE_CELLS, "cells", "split the file, and add each part with --model")
        inputs, labels, splits, ids = zip(*table.read(), strict=True)
        y, split = table.label_column.labels(np.concatenate(labels)), np.concatenate(splits)
        if table.columns:
            x: Images | FileRows = _identified(np.concatenate(inputs), table.columns)
        else:
            x = open_images(list(itertools.chain(*inputs)), shape)
        if not (train := split == 0).any():
            raise ValueError("its split column marks no row as train")
        tasks = None if table.task is None else np.concatenate(ids)
        if not task_ids and table.like_tasks:
            name = table.like_tasks[0]
            warn_unused(
                f"The column {name!r} does not define the tasks. If it should, give --task_ids={name!r}."
            )
        if train.all():
            return hold_out_files(x, y, holdout, seed, tasks)
        return Dataset.from_rows(x, y, tasks, train, split == split[~train].min())


def table_chunks(
    path: epath.Path, shape: Shape | None, options: TableOptions
) -> Iterator[tuple[Rows | Images, np.ndarray]]:
    """The training rows and their labels in file order. Only one chunk is in memory."""
    with naming(path):
        table = _Table(path, shape, options)
        for x, labels, split, _ in table.read():
            if not table.columns:
                x = open_images(x, shape)
                shape = x.image_shape
            if (train := split == 0).any():
                yield x[train], table.label_column.labels(labels[train])


def unlabelled_chunks(
    path: epath.Path, shape: Shape, columns: Columns | None
) -> Iterator[tuple[list, Rows | Images]]:
    """A model's inputs in file order, each with its image's path or its number from 0."""
    with naming(path):
        table, count = _Table(path, shape, TableOptions(columns=columns), labelled=False), 0
        for x in map(table.inputs_of, table.chunks):
            if table.columns:
                yield list(range(count, count := count + len(x))), x
            else:
                yield list(map(str, x)), open_images(x, shape)


class _Table:
    """An open table. Its first rows decide each column's role. `columns` is None if it lists images."""

    def __init__(
        self,
        path: epath.Path,
        shape: Shape | None,
        options: TableOptions,
        labelled: bool = True,
        task_column: str = "",
    ):
        self.folder, self.sheet = path.parent, open_sheet(path)
        self.names, self.decimal, known = self.sheet.names, self.sheet.decimal or ".", options.columns
        if (first := next(self.sheet.chunks, None)) is None:
            raise ValueError("it has a header but no rows")
        self.chunks = itertools.chain([first], self.sheet.chunks)
        self.head = [first.cells(i, HEAD) for i in range(len(self.names))]
        known = known if known and known.named else None
        if self.sheet.decimal and options.label not in self.names and not known:
            self._require_header()
        self.kinds = [column_kind(cells) for cells in self.head]
        declared = self._find_all(_listed(options.categories))
        for i in (*declared, *self._find_all(self.sheet.categories)):
            self.kinds[i] = CATEGORY

        ignored = self._find_all(_listed(options.ignore))
        self.split = next((i for i in range(len(self.names)) if self._is_split(i) and i not in ignored), None)
        self.task = self._find(task_column) if task_column else None
        taken = (*ignored, self.split, self.task)
        free = [i for i in range(len(self.names)) if i not in taken and not self._is_blank(i)]
        self.label = -1
        if labelled and free:
            name = options.label or (known.label if known else "")
            others = [i for i in free if not known or self.names[i] not in known.names]
            self.label = self._find(name) if name else (others or free)[-1]
            free = [i for i in free if i != self.label]
        self.like_tasks = [self.names[i] for i in free if re.fullmatch(USUAL_NAME, name_key(self.names[i]))]
        text = options.text_labels or self.label in declared or not self.sheet.decimal
        self.label_column = LabelColumn(self.names[self.label], text)

        self.columns: Columns | None = known
        if known:
            self.inputs = self._find_all(known.names)
            if self.label in self.inputs:
                raise ValueError(f"the label, {self.names[self.label]!r}, is one of the model's inputs")
            if self.task in self.inputs:
                raise ValueError(f"the column of task ids, {task_column!r}, is one of the model's inputs")
        elif images := [i for i in free if self._lists_images(i) and i not in declared]:
            if len(images) > 1:
                raise ValueError(f"{self._quoted(images)} all list images: name the others in stream.ignore")
            self.inputs = images
        else:
            self.inputs = [i for i in free if i in declared or not self._is_id(i)]
            self.columns = self._new_columns(shape, options.columns)

    def _new_columns(self, shape: Shape | None, unnamed: Columns | None) -> Columns:
        if shape and len(shape) > 1:
            raise ValueError("no column lists image files")
        if not self.inputs:
            raise ValueError(f"it has no inputs besides labels and ids: its columns are {self._quoted()}")
        if shape and shape != (len(self.inputs),):
            raise ValueError(
                f"the model's {shape[0]} inputs have no names, so they are taken in order, "
                f"but there are {len(self.inputs)}: {self._quoted(self.inputs)}"
            )
        self._find_all(names := tuple(self.names[i] for i in self.inputs))
        return unnamed or Columns(
            names,
            tuple(self.kinds[i] for i in self.inputs),
            label=self.names[self.label],
            left_out=tuple(n for i, n in enumerate(self.names) if i not in {*self.inputs, self.label}),
        )

    def _find(self, name: str) -> int:
        found = [i for i, other in enumerate(self.names) if other == name] or [
            i for i, other in enumerate(self.names) if name_key(other) == name_key(name)
        ]
        if not found:
            raise ValueError(f"it has no column {name!r}: its columns are {self._quoted()}")
        if len(found) > 1:
            raise ValueError(f"{len(found)} columns are named {name!r}: give each its own name")
        return found[0]

    def _find_all(self, names: Iterable[str]) -> list[int]:
        return [self._find(name) for name in names]

    def _quoted(self, columns: list[int] | None = None) -> str:
        names = [repr(self.names[i])[:40] for i in columns or range(len(self.names))]
        return ", ".join(names if len(names) <= 20 else [*names[:10], "…", *names[-10:]])

    def _require_header(self) -> None:
        numbered = [name for name in self.names[:-1] if name != "Unnamed: 0"]
        if len(numbered) > 1 and numbered == [str(i) for i in range(len(numbered))]:
            return  # pandas numbers columns that have no names.
        like_data = [
            as_number(name, self.decimal) is not None or name in cells
            for name, cells in zip(self.names, self.head, strict=True)
        ]
        if 2 * sum(like_data) > len(like_data):
            raise ValueError(
                f"it has no header, as its first row looks like data: {self._quoted()}. "
                "Add a row of column names, or if these are names, give the label's with --label"
            )

    def _is_blank(self, i: int) -> bool:
        return self.kinds[i] == OPEN and self.names[i].startswith("Unnamed: ")

    def _is_split(self, i: int) -> bool:
        return name_key(self.names[i]) == "split" and {*map(name_key, self.head[i])} <= {
            "train",
            *_TEST_SPLITS,
        }

    def _lists_images(self, i: int) -> bool:
        suffixes = tuple(IMAGE_SUFFIXES)
        return self.kinds[i] == CATEGORY and (
            2 * sum(name_key(cell).endswith(suffixes) for cell in self.head[i]) > len(self.head[i])
        )

    def _is_id(self, i: int) -> bool:
        """Such a column is noise at best, and gives the label away in a table that is sorted by it."""
        named, cells = bool(_ID_NAME.fullmatch(self.names[i])), self.head[i].tolist()
        if self.kinds[i] == NUMBER and not (named and all((as_number(c) or 0) % 1 == 0 for c in cells)):
            return False
        texts = {cell for cell in cells if isinstance(cell, str | int)}
        return (named or len(cells) >= _FEWEST_TO_SEE_IDS) and len(texts) > 0.95 * len(cells)

    def read(self) -> Iterator[tuple[Any, np.ndarray, np.ndarray, list[str]]]:
        """Each chunk's inputs, labels' numbers, splits (0 for train, 1 for test, 2 for val) and task ids."""
        for chunk in self.chunks:
            labels = self.label_column.add(chunk.cells(self.label), chunk.rows)
            yield self.inputs_of(chunk), labels, self._splits_of(chunk), self._tasks_of(chunk)

    def inputs_of(self, chunk: Chunk) -> Any:
        """`Rows`, or the paths of images."""
        if self.columns:
            cells = [
                chunk.numbers(i, self.decimal) if kind == NUMBER else chunk.cells(i)
                for i, kind in zip(self.inputs, self.columns.kinds, strict=True)
            ]
            return self.columns.encode(cells, chunk.rows.tolist(), _ADVICE, self.decimal)
        paths = [self.folder / str(cell).strip().replace("\\", "/") for cell in chunk.cells(self.inputs[0])]
        for row, path in zip(chunk.rows, paths, strict=True):
            if not path.exists() or path.is_dir():
                raise ValueError(
                    f"row {row}: there is no image {path}. Paths start from the table's folder. "
                    f"To learn from the other columns, name {self._quoted(self.inputs)} in stream.ignore"
                )
        return paths

    def _tasks_of(self, chunk: Chunk) -> list[str]:
        if self.task is None:
            return []
        cells = chunk.cells(self.task)
        ids = list(map(as_text, cells))
        for row, cell, text in zip(chunk.rows, cells, ids, strict=True):
            # Among words, NA may well be a task.
            if not text or (not isinstance(cell, str) and is_gap(cell)):
                raise ValueError(f"row {row} has no task id in the column {self.names[self.task]!r}")
        return ids

    def _splits_of(self, chunk: Chunk) -> np.ndarray:
        if self.split is None:
            return np.zeros(len(chunk.rows), np.int8)
        names, known = list(map(name_key, chunk.cells(self.split))), ("train", *_TEST_SPLITS)
        for row, name in zip(chunk.rows, names, strict=True):
            if name not in known:
                raise ValueError(f"row {row}: the split is {name!r}, not one of {', '.join(known)}")
        return np.array([min(known.index(name), 2) for name in names], np.int8)


def _listed(names: str) -> list[str]:
    return next(csv.reader([names], skipinitialspace=True))


def _identified(values: np.ndarray, columns: Columns) -> FileRows:
    """Hashes each row. A repeat's hash is of all the rows up to it, so it stays the same as a file grows."""
    values += 0.0  # -0 is 0, and there are many NaNs.
    values[np.isnan(values)] = np.nan
    hashes = np.frombuffer(b"".join(hashlib.sha256(row).digest()[:8] for row in values), "<u8")
    firsts = np.unique(hashes, return_index=True)[1]
    distinct = np.cumsum(hashes, dtype="<u8")
    distinct[firsts] = hashes[firsts]
    return FileRows(values, columns, np.arange(len(values)), distinct.view(np.uint8).reshape(-1, 8))
