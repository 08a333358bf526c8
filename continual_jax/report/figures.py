"""The report's figures."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from continual_jax.report.runs import Run
from continual_jax.run.scalars import Event

Groups = dict[str, list[Run]]
_EVENT_STYLES = {"new": ("C2", ":"), "changed": ("C3", "-"), "returned": ("C4", "--")}


def _axes(x: str = "", y: str = "", size: tuple[float, float] = (5.2, 3.8)) -> tuple[Figure, Axes]:
    figure = Figure(size, layout="constrained")
    return figure, figure.add_subplot(xlabel=x, ylabel=y)


def _legend(figure: Figure, handles: list, labels: list[str], columns: int) -> None:
    # Labels are passed explicitly, because Matplotlib hides one that starts with an underscore.
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, fontsize=8, frameon=False)


def _heat_map(
    percent: np.ndarray, x: str, y: str, columns: list | None = None, rows: list | None = None
) -> Figure:
    figure, axes = _axes(x, y)
    height, width = percent.shape
    extent = 0.5, width + 0.5, height + 0.5, 0.5
    image = axes.imshow(
        percent,
        cmap="Blues",
        aspect="auto",
        extent=extent,
        vmin=None if rows else 0,
        vmax=None if rows else 100,
    )
    figure.colorbar(image, label="%")
    for axis, names in [(axes.xaxis, columns), (axes.yaxis, rows)]:
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if names:
            axis.set_ticks(range(1, len(names) + 1), map(str, names))
    if max(height, width) <= 10:
        for i, j in np.argwhere(np.isfinite(percent)):
            colour = "white" if np.asarray(image.norm(percent))[i, j] > 0.6 else "black"
            axes.text(j + 1, i + 1, f"{percent[i, j]:.1f}", ha="center", va="center", size=7, color=colour)
    return figure


def accuracy_curves(groups: Groups) -> Figure:
    figure, axes = _axes("Tasks learned", "Accuracy on the tasks so far (%)", (6.4, 4 + len(groups) / 12))
    for i, runs in enumerate(groups.values()):
        curves = [np.ma.average(np.ma.masked_invalid(r.matrix), 1, r.results["test_sizes"]) for r in runs]
        curve = 100 * np.ma.stack(curves).mean(0).filled(np.nan)
        stages = np.flatnonzero(np.isfinite(curve))
        axes.plot(stages + 1, curve[stages], marker="os^v"[i // 10 % 4], markersize=4)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _legend(figure, list(axes.lines), list(groups), 2)
    return figure


def rolling_accuracy(run: Run) -> Figure:
    rolling, events = run.results["rolling"], run.results["events"]
    figure, axes = _axes("Samples seen", f"Accuracy on the last {rolling['window']:,} (%)", (9, 3.8))
    positions, percent = rolling["positions"], 100 * np.array(rolling["accuracy"])
    repeat = 100 * run.results["repeat_accuracy"]
    drawn = {
        "rolling accuracy": axes.plot(positions, percent, marker="o" * (len(positions) == 1), zorder=3)[0],
        "repeat the last label, overall": axes.axhline(repeat, color="grey", linestyle="-.", linewidth=1),
    }
    for kind, (colour, style) in _EVENT_STYLES.items():
        marks = [event["position"] for event in events if event["kind"] == kind]
        for position in marks:
            drawn[f"{kind} ({len(marks)})"] = axes.axvline(
                position, color=colour, linestyle=style, linewidth=1
            )
    axes.set_xlim(left=0)
    _legend(figure, list(drawn.values()), list(drawn), 5)
    return figure


def accuracy_matrix(run: Run) -> Figure:
    return _heat_map(100 * run.matrix, "Tested on task", "After stage")


def routing(run: Run) -> Figure:
    counts = np.array(run.results["routing"])
    return _heat_map(
        100 * counts / np.maximum(counts.sum(1, keepdims=True), 1), "Component that answered", "True task"
    )


def settings_grid(runs: list[Run], rows: str, columns: str) -> Figure:
    values = [
        sorted({run.results["config"][key] for run in runs}, key=lambda v: (v is None, v))
        for key in (rows, columns)
    ]
    totals, counts = np.zeros((2, *map(len, values)))
    for run in runs:
        cell = values[0].index(run.results["config"][rows]), values[1].index(run.results["config"][columns])
        totals[cell] += 100 * run.results["accuracy"]
        counts[cell] += 1
    return _heat_map(totals / np.where(counts, counts, np.nan), columns, rows, values[1], values[0])


def embedding(points: np.ndarray, labels: np.ndarray) -> Figure:
    points = PCA(min(50, *points.shape), random_state=0).fit_transform(points)
    start = np.random.default_rng(0).normal(0, 1e-4, (len(points), 2))
    plane = TSNE(perplexity=min(30, len(points) / 4), init=start, random_state=0).fit_transform(points)
    figure, axes = _axes()
    classes = np.unique(labels)
    for i, label in enumerate(classes):
        axes.scatter(plane[labels == label, 0], plane[labels == label, 1], s=8, marker="os^v"[i // 10 % 4])
    axes.set(xticks=[], yticks=[])
    if len(classes) <= 20:
        _legend(figure, list(axes.collections), [str(label)[:24] for label in classes], 5)
    return figure


def expansion(run: Run, events: list[Event]) -> Figure:
    figure = Figure((5.2, 3.8), layout="constrained")
    upper, lower = figure.subplots(2, sharex=True)
    for axes, key in [(upper, "discrepancy"), (lower, "components")]:
        points = np.array([(event["samples"], event[key]) for event in events if key in event])
        axes.step(*points.T, where="post", linewidth=1)
        axes.set_ylabel(key.capitalize())
        for boundary in run.boundaries[:-1]:
            axes.axvline(boundary, color="grey", linestyle=":", linewidth=1)
    upper.axhline(run.results["config"]["threshold"], color="C3", linestyle="--", linewidth=1)
    lower.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    lower.set(xlabel="Samples seen", ylabel="Frozen components")
    return figure


def risks(curves: dict[str, list[Event]], target: str, with_source: bool) -> Figure:
    """Each run's risk on the `visited` or the `test` samples, as in the ODDL paper's Fig. 2a and 2b."""
    figure, axes = _axes("Samples seen", "Risk (zero-one)", (6.4, 4.2))
    lines = {f"{target}_risk": ("target risk", "-"), f"{target}_routed_bound": ("bound", ":")}
    lines |= {"source_risk": ("source risk", "--")} if with_source else {}
    labels = []
    for i, (title, events) in enumerate(curves.items()):
        for key, (name, style) in lines.items():
            points = np.array([(event["samples"], event[key]) for event in events if key in event])
            if len(points):
                axes.plot(*points.T, style, color=f"C{i}", linewidth=1.2)
                labels.append(f"{title}: {name}")
    _legend(figure, list(axes.lines), labels, 2)
    return figure


def generated(samples: np.ndarray, shape: tuple[int, ...] | None) -> Figure:
    """`samples` is `[K,n,D]`. They are drawn as images of `shape`, or else as rows of values."""
    figure, axes = _axes("", "Component")
    components, count, _ = samples.shape
    if shape:
        tiles = samples.reshape(components, count, *shape).swapaxes(1, 2)
        picture = tiles.reshape(components * shape[0], count * shape[1], shape[2])[
            ..., : 3 if shape[2] == 3 else 1
        ]
    else:
        picture = samples.reshape(components * count, -1)
    axes.imshow(
        picture,
        cmap="gray",
        extent=(0, count, components + 0.5, 0.5),
        aspect=shape[0] / shape[1] if shape else "auto",
    )
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xticks([])
    return figure


def costs(groups: Groups) -> Figure:
    figure = Figure((6.4, 1.2 + len(groups) / 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, key, unit, label in zip(
        panels, ("seconds", "model_bytes"), (1, 1e6), ("Seconds", "Model (MB)"), strict=True
    ):
        axes.barh(
            range(len(groups)), [np.mean([r.results[key] for r in runs]) / unit for runs in groups.values()]
        )
        axes.set_xlabel(label)
    panels[0].set_yticks(range(len(groups)), list(groups), size=8)
    panels[0].invert_yaxis()
    return figure
