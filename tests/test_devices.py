import json
import os
import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
import spread_runs
from helpers import blobs, command_line, save_npz, scores
from PIL import Image
from sklearn.datasets import load_digits

from continual_jax import devices
from continual_jax.data import load_dataset
from continual_jax.storage.models import load_model
from continual_jax.storage.store import Store
from gkde_jax import GKDE
from oddl_jax import ODDL


def start(arguments, count=1):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*map(str, arguments)], env=environment, **pipes)


def finish(processes):
    """Each process's exit code, output and errors."""
    try:
        outputs = [process.communicate(timeout=150) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(process.returncode, *output) for process, output in zip(processes, outputs, strict=True)]


def loopback():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def write_digits(folder):
    digits = load_digits()
    for i, (image, label) in enumerate(zip(digits.images[:303], digits.target, strict=False)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(15 * image)).save(folder / str(label) / f"{i}.png")
    return str(folder)


@pytest.mark.slow
def test_four_devices_and_two_hosts_match_one_device(tmp_path):
    folder = write_digits(tmp_path / "digits")
    spread_runs.run_all(folder, tmp_path / "one")
    script, address = [sys.executable, spread_runs.__file__, folder], loopback()
    done = finish([start([*script, tmp_path / "four"], 4)])
    done += finish([start([*script, tmp_path / "hosts", address, host], 2) for host in range(2)])
    assert [code for code, *_ in done] == [0] * 3, done
    decoded, device_counts = np.array([output.split()[-2:] for _, output, _ in done], int).T
    assert device_counts.tolist() == [4] * 3
    # Both hosts read the samples that fit the backbone, and half of the rest.
    assert decoded[1] == decoded[2] < 0.65 * decoded[0]

    for name, (*_, reads_images) in spread_runs.RUNS.items():
        x = np.asarray(load_dataset(folder).x_test) if reads_images else spread_runs.DATA.x_test
        workdirs = [tmp_path / spread / name for spread in ("one", "four", "hosts")]
        results = [json.loads((workdir / "results.json").read_text()) for workdir in workdirs]
        answers = [scores(load_model(Store(w), [GKDE, ODDL])[0], x).probabilities() for w in workdirs]
        for result, answer in zip(results[1:], answers[1:], strict=True):
            # Hosts that learn in shares end with other anchors.
            assert abs(answer - answers[0]).mean() < 5e-3
            assert name == "shared" or abs(answer - answers[0]).max() < 2e-3, name
            for key in ("accuracy_matrix", "routing", "within_task_accuracy"):
                assert result[key] == results[0][key], name
    one, shared = (
        load_model(Store(tmp_path / spread / "shared"), [GKDE])[0].state for spread in ("one", "hosts")
    )
    assert not np.array_equal(one.anchors.points, shared.anchors.points)
    for ours, theirs in [
        (one.groups, shared.groups),
        (np.tril(one.scatter) / 4206, np.tril(shared.scatter) / 4206),
    ]:
        jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-4), ours, theirs)


def two_commands(*arguments, second=()):
    joining = [f"--coordinator={loopback()}", "--num_hosts=2"]
    return [
        start(
            command_line(
                "oddl-train", *arguments, *joining, f"--host_index={host}", *(second if host else ())
            )
        )
        for host in range(2)
    ]


@pytest.mark.slow
def test_a_signal_to_one_host_stops_both_and_one_host_can_go_on(tmp_path):
    data, workdir = save_npz(tmp_path / "data.npz", blobs(size=3000)), tmp_path / "run"
    arguments = [f"--dataset={data}", f"--workdir={workdir}", "--config.stream.evaluations=1"]
    hosts = two_commands(*arguments, "--checkpoint_seconds=0")
    while not (workdir / "manifest.json").exists() and hosts[0].poll() is None:
        time.sleep(0.02)
    hosts[1].send_signal(signal.SIGTERM)
    assert [code for code, *_ in finish(hosts)] == [128 + signal.SIGTERM] * 2
    assert not (workdir / "results.json").exists()
    assert finish([start(command_line("oddl-train", *arguments))])[0][0] == 0
    assert json.loads((workdir / "results.json").read_text())["accuracy"] > 0.95


@pytest.mark.slow
def test_two_hosts_adapt_a_backbone_as_one_does(tmp_path):
    x, y = np.uint8(15 * load_digits().images), load_digits().target
    np.savez(tmp_path / "data.npz", x_train=x[:600], y_train=y[:600], x_test=x[-200:], y_test=y[-200:])
    backbone = "name=resnet18", "image_size=32", "adapt_samples=512"
    arguments = [f"--dataset={tmp_path}/data.npz", *(f"--config.backbone.{each}" for each in backbone)]
    arguments += ["--config.stream.num_tasks=1", "--cache_dir="]
    done = finish([start(command_line("oddl-train", *arguments, f"--workdir={tmp_path}/one"))])
    done += finish(two_commands(*arguments, f"--workdir={tmp_path}/two"))
    assert [code for code, *_ in done] == [0] * 3, done
    one, two = (load_model(Store(tmp_path / name), [ODDL])[0] for name in ("one", "two"))
    assert abs(two.backbone.record["adapters"]["layer1_0_conv1"]["up"]).max() > 0
    assert two.backbone.fingerprint == one.backbone.fingerprint
    answers = [scores(model, x[-200:, ..., None]).probabilities() for model in (one, two)]
    np.testing.assert_allclose(*answers, atol=2e-3)


def test_hosts_with_different_settings_are_refused(tmp_path):
    data = save_npz(tmp_path / "data.npz", blobs())
    for code, _, errors in finish(
        two_commands(f"--dataset={data}", f"--workdir={tmp_path}", second=["--seed=1"])
    ):
        assert code == 1
        assert "the hosts differ" in errors


@pytest.mark.parametrize("hosts", [("127.0.0.1:1", 2, 2), ("127.0.0.1", 2, 0), (None, 2, 0)])
def test_a_wrong_way_to_join_is_refused(hosts):
    with pytest.raises(ValueError, match="ADDRESS:PORT"):
        devices.join_hosts(*hosts)
    assert not jax.distributed.is_initialized()
