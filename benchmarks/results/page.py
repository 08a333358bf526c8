"""The pages that the record fills."""

from collections.abc import Collection
from pathlib import Path

from benchmarks.pages import render
from benchmarks.results import (
    defaults,
    gkde_paper,
    oddl_paper,
    pretrained,
    serving,
    streams,
    training_paths,
    trust,
)
from benchmarks.results.cells import TOLERANCE
from benchmarks.results.lab import Lab

RECORD = Path(__file__).with_name("record.jsonl")
PAGES = "results", "measurements", "papers"
TABLES = {
    build.__name__: build
    for build in (
        defaults.long_stream,  # First, because a child process inherits its parent's peak memory.
        defaults.defaults,
        pretrained.pretrained,
        defaults.ablations,
        trust.probabilities,
        trust.novelty,
        trust.corrections,
        serving.serving,
        streams.streams,
        training_paths.training_paths,
        gkde_paper.gkde_accuracy,
        gkde_paper.gkde_fine_tuning,
        gkde_paper.gkde_grid,
        gkde_paper.gkde_anchors,
        gkde_paper.gkde_theory,
        oddl_paper.oddl_accuracy,
        oddl_paper.oddl_threshold,
        oddl_paper.oddl_memory,
        oddl_paper.oddl_selection,
        oddl_paper.oddl_risks,
        oddl_paper.avalanche,
    )
}


def write_pages(lab: Lab, only: Collection[str], folder: Path) -> None:
    """Makes the missing runs of the tables in `only`. The others show what is recorded."""
    lab.active = True
    for name in only:
        TABLES[name](lab)
    lab.active = False
    tables = {name: build(lab) for name, build in TABLES.items()}
    machines = sorted({f"{record['hardware']}, JAX {record['jax']}" for record in lab.used.values()})
    values = tables | {"machines": machines, "runs": list(lab.used.values()), "tolerance": TOLERANCE}
    for page in PAGES:
        render("results", page, folder / f"{page}.md", **values)
