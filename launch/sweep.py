"""Runs methods over seeds and a grid of settings, and prints mean ± deviation. It skips finished runs.

continual-sweep --method=gkde,oddl,slda --seeds=0,1,2 --grid=stream.num_tasks=2,5
"""

import functools
import sys
from collections import defaultdict

from absl import flags
from etils import epath
from rich.console import Console
from rich.table import Table
from rich.text import Text

from continual_jax.data import load_for_run
from continual_jax.method import Method
from continual_jax.run.summary import task_tables
from continual_jax.run.sweep import ORDER_SETTINGS, Point, grid_points, parse_grid
from continual_jax.settings import fields
from continual_jax.storage.store import Store
from continual_launch.methods import OWN, find_method
from continual_launch.training import configure, given_settings, run_methods, settings_of, train

FLAGS = flags.FLAGS
flags.DEFINE_list("method", ["gkde"], f"Comma-separated: gkde, oddl, a baseline, or {OWN}.")
flags.DEFINE_string("seeds", "0,1,2", "The seeds of each point. They also shuffle the classes.")
flags.DEFINE_multi_string("grid", [], "NAME=VALUE,VALUE for one axis. Repeat it for more.")

_Plan = list[tuple[type[Method], Point]]


def _methods() -> list[type[Method]]:
    if not FLAGS.method:
        raise ValueError("--method names no method")
    return list(dict.fromkeys(map(find_method, FLAGS.method)))


def _axes() -> list[str]:
    return [f"seed={FLAGS.seeds if FLAGS.seed is None else FLAGS.seed}", *FLAGS.grid]


def _plan(methods: list[type[Method]], folder: epath.Path) -> _Plan:
    """Checks every run's config before any starts. A preset or a setting goes to the methods that have it."""
    owners = [method for method in methods if FLAGS.preset in method.config_type.kinds()] or methods
    presets = {method: FLAGS.preset if method in owners else "default" for method in methods}
    kinds = {
        method: method.config_type.kinds().get(presets[method], method.config_type) for method in methods
    }
    names = {method: {name for name, _ in fields(kind)} for method, kind in kinds.items()}
    # The others follow the preset's stream, so that all are compared on the same one.
    recipe = kinds[owners[0]].PRESETS.get(FLAGS.preset, {})
    stream = {name: value for name, value in recipe.items() if name.startswith("stream.")}
    plan = []
    for method in methods:
        foreign = set().union(*names.values()) - names[method]
        grid = parse_grid(_axes(), settings_of(*methods, method))
        points = grid_points(
            method.name,
            functools.partial(
                configure,
                method,
                defaults=None if method in owners else stream,
                preset=presets[method],
                without=foreign,
            ),
            {name: values for name, values in grid.items() if name not in foreign},
            folder / method.name if len(methods) > 1 else folder,
        )
        plan += [(method, point) for point in points]
    first, *others = ({point.config.stream for kind, point in plan if kind is method} for method in methods)
    if any(streams != first for streams in others):
        raise ValueError(f"preset={FLAGS.preset} gives these methods different streams: set --num_tasks")
    return plan


def _varies_order(method: type[Method], points: list[Point]) -> bool:
    """Whether the seed should shuffle the classes. The flags, the data's ids or earlier runs may fix them."""
    given = given_settings(method) | parse_grid(FLAGS.grid, settings_of(*_methods()))
    points = [point for point in points if point.has_class_order]
    if not points or ORDER_SETTINGS & given.keys():
        return False
    manifest = Store(FLAGS.model).manifest() if FLAGS.model else None
    if len(load_for_run(FLAGS.dataset, points[0].config, manifest).task_train):
        return False
    if sorted_run := next((point.workdir for point in points if point.began_sorted), None):
        print(f"The classes stay sorted, as in {sorted_run}. A new workdir shuffles them.", file=sys.stderr)
    return not sorted_run


def main(methods: list[type[Method]]) -> None:
    folder = epath.Path(FLAGS.workdir or f"runs/{'-'.join(FLAGS.method)}-sweep")
    plan, groups = _plan(methods, folder), defaultdict(list)
    varies = _varies_order(methods[0], [point for _, point in plan])
    for method, point in plan:
        config = point.with_seeded_order().config if varies else point.config
        groups[point.title].append(train(method, config, point.workdir))
    console = Console(width=None if Console().is_terminal else 200)
    for summary in task_tables(groups):
        table = Table(*summary.header)
        for row in summary.rows:
            table.add_row(*map(Text, row))
        console.print(table)
    print(f"Saved in {folder}")


def run() -> None:
    run_methods(_methods, __doc__, main)


if __name__ == "__main__":
    run()
