"""Runs that `test_devices.py` repeats on several devices and hosts. No size in them divides by four."""

import sys
from pathlib import Path

import jax
import numpy as np
from helpers import blobs, configure

from continual_jax import devices, experiment
from continual_jax.data import images
from continual_jax.nn.layers import MLP
from continual_jax.nn.optimise import adam, init_state, train_step

PATCHES = {"backbone.filters": 8, "stream.num_tasks": 2}
HEADS = {"batch_size": 30, "epochs": 2, "stream.num_tasks": 3}
#: Each run's variant and overrides, and whether it reads the image folder.
RUNS = {
    "patches": ("gkde", PATCHES, True),
    "shared": ("gkde", {"stream.num_tasks": 2}, False),
    "heads": ("gkde-paper", HEADS, False),
    "trunks": ("gkde-paper", HEADS | {"backbone.name": "mlp", "backbone.width": 16}, False),
    "neural": ("oddl-paper", {"batch_size": 30, "steps": 2, "stream.num_tasks": 3}, False),
}
DATA = blobs(size=41, test_size=11)
LARGE = blobs(size=701, test_size=11)  # So that each host learns a share, and splits a class with the other.


def run_all(folder, output):
    for name, (variant, overrides, reads_images) in RUNS.items():
        kind, config = configure(variant, **overrides, **{"stream.evaluations": 1})
        experiment.run(
            kind, config, folder if reads_images else LARGE if name == "shared" else DATA, Path(output, name)
        )


def training_sums_over_devices():
    network, key, x = MLP((4,)), jax.random.key(0), np.ones((30, 3), np.float32)
    step = jax.jit(lambda state, x: train_step(network, adam(0.1), state, key, x, lambda z: z.mean()))
    return (
        "all-reduce"
        in step.lower(*devices.replicate((init_state(network, adam(0.1), key, x), x))).compile().as_text()
    )


if __name__ == "__main__":
    folder, output, *hosts = sys.argv[1:]
    if hosts:
        devices.join_hosts(hosts[0], 2, int(hosts[1]))
    decode, decoded = images.decode, []
    images.decode = lambda *arguments: decoded.append(1) or decode(*arguments)
    run_all(folder, output)
    assert training_sums_over_devices()
    print(len(decoded), len(devices.shard(np.zeros(5)).sharding.device_set))
