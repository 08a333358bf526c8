"""Trains and evaluates a baseline, on the same stream as the other commands.

continual-baseline --method=slda --dataset=features.npz --workdir=runs/slda
"""

from absl import flags

from continual_jax.baselines import BASELINES
from continual_launch.training import run_training

_METHOD = flags.DEFINE_enum("method", "slda", list(BASELINES), "The baseline.")


def run() -> None:
    run_training(lambda: BASELINES[_METHOD.value], __doc__)


if __name__ == "__main__":
    run()
