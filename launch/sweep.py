"""Runs several seeds, or a grid of settings, and prints mean ± standard deviation. It skips finished runs.

continual-sweep --method=gkde --preset=paper --grid=bandwidth=0.1,0.5 --grid=embedding_dim=8,32
"""

from absl import flags
from rich.console import Console
from rich.table import Table
from rich.text import Text

from continual_jax.method import Method
from continual_jax.run.sweep import FIGURES, format_figure, parse_grid, sweep
from continual_launch.methods import OWN, find_method
from continual_launch.training import configure, run_training, settings_of, train

FLAGS = flags.FLAGS
flags.DEFINE_string("method", "gkde", f"gkde, oddl, a baseline, or {OWN}.")
flags.DEFINE_string("seeds", "0,1,2", "The seeds of each point.")
flags.DEFINE_multi_string("grid", [], "NAME=VALUE,VALUE for one axis. Repeat it for more.")


def main(method: type[Method]) -> None:
    seeds = FLAGS.seeds if FLAGS.seed is None else FLAGS.seed
    grid, folder = (
        parse_grid([f"seed={seeds}", *FLAGS.grid], settings_of(method)),
        FLAGS.workdir or f"runs/{FLAGS.method}-sweep",
    )
    summary = sweep(
        lambda point: configure(method, point),
        grid,
        folder,
        lambda point, workdir: train(method, point, workdir),
    )
    keys = [key for key in FIGURES if any(key in figures for figures in summary.values())]
    table = Table("", *(key.replace("_", " ") for key in keys))
    for title, figures in summary.items():
        cells = (format_figure(key, *figures[key]) if key in figures else "" for key in keys)
        table.add_row(Text(title or FLAGS.method), *cells)
    Console(width=None if Console().is_terminal else 200).print(table)
    print(f"Saved in {folder}")


def run() -> None:
    run_training(lambda: find_method(FLAGS.method), __doc__, main)


if __name__ == "__main__":
    run()
