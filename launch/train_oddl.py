"""Trains and evaluates ODDL, which is never told where a task ends.

oddl-train --dataset=mnist.npz --scenario=blurry --workdir=runs/oddl
"""

from continual_launch.training import run_training
from oddl_jax import ODDL


def run() -> None:
    run_training(lambda: ODDL, __doc__)


if __name__ == "__main__":
    run()
