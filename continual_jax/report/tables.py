"""The report's tables as CSV and LaTeX."""

import csv
import io
from collections.abc import Iterable, Sequence

from etils import epath
from tabulate import tabulate

from continual_jax.report.runs import Groups
from continual_jax.run.predictions import spreadsheet_safe
from continual_jax.run.summary import Table
from continual_jax.storage.files import write_text


def write_table(table: Table, folder: epath.Path) -> None:
    """The LaTeX is as the page shows it. The CSV has the results' own units, unrounded."""
    alignment = ["left"] + ["right"] * (len(table.header) - 1)
    latex = tabulate(table.rows, table.header, "latex_booktabs", disable_numparse=True, colalign=alignment)
    write_text(folder / f"{table.name}.tex", latex + "\n")
    header = [f"{column.key}_{statistic}" for column in table.columns for statistic in ("mean", "std")]
    rows = (
        [title, len(runs), *(value for column in table.columns for value in column.statistics(runs))]
        for title, runs in table.groups.items()
    )
    _write_csv(folder / f"{table.name}.csv", ["method", "runs", *header], rows)


def write_runs(groups: Iterable[Groups], tables: list[Table], folder: epath.Path) -> None:
    """A row a run, for one's own statistics."""
    keys = list(dict.fromkeys(c.key for table in tables if table.name != "grouped" for c in table.columns))
    rows = (
        [title, str(run.folder), run.results["dataset"], *run.seeds, *map(run.results.get, keys)]
        for group in groups
        for title, runs in group.items()
        for run in runs
    )
    _write_csv(folder / "runs.csv", ["method", "workdir", "dataset", "seed", "order_seed", *keys], rows)


def _write_csv(path: epath.Path, header: list[str], rows: Iterable[Sequence]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *(map(spreadsheet_safe, row) for row in rows)])
    write_text(path, "\ufeff" + text.getvalue())
