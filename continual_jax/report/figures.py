"""The report's figures."""

import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from continual_jax.report.runs import Groups, Run
from continual_jax.run.metrics import accuracy_so_far
from continual_jax.run.scalars import Event

_LINE_INCHES = 0.2
_EVENT_STYLES = {"new": ("C2", ":"), "changed": ("C3", "-"), "returned": ("C4", "--")}


def _axes(x: str = "", y: str = "", size: tuple[float, float] = (5.2, 3.8)) -> tuple[Figure, Axes]:
    figure = Figure(size, layout="constrained")
    return figure, figure.add_subplot(xlabel=x, ylabel=y)


def _wrapped(labels: Iterable[str]) -> list[str]:
    return [textwrap.fill(label, 36) for label in labels]


def _legend(figure: Figure, handles: list, labels: list[str], columns: int) -> None:
    labels = _wrapped(labels)
    longest = max((len(line) for label in labels for line in label.splitlines()), default=0)
    # At this size of type, about 14 letters fit an inch.
    columns = int(np.clip(14 * figure.get_figwidth() // (longest + 8), 1, columns))
    lines = sum(label.count("\n") + 1 for label in labels)
    figure.set_figheight(figure.get_figheight() + _LINE_INCHES * lines / columns)
    # Labels are passed explicitly, because Matplotlib hides one that starts with an underscore.
    figure.legend(
        handles,
        labels,
        loc="outside lower center",
        ncols=columns,
        fontsize=10,
        frameon=False,
        markerscale=1.4,
    )


def _style(i: int) -> dict[str, Any]:
    """Neighbours differ in their markers too, for print without colour."""
    return {"color": f"C{i % 10}", "marker": "os^vD<>"[i % 7]}


def _band(axes: Axes, curves: Iterable[tuple[Any, Any]], scale: float = 100, **style: Any) -> Line2D:
    """The mean of some curves, and a band of one sample standard deviation, where all of them reach."""
    measured = [np.ma.compress_cols(np.ma.masked_invalid(np.array(curve, float))) for curve in curves]
    x = np.unique(np.concatenate([own_x for own_x, _ in measured]))
    y = scale * np.array([np.interp(x, at, own, np.nan, np.nan) for at, own in measured if len(at)])
    (line,) = axes.plot(x, y.mean(0), markersize=4, markevery=-(-len(x) // 25), **style)
    if len(y) > 1:
        mean, deviation = y.mean(0), y.std(0, ddof=1)
        axes.fill_between(
            x, mean - deviation, mean + deviation, color=line.get_color(), alpha=0.18, linewidth=0
        )
    return line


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
            axes.text(
                j + 1,
                i + 1,
                f"{percent[i, j]:.1f}",
                ha="center",
                va="center",
                size=10 if width <= 6 else 8,
                color=colour,
            )
    return figure


def accuracy_curves(groups: Groups, by_samples: bool = False) -> Figure:
    """The accuracy after each stage, or at each test against the samples seen."""

    def curve(run: Run) -> tuple[Any, Any]:
        if by_samples:
            return run.results["accuracy_curve"]["samples"], run.results["accuracy_curve"]["accuracy"]
        return np.arange(len(run.matrix)) + 1, accuracy_so_far(run.matrix, run.results["test_sizes"])

    x = "Samples seen" if by_samples else "Tasks learned"
    figure, axes = _axes(x, "Accuracy on the tasks so far (%)", (6.4, 3.8))
    lines = [_band(axes, map(curve, runs), **_style(i)) for i, runs in enumerate(groups.values())]
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    _legend(figure, lines, list(groups), 3)
    return figure


def rolling_accuracy(runs: list[Run]) -> Figure:
    """The events are the first run's."""
    first, rolling = runs[0].results, [run.results["rolling"] for run in runs]
    events, curves = first["events"], [(own["positions"], own["accuracy"]) for own in rolling]
    figure, axes = _axes("Samples seen", f"Accuracy on the last {rolling[0]['window']:,} (%)", (9, 3.8))
    repeat = 100 * first["repeat_accuracy"]
    drawn = {
        "rolling accuracy": _band(axes, curves, marker="o" * (len(curves[0][0]) == 1), zorder=3),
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


def embedding(plane: np.ndarray, labels: np.ndarray) -> Figure:
    figure, axes = _axes()
    classes = np.unique(labels)
    for i, label in enumerate(classes):
        axes.plot(*plane[labels == label].T, linestyle="", markersize=3, **_style(i))
    axes.set(xticks=[], yticks=[])
    _legend(figure, list(axes.lines), [str(label)[:24] for label in classes], 7)
    return figure


def _logged(events: list[Event], key: str) -> tuple[list[float], list[float]]:
    found = [event for event in events if key in event]
    return [event["samples"] for event in found], [event[key] for event in found]


def expansion(run: Run, events: list[Event]) -> Figure:
    figure = Figure((5.2, 3.8), layout="constrained")
    upper, lower = figure.subplots(2, sharex=True)
    for axes, key in [(upper, "discrepancy"), (lower, "components")]:
        axes.step(*_logged(events, key), where="post", linewidth=1)
        axes.set_ylabel(key.capitalize())
        for boundary in run.boundaries[:-1]:
            axes.axvline(boundary, color="grey", linestyle=":", linewidth=1)
    upper.axhline(run.results["config"]["threshold"], color="C3", linestyle="--", linewidth=1)
    lower.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    lower.set(xlabel="Samples seen", ylabel="Frozen components")
    return figure


def risks(curves: dict[str, list[list[Event]]], target: str, with_source: bool) -> Figure:
    """Each group's risk on the `visited` or the `test` samples, as in the ODDL paper's Fig. 2a and 2b."""
    figure, axes = _axes("Samples seen", "Risk (zero-one)", (6.4, 3.8))
    lines = {f"{target}_risk": ("target risk", "-"), f"{target}_routed_bound": ("bound", ":")}
    lines |= {"source_risk": ("source risk", "--")} if with_source else {}
    labels = []
    for i, (title, logs) in enumerate(curves.items()):
        for key, (name, style) in lines.items():
            if any(key in event for event in logs[0]):
                _band(
                    axes,
                    (_logged(log, key) for log in logs),
                    1,
                    linestyle=style,
                    color=f"C{i}",
                    linewidth=1.2,
                )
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
    labels = _wrapped(groups)
    row = 0.1 + _LINE_INCHES * max(len(label.splitlines()) for label in labels)
    figure = Figure((6.4, 1.2 + row * len(groups)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, key, unit, label in zip(
        panels, ("seconds", "model_bytes"), (1, 1e6), ("Seconds", "Model (MB)"), strict=True
    ):
        means = [np.mean([r.results[key] for r in runs]) / unit for runs in groups.values()]
        axes.barh(range(len(groups)), means)
        axes.set_xlabel(label)
    panels[0].set_yticks(range(len(groups)), labels, size=10)
    panels[0].invert_yaxis()
    return figure
