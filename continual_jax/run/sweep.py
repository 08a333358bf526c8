"""Runs over a grid of settings and seeds."""

import dataclasses
import itertools
import urllib.parse
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from etils import epath

from continual_jax.settings import Config, parse

FIGURES = ("accuracy", "grouped_accuracy", "within_task_accuracy", "forgetting", "num_components", "seconds")


def parse_grid(axes: Iterable[str], known: dict[str, dataclasses.Field]) -> dict[str, list[Any]]:
    """Reads axes such as `"bandwidth=0.1,0.5"`, given the method's settings."""
    grid = {}
    for axis in axes:
        name, equals, values = axis.partition("=")
        name = name.strip().removeprefix("config.")
        if not equals or name not in known:
            raise ValueError(
                f"a grid axis looks like SETTING=VALUE,VALUE, and --settings lists them: got {axis!r}"
            )
        grid[name] = [parse(name, known[name], text.strip()) for text in values.split(",")]
    return grid


def sweep(
    configure: Callable[[dict[str, Any]], Config],
    grid: dict[str, list[Any]],
    folder: epath.PathLike,
    run: Callable[[Config, epath.Path], dict[str, Any]],
) -> dict[str, dict[str, tuple[float, float]]]:
    """Runs every point of the grid in its own subfolder. `run` must return at once if that has finished.

    Returns:
      For each point, apart from its seed, each figure's mean and sample standard deviation.
    """
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    configs = [configure(point) for point in points]  # Checks all before any runs.
    groups = defaultdict(list)
    for point, config in zip(points, configs, strict=True):
        name = "_".join(f"{key}={urllib.parse.quote(str(value), safe='')}" for key, value in point.items())
        title = " ".join(f"{key}={value}" for key, value in point.items() if key != "seed")
        groups[title].append(run(config, epath.Path(folder) / name))
    return {
        title: {
            key: mean_and_deviation([r[key] for r in runs])
            for key in FIGURES
            if all(r[key] is not None for r in runs)
        }
        for title, runs in groups.items()
    }


def mean_and_deviation(values: list[float]) -> tuple[float, float]:
    return float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else 0.0


def format_figure(key: str, mean: float, deviation: float) -> str:
    """Fractions are shown as percentages."""
    scale, digits = (1, 1) if key in ("num_components", "seconds") else (100, 2)
    return f"{scale * mean:.{digits}f} ± {scale * deviation:.{digits}f}"
