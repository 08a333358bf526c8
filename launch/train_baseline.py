"""Trains and evaluates a baseline or your own method, on the same stream as the other commands.

continual-baseline --method=slda --dataset=features.npz --workdir=runs/slda
"""

from absl import flags

from continual_jax.baselines import BASELINES
from continual_launch.methods import OWN, find_method
from continual_launch.training import run_training

_METHOD = flags.DEFINE_string("method", "slda", f"{', '.join(BASELINES)}, or {OWN}.")


def run() -> None:
    run_training(lambda: find_method(_METHOD.value), __doc__)


if __name__ == "__main__":
    run()
