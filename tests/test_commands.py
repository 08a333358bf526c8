import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from forked import command
from helpers import SMALL_NEURAL, blobs, installed_command, save_npz
from PIL import Image
from sklearn.datasets import load_digits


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
        pytest.param(["oddl-train"], marks=pytest.mark.slow),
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
        ("--config.pool.sharpness=-1", "sharpness must be greater than 0"),
        ("--config.bandwidth=1", "bandwidth: it belongs to preset=paper"),
        ("--config.seed=many", "seed must be of type int"),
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
    lines = installed_command("oddl-train", "--help").stdout.splitlines()
    assert "oddl-train --dataset" in lines[2]
    assert len(lines) < 25


def test_the_printed_settings_are_accepted_back(tmp_path):
    settings = command("oddl-train", "--preset=paper", "--noconfig.backbone.augment", "--settings").stdout
    assert {
        "--config.threshold=0.2",
        "--config.backbone.augment=False",
        "--config.stream.num_tasks=None",
    } < set(settings.splitlines())
    (tmp_path / "flags").write_text(settings)
    assert command("oddl-train", f"--flagfile={tmp_path}/flags", "--settings").stdout == settings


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


NAMES = ["007", "=cmd|x", "<img src=x onerror=f()>", "$\\bad$ é"]


def rows_of(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_a_folder_is_learned_and_extended_then_predict_and_report(tmp_path):
    digits = load_digits()
    for i in np.flatnonzero(digits.target < 4):
        folder = tmp_path / ("old" if digits.target[i] < 3 else "new/train") / NAMES[digits.target[i]]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(digits.images[i] * 15)).save(folder / f"{i}.png")
    for arguments in [
        ["gkde-train", "--dataset=old", "--workdir=first", "--config.backbone.filters=8"],
        ["gkde-train", "--dataset=new", "--model=first", "--workdir=second"],
        ["continual-predict", "--model=second", "--input=.", "--output=out/labels.csv"],
        ["continual-report", "--runs=first,second", "--output=out/report.html"],
    ]:
        done = command(*arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stderr

    rows = rows_of(tmp_path / "out/labels.csv")
    assert {row["label"] for row in rows} == {"007", "'=cmd|x", *NAMES[2:]}
    assert np.mean([row["label"].lstrip("'") == row["input"].split("/")[-2] for row in rows]) > 0.97
    assert all(0 < float(row["probability"]) <= 1 and np.isfinite(float(row["novelty"])) for row in rows)
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "&lt;img src=x" in page
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    assert "<img src=x" not in page
    figures = {path.stem for path in (tmp_path / "out/report_figures").iterdir()}
    assert figures == {"accuracy", "costs"} | {
        f"gkde-old-seed0-{kind}" for kind in ("matrix", "routing", "embedding")
    }


@pytest.mark.slow
def test_a_sweep_skips_finished_runs_and_feeds_the_report(folder, tmp_path):
    arguments = [
        "continual-sweep",
        "--method=oddl",
        "--preset=paper",
        f"--dataset={folder}/blobs.npz",
        "--workdir=grid",
    ]
    arguments += [f"--config.{name}={value}" for name, value in SMALL_NEURAL.items()] + ["--num_tasks=2"]
    arguments += ["--grid=threshold=0.2,1", "--grid=selection=random,diverse"]
    assert command(*arguments, "--seeds=0", cwd=tmp_path).returncode == 0
    done = command(*arguments, "--seeds=0,1", cwd=tmp_path)
    assert done.stderr.count("already finished") == 4
    paths = tmp_path.glob("grid/*threshold=1_selection=random/results.json")
    percent = [100 * json.loads(path.read_text())["accuracy"] for path in paths]
    assert f"{np.mean(percent):.2f} ± {np.std(percent, ddof=1):.2f}" in done.stdout

    assert command("continual-report", "--runs=grid", cwd=tmp_path).returncode == 0
    figures = {path.stem for path in (tmp_path / "report_figures").iterdir()}
    best = "oddl-paper-threshold-1-0-selection-random-seed0"
    assert {"grid-oddl", f"{best}-expansion", f"{best}-samples"} <= figures


def test_test_samples_of_an_untrained_class_count_as_wrong(tmp_path):
    data = blobs()
    np.savez(tmp_path / "data.npz", **vars(data) | {"y_test": np.where(data.y_test == 2, 77, data.y_test)})
    done = command("gkde-train", "--dataset=data.npz", "--workdir=out", cwd=tmp_path)
    assert "20 test samples are of classes that were never trained" in done.stderr
    assert json.loads((tmp_path / "out/results.json").read_text())["accuracy"] == pytest.approx(
        5 / 6, abs=0.02
    )
    assert command("continual-predict", "--model=out", "--input=data.npz", cwd=tmp_path).returncode == 0
    assert np.mean([int(row["label"]) for row in rows_of(tmp_path / "predictions.csv")] == data.y_test) > 0.97


def test_your_own_method_runs_by_its_dotted_name_which_a_model_cannot_choose(folder, tmp_path):
    method, root = "--method=examples.own_method.NaiveBayes", Path(__file__).parents[1]
    data = folder / "blobs.npz"
    done = installed_command(
        "continual-baseline",
        method,
        "--config.smoothing=0.2",
        f"--dataset={data}",
        f"--workdir={tmp_path}",
        cwd=root,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "results.json").read_text())["accuracy"] > 0.95
    predict = "continual-predict", f"--model={tmp_path}", f"--input={data}", f"--output={tmp_path}/out.csv"
    assert "another method, naive-bayes" in command(*predict, cwd=root).stderr
    assert command(*predict, method, cwd=root).returncode == 0
    assert np.mean([int(row["label"]) for row in rows_of(tmp_path / "out.csv")] == blobs().y_test) > 0.95
