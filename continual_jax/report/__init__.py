"""One self-contained HTML page about some runs."""

import base64
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jinja2
import matplotlib
import numpy as np
from etils import epath
from matplotlib.figure import Figure

from continual_jax.method import Method
from continual_jax.report import figures
from continual_jax.report.runs import Run, embed_test_samples, find_runs, group_runs
from continual_jax.run.scalars import read_scalars
from continual_jax.run.sweep import FIGURES, format_figure, mean_and_deviation
from continual_jax.storage.files import write_text
from continual_jax.storage.models import load_model
from continual_jax.storage.store import Store

# A large grid shows its best few settings in detail.
_MAX_DETAILED = 8
_STREAM_FIGURES = ("accuracy", "repeat_accuracy", "num_components", "seconds")

#: A file name, a caption, and a figure unless the caption says why there is none.
_Panel = tuple[str, str, Figure | None]


def write_report(
    folders: Iterable[epath.PathLike], output: epath.PathLike, methods: list[type[Method]]
) -> None:
    """Writes the page, and the same figures as PNG files in the folder `OUTPUT_figures`."""
    output = epath.Path(output)
    if output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"the output must be an .html file, got {output}")
    found = find_runs(folders)
    groups, streams = (group_runs([run for run in found if run.streamed == kind]) for kind in (False, True))
    image_folder = output.parent / f"{output.stem}_figures"
    image_folder.mkdir(parents=True, exist_ok=True)

    def render(prefix: str, panels: Iterator[_Panel]) -> list[dict[str, str]]:
        rendered = []
        for name, caption, figure in panels:
            png = io.BytesIO()
            if figure is not None:
                figure.savefig(png, format="png", dpi=130, metadata={"Software": None})
                (image_folder / f"{prefix}{name}.png").write_bytes(png.getvalue())
            rendered.append({"caption": caption, "png": base64.b64encode(png.getvalue()).decode()})
        return rendered

    with matplotlib.rc_context({"text.parse_math": False}):  # A class may be named "$x$".
        overview = render("", _overview(groups)) if groups else []
        sections = [
            {"title": title, "run": run, "panels": render(f"run{i}-", _details(run, methods))}
            for i, (title, run) in enumerate(_best(groups), 1)
        ] + [
            {"title": f"{title}, test then train", "run": run, "panels": render(f"stream{i}-", _rolling(run))}
            for i, (title, run) in enumerate(_best(streams), 1)
        ]
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__name__, "."), autoescape=True)
    page = environment.get_template("page.html").render(
        rows=[
            _row(title, runs, sum(runs[0].results["test_sizes"]), FIGURES) for title, runs in groups.items()
        ],
        stream_rows=[
            _row(title, runs, runs[0].results["samples"], _STREAM_FIGURES) for title, runs in streams.items()
        ],
        overview=overview,
        sections=sections,
    )
    write_text(output, page)


def _best(groups: figures.Groups) -> list[tuple[str, Run]]:
    best = sorted(groups, key=lambda title: -(groups[title][0].results["accuracy"] or 0))[:_MAX_DETAILED]
    return [(title, runs[0]) for title, runs in groups.items() if title in best]


def _row(title: str, runs: list[Run], samples: int, keys: Iterable[str]) -> list[Any]:
    columns = {key: [run.results[key] for run in runs] for key in keys}
    cells = [
        "" if None in values else format_figure(key, *mean_and_deviation(values))
        for key, values in columns.items()
    ]
    cells = [cell.split(" ±")[0] for cell in cells] if len(runs) == 1 else cells
    return [title, len(runs), f"{samples:,}", *cells, f"{runs[0].results['model_bytes'] / 1e6:.2f}"]


def _rolling(run: Run) -> Iterator[_Panel]:
    caption = (
        "Rolling accuracy. Upright lines are events: new classes, a changed meaning, or one that returned."
    )
    yield "rolling", caption, figures.rolling_accuracy(run)


def _overview(groups: figures.Groups) -> Iterator[_Panel]:
    tested = {title: runs for title, runs in groups.items() if np.isfinite(runs[0].matrix).any()}
    if tested:
        yield "accuracy", "Accuracy as tasks arrive, one sample at a time.", figures.accuracy_curves(tested)
    yield "costs", "Time for the whole run, and the size of the model.", figures.costs(groups)
    tracked = [
        (title, runs[0]) for title, runs in groups.items() if runs[0].results["config"].get("track_risks")
    ]
    if curves := {title: read_scalars(run.folder) for title, run in tracked[:_MAX_DETAILED]}:
        caption = "Risk on the training samples visited so far, and on the memory (the ODDL paper's Fig. 2a)."
        yield "risk-visited", caption, figures.risks(curves, "visited", with_source=True)
        if tested:
            caption = "Risk on the test samples of all tasks (its Fig. 2b)."
            yield "risk-test", caption, figures.risks(curves, "test", with_source=False)
    runs = sorted(itertools.chain(*tested.values()), key=lambda run: run.results["method"])
    for method, group in itertools.groupby(runs, lambda run: run.results["method"]):
        members = list(group)
        configs = [run.results["config"] for run in members]
        varying = [key for key in configs[0] if "seed" not in key and len({c.get(key) for c in configs}) > 1]
        if len(varying) == 2 and all(config.keys() == configs[0].keys() for config in configs):
            yield (
                f"grid-{method}",
                f"Accuracy of {method} over the grid.",
                figures.settings_grid(members, *varying),
            )


def _details(run: Run, methods: list[type[Method]]) -> Iterator[_Panel]:
    if np.isfinite(run.matrix).any():
        yield "matrix", "The accuracy matrix.", figures.accuracy_matrix(run)
        if run.results["num_components"] > 1:
            yield "routing", "Where each task's test samples were routed.", figures.routing(run)
    events = read_scalars(run.folder)
    if any("discrepancy" in event for event in events):
        caption = "The discrepancy against λ (dashed), and growth against the true boundaries (dotted)."
        yield "expansion", caption, figures.expansion(run, events)
    try:
        model = load_model(Store(run.folder), methods)[0]
        if (samples := model.predictor[1].generate(10)) is not None:
            shape = model.backbone.shape if model.backbone.gives_pixels else None
            yield "samples", "Samples from each component's VAE.", figures.generated(samples, shape)
        yield (
            "embedding",
            "t-SNE of test samples' embeddings.",
            figures.embedding(*embed_test_samples(run, model)),
        )
    except (ValueError, OSError) as error:
        yield "embedding", f"No t-SNE: {error}", None
