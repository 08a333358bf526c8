"""Checks a saved model, and prints what it holds. It needs neither its backbone's weights nor your code.

continual-inspect --model=runs/gkde
"""

from absl import flags

from continual_jax.storage.store import Store
from continual_launch.command import run_command
from continual_launch.description import print_model

FLAGS = flags.FLAGS
flags.DEFINE_string("model", None, "A training run's workdir, or a saved model.", required=True)


def main() -> None:
    print_model(Store(FLAGS.model))


def run() -> None:
    run_command(main, __doc__)


if __name__ == "__main__":
    run()
