"""Runs over a grid of settings and seeds."""

import dataclasses
import itertools
import urllib.parse
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from etils import epath

from continual_jax.settings import Config, parse
from continual_jax.storage.store import Store

#: The settings that give the classes' order.
ORDER_SETTINGS = {"stream.class_order", "stream.order_seed"}


class Point(NamedTuple):
    """One run of a sweep. Those that differ only in their seeds share a title."""

    title: str
    config: Config
    workdir: epath.Path

    @property
    def has_class_order(self) -> bool:
        return self.config.stream.scenario not in ("ordered", "permuted")

    @property
    def began_sorted(self) -> bool:
        """Whether the workdir holds a run that has no `order_seed`."""
        store = Store(self.workdir)
        return store.exists() and store.manifest()["config"].get("stream.order_seed") is None

    def with_seeded_order(self) -> "Point":
        if not self.has_class_order:
            return self
        stream = dataclasses.replace(self.config.stream, order_seed=self.config.seed)
        return self._replace(config=dataclasses.replace(self.config, stream=stream))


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
        grid[name] = list(dict.fromkeys(parse(name, known[name], text.strip()) for text in values.split(",")))
    return grid


def grid_points(
    name: str, configure: Callable[[dict[str, Any]], Config], grid: dict[str, list[Any]], folder: epath.Path
) -> list[Point]:
    """Every point of one method's grid, each with its own subfolder."""

    def point(values: dict[str, Any]) -> Point:
        workdir = "_".join(
            f"{key}={urllib.parse.quote(str(value), safe='')}" for key, value in values.items()
        )
        title = " ".join([name, *(f"{key}={value}" for key, value in values.items() if key != "seed")])
        return Point(title, configure(values), folder / workdir)

    return [point(dict(zip(grid, values, strict=True))) for values in itertools.product(*grid.values())]
