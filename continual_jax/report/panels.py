"""Which figures a report has, with their names and captions."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from continual_jax.report import figures
from continual_jax.report.inspection import Inspection
from continual_jax.report.runs import SEEDS, Groups, Run, dataset_names
from continual_jax.run.scalars import read_scalars
from continual_jax.run.summary import has_routing

# A large grid shows its best few settings in detail.
_MAX_DETAILED = 8
_BANDS = "A band is one standard deviation over seeds."


class Panel(NamedTuple):
    """It has a figure, unless the caption says why not. The figure's files are called after `name`."""

    name: str
    caption: str
    figure: Figure | None


def best(groups: Groups) -> Groups:
    def accuracy(title: str) -> float:
        return float(np.mean([run.results["accuracy"] or 0 for run in groups[title]]))

    titles = sorted(groups, key=accuracy, reverse=True)[:_MAX_DETAILED]
    return {title: runs for title, runs in groups.items() if title in titles}


def rolling(title: str, runs: list[Run]) -> Iterator[Panel]:
    caption = (
        "Rolling accuracy. Upright lines are events: new classes, a changed meaning, or one that returned."
    )
    yield Panel(f"{title} rolling", f"{caption} {_BANDS}", figures.rolling_accuracy(runs))


def overview(groups: Groups) -> Iterator[Panel]:
    tested = {title: runs for title, runs in groups.items() if np.isfinite(runs[0].matrix).any()}
    datasets = dataset_names(itertools.chain(*tested.values()))
    for dataset, name in datasets.items():
        own = {title: runs for title, runs in tested.items() if runs[0].results["dataset"] == dataset}
        yield from _comparisons(own, name, name if len(datasets) > 1 else "")
    yield Panel("costs", "Time for the whole run, and the size of the model.", figures.costs(groups))
    tracked = best({title: runs for title, runs in groups.items() if runs[0].settings.get("track_risks")})
    if curves := {title: [read_scalars(run.folder) for run in runs] for title, runs in tracked.items()}:
        caption = "Risk on the training samples visited so far, and on the memory (the ODDL paper's Fig. 2a)."
        yield Panel("risk-visited", caption, figures.risks(curves, "visited", with_source=True))
        if tested:
            caption = "Risk on the test samples of all tasks (its Fig. 2b)."
            yield Panel("risk-test", caption, figures.risks(curves, "test", with_source=False))


def _comparisons(groups: Groups, dataset: str, suffix: str) -> Iterator[Panel]:
    """Of runs on one data set."""
    caption = f"Accuracy on {dataset} as tasks arrive, one sample at a time. {_BANDS}"
    yield Panel(f"accuracy {suffix}", caption, figures.accuracy_curves(groups))
    if any(runs[0].settings["stream.evaluate_every"] for runs in groups.values()):
        caption = f"Accuracy on {dataset} as samples arrive. {_BANDS}"
        yield Panel(f"anytime {suffix}", caption, figures.accuracy_curves(groups, by_samples=True))
    runs = [run for run in itertools.chain(*groups.values()) if run.results["accuracy"] is not None]
    for method in dict.fromkeys(run.results["method"] for run in runs):
        members = [run for run in runs if run.results["method"] == method]
        configs = [run.results["config"] for run in members]
        varying = [key for key in configs[0] if key not in SEEDS and len({c.get(key) for c in configs}) > 1]
        if len(varying) == 2 and all(config.keys() == configs[0].keys() for config in configs):
            caption = f"Accuracy of {method} on {dataset} over the grid."
            yield Panel(f"grid {method} {suffix}", caption, figures.settings_grid(members, *varying))


def details(title: str, run: Run, inspection: Inspection) -> Iterator[Panel]:
    for kind, caption, figure in _details(run, inspection):
        yield Panel(f"{title} seed{run.settings['seed']} {kind}", caption, figure)


def _details(run: Run, inspection: Inspection) -> Iterator[Panel]:
    if np.isfinite(run.matrix).any():
        yield Panel("matrix", "The accuracy matrix.", figures.accuracy_matrix(run))
        if has_routing(run.results):
            yield Panel("routing", "Where each task's test samples were routed.", figures.routing(run))
    events = read_scalars(run.folder)
    if any("discrepancy" in event for event in events):
        caption = "The discrepancy against λ (dashed), and growth against the true boundaries (dotted)."
        yield Panel("expansion", caption, figures.expansion(run, events))
    if inspection.generated:
        yield Panel("samples", "Samples from each component's VAE.", figures.generated(*inspection.generated))
    if inspection.embedded:
        caption = f"t-SNE of test samples' embeddings, for {len(set(inspection.embedded[1]))} classes."
        yield Panel("embedding", caption, figures.embedding(*inspection.embedded))
    else:
        yield Panel("embedding", f"No t-SNE: {inspection.problem}", None)
