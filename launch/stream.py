"""Predicts each sample and then learns it, in the data's own order.

continual-stream --dataset=readings.csv --workdir=runs/readings
"""

import collections

from absl import flags
from rich.console import Console
from rich.table import Table

from continual_jax import stream_experiment
from continual_jax.method import Method
from continual_launch.methods import METHODS
from continual_launch.training import configure, reporting, run_training

FLAGS = flags.FLAGS
flags.DEFINE_enum("method", "oddl", ["oddl", "gkde"], "Only oddl finds events.")
_REFUSED = (
    "scenario",
    "num_tasks",
    "model",
    "backbone_from",
    "cache_dir",
    "distributed",
    "coordinator",
    "num_hosts",
    "host_index",
)


def main(method: type[Method]) -> None:
    config = configure(method, defaults=stream_experiment.IN_ORDER)
    with reporting(method.name) as callbacks:
        results = stream_experiment.run(
            method,
            config,
            FLAGS.dataset,
            FLAGS.workdir,
            checkpoint_seconds=FLAGS.checkpoint_seconds,
            **callbacks,
        )
    kinds = collections.Counter(event["kind"] for event in results["events"])
    table = Table(method.name, "")
    table.add_row("Accuracy, test then train", f"{results['accuracy']:.2%}")
    table.add_row("Repeating the last label", f"{results['repeat_accuracy']:.2%}")
    table.add_row("Samples", f"{results['samples']:,}")
    table.add_row("Events", ", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "none")
    table.add_row("Components", str(results["num_components"]))
    table.add_row("Rows a second", f"{results['rows_per_second']:,.0f}")
    Console().print(table)
    print(f"Saved in {results['workdir']}")


def _refuse(name: str) -> None:
    FLAGS[name].help = ""
    flags.register_validator(name, lambda _: not FLAGS[name].present, "continual-stream has no use for it")


def run() -> None:
    FLAGS.set_default("preset", "stream")
    FLAGS["preset"].help = "stream suits time-ordered data; default is that of the training commands."
    for name in _REFUSED:
        _refuse(name)
    run_training(lambda: METHODS[FLAGS.method], __doc__, main, stream_experiment.IN_ORDER)


if __name__ == "__main__":
    run()
