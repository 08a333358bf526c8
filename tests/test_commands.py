import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import blobs, command, save_npz


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("data"), blobs()
    save_npz(folder / "blobs.npz", data)
    np.savez(folder / "short.npz", **vars(data) | {"y_train": data.y_train[:-1]})
    return folder


@pytest.mark.parametrize(
    "arguments",
    [
        ["gkde-train", "--preset=paper", "--config.learning_rate=0.02", "--config.embedding_dim", "16"],
        ["oddl-train"],
        ["continual-baseline", "--method=slda", "--config.ridge=0.5"],
    ],
)
def test_a_run_writes_its_results(arguments, folder, tmp_path):
    done = command(
        *arguments, "--dataset", folder / "blobs.npz", "--num_tasks=3", "--workdir=out", cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert f"{results['accuracy']:.2%}" in done.stdout
    assert results["within_task_accuracy"] > 0.95
    assert results["accuracy"] == pytest.approx(np.mean(results["accuracy_matrix"][-1]))
    assert [row.count(None) for row in results["accuracy_matrix"]] == [2, 1, 0]
    assert results["config"]["stream.num_tasks"] == 3
    assert {"grouped_accuracy", "forgetting", "num_components", "seconds", "versions"} <= set(results)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--datset=x", "datset"),
        ("--config.bandwith=1", "bandwith"),
        ("--config.bandwidth=-1", "bandwidth must be greater than 0"),
        ("--config.epochs=many", "epochs"),
        ("--dataset=absent.npz", "absent.npz does not exist"),
        ("--dataset={}/short.npz", "480 samples but 479 labels"),
        ("--num_tasks=11", "11 tasks"),
        ("stray", "stray"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(argument, message, folder, tmp_path):
    done = command("gkde-train", argument.format(folder), cwd=tmp_path)
    assert done.returncode != 0
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_help_is_short_and_leads_with_an_example():
    lines = command("oddl-train", "--help").stdout.splitlines()
    assert "oddl-train --dataset" in lines[2]
    assert len(lines) < 25
    assert "--config.threshold=0.2" in command("oddl-train", "--preset=paper", "--settings").stdout


def test_importing_the_mathematics_is_light():
    script = """
import sys, jax
before = dict(jax.config.values)
import gkde_jax, oddl_jax
assert before == dict(jax.config.values)
print(*{name.split('.')[0] for name in sys.modules})
"""
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"orbax", "sklearn", "matplotlib", "tensorflow_datasets", "flax", "chex"} & set(loaded.split())
