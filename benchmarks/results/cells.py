"""Records as table cells, and the verdict on a published figure."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from benchmarks.results.lab import Record, Run

MISSING, STALE = "not run", "†"
RUN_COLUMNS = ["Per sample", "Grouped", "Within task", "Components", "Seeds", "Seconds"]
#: How many points short of a published figure still counts as reaching it.
TOLERANCE = 1.0
_VERDICTS = {
    "accuracy": "reproduced",
    "grouped_accuracy": "reproduced only when grouped",
    "within_task_accuracy": "reproduced only within task",
}


class Claim(NamedTuple):
    """A published accuracy, the command that tests it, and our runs of that or of reduced forms."""

    title: str
    published: float
    run: Run
    full: list[Record]
    reduced: list[list[Record]]
    #: Whether the paper's figure can be read as a within-task one.
    within_task: bool = True

    @property
    def verdict(self) -> str:
        """A reduced run can support a figure, but cannot refute it."""
        for key, words in list(_VERDICTS.items())[: 2 + self.within_task]:
            for records in [self.full] if self.full else self.reduced:
                if records and 100 * mean(records, key) >= self.published - TOLERANCE:
                    return words if self.full else f"{words}, in a reduced run"
        if self.full:
            return "not reproduced"
        return "not run at full size; reduced runs fall short" if any(self.reduced) else MISSING


def mean(records: list[Record], key: str) -> float:
    return float(np.mean([record[key] for record in records]))


def number(records: Iterable[Record | None], key: str, form: str = ".1f", scale: float = 1) -> str:
    found = [record for record in records if record]
    mark = STALE * any(record.get("stale", False) for record in found)
    return format(scale * mean(found, key), form) + mark if found else MISSING


def percent(records: Iterable[Record | None], key: str = "accuracy") -> str:
    return number(records, key, scale=100)


def run_cells(records: list[Record]) -> list[str]:
    """The cells under `RUN_COLUMNS`. ± is the sample standard deviation over seeds."""
    if not records:
        return [MISSING] + [""] * (len(RUN_COLUMNS) - 1)
    accuracies = [percent(records, key) if key in records[0] else "" for key in _VERDICTS]
    if len(records) > 1:
        accuracies[0] += f" ± {100 * np.std([record['accuracy'] for record in records], ddof=1):.1f}"
    counts = [str(record.get("num_components", 1)) for record in records]
    components = ", ".join(counts if len(set(counts)) > 1 else counts[:1])
    return [*accuracies, components, str(len(records)), number(records, "seconds", ".0f")]


def table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * lines[0].count(" |") + "|", *lines[1:]])


def claims_table(claims: list[Claim]) -> str:
    rows = [[c.title, f"{c.published:g}", f"**{c.verdict}**", f"`{c.run.command}`"] for c in claims]
    return table(["Claim", "Published", "Verdict", "Full command"], rows)
