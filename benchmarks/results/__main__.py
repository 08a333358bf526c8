"""Makes the runs that the record lacks or has stale, if the data allows, then writes their pages.

python -m benchmarks.results --data=data
"""

from pathlib import Path

from absl import flags

from benchmarks.results.lab import Lab
from benchmarks.results.page import RECORD, TABLES, write_pages
from continual_launch.command import run_command

FLAGS = flags.FLAGS
flags.DEFINE_string("data", "data", "The folder of data sets. docs/measurements.md lists their names.")
flags.DEFINE_string("record", str(RECORD), "The recorded runs. Name a new file to rerun everything.")
flags.DEFINE_string("output", "docs", "The folder of the pages.")
flags.DEFINE_string("workdir", "runs/results", "Holds unfinished runs and extracted features.")
flags.DEFINE_list("only", list(TABLES), "The tables whose missing and stale runs are made; empty for none.")
flags.DEFINE_list("methods", [], "Makes only the runs of these, such as gkde, slda or 'paper oddl'.")
flags.DEFINE_bool("full", False, "Also makes the full-size runs, which need an accelerator.")


def main() -> None:
    if unknown := set(FLAGS.only) - set(TABLES):
        raise ValueError(f"there is no table {min(unknown)}: choose from {', '.join(TABLES)}")
    lab = Lab(Path(FLAGS.record), Path(FLAGS.data), Path(FLAGS.workdir), FLAGS.full)
    lab.methods = FLAGS.methods
    write_pages(lab, FLAGS.only, Path(FLAGS.output))


run_command(main, __doc__)
