"""Trains and evaluates GKDE.

gkde-train --dataset=features.npz --num_tasks=10 --workdir=runs/gkde
"""

from continual_launch.training import run_training
from gkde_jax import GKDE


def run() -> None:
    run_training(lambda: GKDE, __doc__)


if __name__ == "__main__":
    run()
