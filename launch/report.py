"""Writes one self-contained HTML page about some runs, with its figures and tables as files beside it.

continual-report --runs=runs/gkde,runs/slda --output=report.html
"""

from absl import flags

from continual_jax.report import write_report
from continual_launch.command import run_command
from continual_launch.methods import OWN, known_methods

FLAGS = flags.FLAGS
flags.DEFINE_list("runs", None, "Folders, comma-separated, with runs at any depth.", required=True)
flags.DEFINE_string("output", "report.html", "The page to write.")
flags.DEFINE_list("formats", ["pdf"], "Of the figures, besides PNG: pdf, svg or both.")
flags.DEFINE_list("method", [], f"For a model that is not the library's: {OWN}.")


def main() -> None:
    write_report(FLAGS.runs, FLAGS.output, known_methods(FLAGS.method), FLAGS.formats)
    print(f"Wrote {FLAGS.output}")


def run() -> None:
    run_command(main, __doc__)


if __name__ == "__main__":
    run()
