"""Kills the commands at seeded moments. KILLS=20 runs the long form."""

import json
import os
import signal
import subprocess
import time

import numpy as np
import pytest
from forked import command
from helpers import VARIANTS, blobs, command_line, save_npz

from continual_jax.storage.store import Store

KILLS = int(os.environ.get("KILLS", 2))


def outcome(workdir):
    results = json.loads((workdir / "results.json").read_text())
    return (
        Store(workdir).manifest()["parts"],
        results["accuracy_matrix"],
        (workdir / "scalars.jsonl").read_text(),
    )


def wait_for_a_save(process, workdir):
    """Returns while a part is being written, or when the process has ended."""
    old = set(workdir.glob("parts/*"))
    while process.poll() is None and not set(workdir.glob("parts/*")) - old:
        time.sleep(0.002)


@pytest.mark.parametrize(
    "variant", VARIANTS if KILLS > 2 else ["gkde", pytest.param("oddl-paper", marks=pytest.mark.slow)]
)
def test_a_broken_run_equals_an_unbroken_one(variant, tmp_path):
    kind, preset, overrides = VARIANTS[variant]
    tasks = 2 + 2 * KILLS
    data = save_npz(tmp_path / "data.npz", blobs(classes=tasks, size=2100 if kind.task_free else 100))
    arguments = [
        f"{kind.name}-train",
        f"--preset={preset}",
        f"--dataset={data}",
        f"--num_tasks={tasks}",
        "--config.stream.evaluations=3",
    ]
    arguments += [f"--config.{name}={value}" for name, value in overrides.items()]
    assert command(*arguments, f"--workdir={tmp_path}/whole").returncode == 0

    workdir, rng = tmp_path / "broken", np.random.default_rng(0)
    arguments += [f"--workdir={workdir}", "--checkpoint_seconds=0"]
    for number in [signal.SIGTERM, *[signal.SIGKILL] * KILLS, *[signal.SIGINT] * (KILLS > 2)]:
        with subprocess.Popen(command_line(*arguments), stderr=subprocess.PIPE, text=True) as process:
            wait_for_a_save(process, workdir)
            time.sleep(rng.choice([0, rng.uniform(0, 0.3)]))
            process.send_signal(number)
            errors = process.communicate()[1]
        assert process.returncode == (-number if number == signal.SIGKILL else 128 + number), errors
        assert "Traceback" not in errors
        Store(workdir).load()
    assert command(*arguments[:-1]).returncode == 0
    assert outcome(workdir) == outcome(tmp_path / "whole")
