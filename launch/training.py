"""The flags and the output that the training commands share."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from absl import flags
from etils import epath
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from continual_jax import experiment
from continual_jax.data.sheets import is_table
from continual_jax.data.tasks import NONE
from continual_jax.devices import join_hosts
from continual_jax.method import Method
from continual_jax.run.summary import has_routing
from continual_jax.run.sweep import ORDER_SETTINGS
from continual_jax.settings import BACKBONES, SCENARIOS, Config, fields, parse
from continual_jax.storage.models import saved_config
from continual_jax.storage.store import Store
from continual_launch.command import CACHE, run_command

FLAGS = flags.FLAGS
flags.DEFINE_string(
    "dataset", "digits", "digits, an .npz, a .csv or .parquet table, an image folder or a TFDS name."
)
flags.DEFINE_string("label", None, "A table's column of labels; the last if not given.")
flags.DEFINE_string("task_ids", None, "The column or the .npz array that gives your own tasks, or folders.")
flags.DEFINE_enum("scenario", None, SCENARIOS, "split if not given, or ordered for a table.")
flags.DEFINE_integer("num_tasks", None, "5 if not given.")
flags.DEFINE_enum("backbone", None, BACKBONES, "auto if not given.")
flags.DEFINE_string(
    "preset", "default", "paper follows the publication, and paper-cifar10 and so on a benchmark in it."
)
flags.DEFINE_integer("seed", None, "0 if not given.")
flags.DEFINE_string("workdir", None, "Gets the model and results.json; a folder under runs/ if not given.")
flags.DEFINE_string("model", None, "A saved model to add this data to. It brings its own settings.")
flags.DEFINE_string(
    "backbone_from", None, "A saved model whose fitted backbone a new one takes, for merging."
)
flags.DEFINE_string("cache_dir", f"{CACHE}/features", "Keeps pretrained features; empty for no cache.")
flags.DEFINE_float("checkpoint_seconds", None, "The least time between checkpoints.", lower_bound=0)
flags.DEFINE_bool("distributed", False, "Joins the hosts of a Slurm job, an MPI job or a TPU slice.")
flags.DEFINE_string("coordinator", None, "ADDRESS:PORT of host 0, to join hosts that have no such manager.")
flags.DEFINE_integer("num_hosts", None, "With --coordinator, the number of hosts.")
flags.DEFINE_integer("host_index", None, "With --coordinator, this host's number, from 0.")
flags.DEFINE_bool(
    "settings", False, "Lists what --config.NAME=VALUE can set, with this run's values, as a --flagfile."
)

_SHORTHANDS = {
    "label": "stream.label",
    "task_ids": "stream.task_ids",
    "scenario": "stream.scenario",
    "num_tasks": "stream.num_tasks",
    "backbone": "backbone.name",
    "seed": "seed",
}
_FIGURES = {
    "accuracy": "Accuracy, per sample",
    "average_incremental_accuracy": "Average incremental",
    "anytime_accuracy": "Anytime",
    "grouped_accuracy": "Grouped accuracy",
    "within_task_accuracy": "Within-task accuracy",
    "forgetting": "Forgetting",
    "backward_transfer": "Backward transfer",
}
_BY_CLASS = {*ORDER_SETTINGS, "stream.first_task", "stream.increment"}


def settings_of(*methods: type[Method]) -> dict[str, dataclasses.Field]:
    """The settings of all the methods' presets, so that one in the wrong preset can be refused by name."""
    kinds = (kind for method in methods for kind in method.config_type.kinds().values())
    return {name: field for kind in kinds for name, field in fields(kind)}


def run_training(
    method: Callable[[], type[Method]],
    usage: str | None,
    action: Callable[[type[Method]], None] | None = None,
    defaults: dict[str, Any] | None = None,
) -> None:
    """Runs a training command.

    Args:
      method: is called once the ordinary flags have been read.
      usage: the text that `--help` leads with.
      action: what to do. The default trains once and prints the results.
      defaults: the command's own, for `--settings`.
    """

    def act(methods: list[type[Method]]) -> None:
        if action:
            action(methods[0])
        else:
            print_results(train(methods[0], configure(methods[0]), FLAGS.workdir))

    run_methods(lambda: [method()], usage, act, defaults)


def run_methods(
    methods: Callable[[], list[type[Method]]],
    usage: str | None,
    action: Callable[[list[type[Method]]], None],
    defaults: dict[str, Any] | None = None,
) -> None:
    """`run_training` for a command that takes the settings of several methods."""

    def define_config(argv: list[str]) -> None:
        FLAGS(argv, known_only=True)
        for name, field in settings_of(*methods()).items():
            define = flags.DEFINE_bool if field.type is bool else flags.DEFINE_string
            define(f"config.{name}", None, field.metadata["description"])

    def main() -> None:
        hosts = FLAGS.coordinator, FLAGS.num_hosts, FLAGS.host_index
        if FLAGS.distributed or hosts != (None, None, None):
            join_hosts(*hosts)
        if not FLAGS.settings:
            action(methods())
        elif len(methods()) > 1:
            raise ValueError("--settings lists one method's settings: give only one")
        else:
            config = configure(methods()[0], defaults=defaults)
            print(f"--preset={config.preset}")
            for (name, field), value in zip(fields(type(config)), config.flat().values(), strict=True):
                print(f"# {field.metadata['description']}\n--config.{name}={value}")

    run_command(main, usage, define_config)


def given_settings(method: type[Method]) -> dict[str, Any]:
    """Those that the flags set."""
    values = {name: FLAGS[flag].value for flag, name in _SHORTHANDS.items() if FLAGS[flag].present}
    for name, field in settings_of(method).items():
        if (given := FLAGS[f"config.{name}"].value) is not None:
            values[name] = parse(name, field, str(given))
    return values


def configure(
    method: type[Method],
    point: dict[str, Any] | None = None,
    defaults: dict[str, Any] | None = None,
    preset: str | None = None,
    without: Collection[str] = (),
) -> Config:
    """The config of a preset or a saved model, then of the flags, and then of one `point` of a sweep.

    `preset` replaces the flag's, and `without` names settings that are meant for other methods.
    """
    preset, values = preset or FLAGS.preset, dict(defaults or {})
    if FLAGS.model:
        saved = saved_config(Store(FLAGS.model).manifest(), [method])[1]
        preset = preset if FLAGS["preset"].present else saved.preset
        if method.config_type.kinds().get(preset) is type(saved):
            values = {name: value for name, value in saved.flat().items() if not name.startswith("stream.")}
    values |= {name: value for name, value in given_settings(method).items() if name not in without}
    values |= point or {}
    by_task = _BY_CLASS & values.keys() or values.get("stream.task_ids", "") not in ("", NONE)
    if is_table(epath.Path(FLAGS.dataset)) and not by_task:
        values.setdefault("stream.scenario", "ordered")
    return method.config_type.create(preset, values)


@contextlib.contextmanager
def reporting(title: str) -> Iterator[dict[str, Any]]:
    """Shows a progress bar, and gives a run's `on_progress` and `on_note`."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task(title, total=None)
        yield {
            "on_progress": lambda done, total: progress.update(bar, completed=done, total=total),
            "on_note": lambda note: print(note, file=sys.stderr),
        }


def train(method: type[Method], config: Config, workdir: epath.PathLike | None) -> dict[str, Any]:
    """One run, with a progress bar."""
    with reporting(method.name) as callbacks:
        return experiment.run(
            method,
            config,
            FLAGS.dataset,
            workdir,
            start_from=FLAGS.model,
            backbone_from=FLAGS.backbone_from,
            cache_dir=FLAGS.cache_dir,
            checkpoint_seconds=FLAGS.checkpoint_seconds,
            **callbacks,
        )


def print_results(results: dict[str, Any]) -> None:
    tested, untested = (
        [label for label, _ in results.get("tested_classes", [])],
        results.get("untested_classes", []),
    )
    tasks, table = len(results["test_sizes"]) - 1, Table(results["method"], "", "")
    samples, classes = sum(results["test_sizes"]), len(tested) + len(untested)
    notes = {"accuracy": f"{samples:,} samples, of {len(tested)} of {classes} classes"}
    notes["forgetting"] = f"{results.get('forgetting_tasks', tasks)} of {tasks} earlier tasks"
    for key, title in _FIGURES.items():
        if key != "grouped_accuracy" or has_routing(results):
            value = results.get(key)
            table.add_row(title, *(["not measured"] if value is None else [f"{value:z.2%}", notes.get(key)]))
    table.add_row("Components", str(results["num_components"]))
    table.add_row("Seconds", f"{results['seconds']:.1f}")
    Console().print(table)
    if tested and untested:
        for title, labels in [("Tested", tested), ("Not tested", untested)]:
            print(f"{title}: {experiment.listed(labels)}")
    print(f"Saved in {results['workdir']}")
