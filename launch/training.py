"""The flags and the output that the training commands share."""

import sys
from collections.abc import Callable
from typing import Any

from absl import flags
from etils import epath
from ml_collections import config_flags
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from continual_jax import experiment
from continual_jax.devices import join_hosts
from continual_jax.learner import Learner
from continual_jax.settings import BACKBONES, SCENARIOS, Config, walk
from continual_jax.store import Store
from continual_launch.command import CACHE, run_command

FLAGS = flags.FLAGS
flags.DEFINE_string("dataset", "digits", "digits, an .npz file, an image folder or a TFDS name.")
flags.DEFINE_enum("scenario", None, SCENARIOS, "split if not given.")
flags.DEFINE_integer("num_tasks", None, "5 if not given.")
flags.DEFINE_enum("backbone", None, BACKBONES, "auto if not given.")
flags.DEFINE_string(
    "preset", "default", "paper follows the publication, and paper-cifar10 and so on a benchmark in it."
)
flags.DEFINE_integer("seed", None, "0 if not given.")
flags.DEFINE_string("workdir", None, "Gets the model and results.json; a folder under runs/ if not given.")
flags.DEFINE_string("model", None, "A saved model to add this data to. It brings its own settings.")
flags.DEFINE_string("cache_dir", f"{CACHE}/features", "Keeps pretrained features; empty for no cache.")
flags.DEFINE_float("checkpoint_seconds", None, "The least time between checkpoints.", lower_bound=0)
flags.DEFINE_bool("distributed", False, "Joins the hosts of a Slurm job, an MPI job or a TPU slice.")
flags.DEFINE_string("coordinator", None, "ADDRESS:PORT of host 0, to join hosts that have no such manager.")
flags.DEFINE_integer("num_hosts", None, "With --coordinator, the number of hosts.")
flags.DEFINE_integer("host_index", None, "With --coordinator, this host's number, from 0.")
flags.DEFINE_bool("settings", False, "Lists what --config.NAME=VALUE can set, with the values for this run.")

_SHORTHANDS = {
    "scenario": "stream.scenario",
    "num_tasks": "stream.num_tasks",
    "backbone": "backbone.name",
    "seed": "seed",
}
_FIGURES = {
    "accuracy": "Accuracy, per sample",
    "grouped_accuracy": "Grouped accuracy",
    "within_task_accuracy": "Within-task accuracy",
    "forgetting": "Forgetting",
}


def run_training(
    learner_type: Callable[[], type[Learner]],
    usage: str | None,
    action: Callable[[type[Learner], Config], None] | None = None,
) -> None:
    """Runs a training command.

    Args:
      learner_type: is called once the ordinary flags have been read.
      usage: the text that `--help` leads with.
      action: what to do with the config. The default trains once and prints the results.
    """

    def define_config(argv: list[str]) -> None:
        FLAGS(argv, known_only=True)
        config = learner_type().config_type()
        names = config.flat()
        for argument in argv:
            name = argument.split("=")[0].lstrip("-").removeprefix("no")
            if (
                argument.startswith("-")
                and name.startswith("config.")
                and name.removeprefix("config.") not in names
            ):
                raise ValueError(f"there is no setting --{name}: --settings lists them")
        config_flags.DEFINE_config_dataclass("config", config, sys_argv=argv)

    def main() -> None:
        hosts = FLAGS.coordinator, FLAGS.num_hosts, FLAGS.host_index
        if FLAGS.distributed or hosts != (None, None, None):
            join_hosts(*hosts)
        config = _config(learner_type())
        if FLAGS.settings:
            for name, owner, field in walk(config):
                print(f"--config.{name}={getattr(owner, field.name)}\n    {field.metadata['description']}")
        elif action:
            action(learner_type(), config)
        else:
            _print_results(train(learner_type(), config, FLAGS.workdir))

    run_command(main, usage, define_config)


def _config(learner_type: type[Learner]) -> Config:
    overrides = {}
    if FLAGS.model and (manifest := Store(FLAGS.model).manifest())["method"] == learner_type.name:
        overrides = {
            name: value for name, value in manifest["config"].items() if not name.startswith("stream.")
        }
    overrides |= {name: FLAGS[flag].value for flag, name in _SHORTHANDS.items() if FLAGS[flag].present}
    given = config_flags.get_override_values(FLAGS["config"])
    return learner_type.config_type.create(FLAGS.preset, overrides | given)


def train(learner_type: type[Learner], config: Config, workdir: epath.PathLike | None) -> dict[str, Any]:
    """One run, with a progress bar."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task(learner_type.name, total=None)
        return experiment.run(
            learner_type,
            config,
            FLAGS.dataset,
            workdir,
            start_from=FLAGS.model,
            cache_dir=FLAGS.cache_dir,
            checkpoint_seconds=FLAGS.checkpoint_seconds,
            on_progress=lambda done, total: progress.update(bar, completed=done, total=total),
            on_note=lambda note: print(note, file=sys.stderr),
        )


def _print_results(results: dict[str, Any]) -> None:
    table = Table(results["method"], "")
    for key, title in _FIGURES.items():
        if results[key] is not None:
            table.add_row(title, f"{results[key]:.2%}")
    table.add_row("Components", str(results["num_components"]))
    table.add_row("Seconds", f"{results['seconds']:.1f}")
    Console().print(table)
    print(f"Saved in {results['workdir']}")
