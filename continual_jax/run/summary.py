"""Tables of means and deviations over seeds, which a sweep prints and a report writes."""

from typing import Any, NamedTuple

import numpy as np

Results = dict[str, Any]


class Column(NamedTuple):
    """A figure in the results, and how it is shown."""

    key: str
    title: str
    scale: float = 100
    digits: int = 2

    def statistics(self, runs: list[Results]) -> tuple[float | None, float | None]:
        """The mean, if every run has the figure, and the sample standard deviation, if there are several."""
        values: list = [run.get(self.key) for run in runs]
        if None in values:
            return None, None
        return float(np.mean(values)), float(np.std(values, ddof=1)) if len(runs) > 1 else None

    def text(self, runs: list[Results]) -> str:
        shown = [value for value in self.statistics(runs) if value is not None]
        if shown[1:] == [0] and self.scale != 100:  # A count or a size that no seed changes.
            del shown[1]
        return " ± ".join(f"{self.scale * value:z,.{self.digits}f}" for value in shown)


class Table(NamedTuple):
    name: str
    note: str
    columns: list[Column]
    #: Each row's title, and its runs.
    groups: dict[str, list[Results]]

    @property
    def header(self) -> list[str]:
        return ["Method", "Runs", *(column.title for column in self.columns)]

    @property
    def rows(self) -> list[list[str]]:
        return [
            [title, str(len(runs)), *(column.text(runs) for column in self.columns)]
            for title, runs in self.groups.items()
        ]


_ACCURACY = Column("accuracy", "Accuracy %")
_COSTS = [
    Column("num_components", "Components", 1, 1),
    Column("seconds", "Seconds", 1, 1),
    Column("model_bytes", "Model MB", 1e-6),
]


def has_routing(results: Results) -> bool:
    """With one component, grouping tells the model nothing, and grouped accuracy is plain accuracy."""
    return results["num_components"] > 1


def task_tables(groups: dict[str, list[Results]]) -> list[Table]:
    """For runs on a stream of tasks."""
    routed = {title: runs for title, runs in groups.items() if any(map(has_routing, runs))}
    figures = [
        _ACCURACY,
        Column("average_incremental_accuracy", "Incremental %"),
        Column("anytime_accuracy", "Anytime %"),
        Column("forgetting", "Forgetting %"),
        Column("backward_transfer", "BWT %"),
        Column("within_task_accuracy", "Within task %"),
    ]
    return _filled(
        Table(
            "accuracy",
            "Accuracy is final, per sample and with no task id. Incremental is its mean over the stages, and "
            "anytime over the samples. BWT is backward transfer. Within task gives the true task.",
            figures,
            groups,
        ),
        Table(
            "grouped",
            "Grouped lets a task's test samples pick one component together, as the papers do. "
            "Only methods with several components have it, so do not set it against the others.",
            [_ACCURACY, Column("grouped_accuracy", "Grouped %")],
            routed,
        ),
        Table(
            "costs",
            "Seconds are for the whole run, with compiling and evaluation.",
            [*_COSTS, Column("test_samples", "Test samples", 1, 0)],
            groups,
        ),
    )


def stream_tables(groups: dict[str, list[Results]]) -> list[Table]:
    """For test-then-train runs."""
    figures = [
        Column("samples", "Samples", 1, 0),
        Column("accuracy", "Test then train %"),
        Column("repeat_accuracy", "Repeat the last label %"),
    ]
    note = "Each sample is predicted and then learned, in the data's own order."
    return _filled(Table("streams", note, figures + _COSTS, groups))


def _filled(*tables: Table) -> list[Table]:
    """Without the columns that no row has a figure for, and the tables that are then empty."""
    trimmed = (
        table._replace(columns=[c for c in table.columns if any(map(c.text, table.groups.values()))])
        for table in tables
    )
    return [table for table in trimmed if table.columns]
