import json
import signal
import sys

import numpy as np
import pytest
from absl import flags
from absl.testing import flagsaver
from helpers import blobs, save_npz

from continual_jax import experiment, stream_experiment
from continual_jax.report import figures, write_report
from continual_jax.report.runs import find_runs
from continual_jax.run.predictions import write_predictions
from continual_jax.run.signals import Interrupted
from continual_jax.run.tally import Tally
from continual_launch import stream
from continual_launch.methods import METHODS
from gkde_jax import GKDEClassifier
from oddl_jax import ODDL, ODDLClassifier

DATA = blobs(size=200)
ROWS = np.arange(1200)
X, Y = np.float64(DATA.x_train), np.where((ROWS >= 400) & (ROWS < 800), (DATA.y_train + 1) % 6, DATA.y_train)
CONFIG = ODDL.config_type.create("stream", stream_experiment.IN_ORDER)


def command(*arguments):
    """The command's exit code or message. Without a verbosity it would silence the logs of later tests."""
    with pytest.MonkeyPatch.context() as patch, flagsaver.flagsaver():
        patch.setattr(sys, "argv", ["continual-stream", "--verbosity=-1", *map(str, arguments)])
        flags.FLAGS.unparse_flags()
        with pytest.raises(SystemExit) as stop:
            stream.run()
    return stop.value.code


def results_in(folder):
    return json.loads((folder / "results.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("stream") / "<b>.csv"
    header = ",".join([*(f"x{i}" for i in range(12)), "y"])
    np.savetxt(path, np.column_stack([X, Y]), "%.17g", ",", header=header, comments="")
    return path


@pytest.fixture(scope="module")
def finished(table):
    assert not command(f"--dataset={table}", f"--workdir={table.parent / 'run'}")
    return table.parent / "run"


def test_the_figures_and_the_model_are_the_estimators(table, finished, tmp_path, capsys):
    results, model = results_in(finished), ODDLClassifier("stream")
    right = model.test_then_train(X, Y) == Y
    assert results["accuracy"] == right.mean() > 0.85
    assert results["repeat_accuracy"] == np.sum(Y[1:] == Y[:-1]) / 1200
    assert results["rolling"]["accuracy"] == [right[n - 100 : n].mean() for n in range(100, 1201, 2)]
    assert [(e["position"], e["kind"]) for e in results["events"]] == [e[:2] for e in model.events_]
    assert [e["kind"] for e in results["events"] if e["kind"] != "new"] == ["changed", "returned"]
    assert results["num_components"] == model.n_components_

    saved = ODDLClassifier.load(finished).model_
    assert len(write_predictions(saved, table, tmp_path / "labels.csv")) == 1200
    labels = np.loadtxt(tmp_path / "labels.csv", delimiter=",", skiprows=1, usecols=1, encoding="utf-8")
    np.testing.assert_array_equal(labels, model.predict(X))

    assert not command(f"--dataset={table}", f"--workdir={finished}")
    out, err = capsys.readouterr()
    assert "already finished" in err
    assert all(text in out for text in (f"{right.mean():.2%}", "1,200", "1 changed, 1 returned"))


def test_gkde_on_arrays(tmp_path):
    path = save_npz(tmp_path / "blobs.npz", DATA)
    assert not command("--method=gkde", f"--dataset={path}", f"--workdir={tmp_path / 'run'}")
    results = results_in(tmp_path / "run")
    assert (results["samples"], results["events"]) == (1200, [])
    assert results["accuracy"] > 0.95
    assert GKDEClassifier.load(tmp_path / "run").score(DATA.x_test, DATA.y_test) > 0.95


def test_a_stopped_run_resumes_to_the_same_results(table, finished, tmp_path, monkeypatch):
    def stop(done, total):
        if done:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(stream_experiment, "_CHUNK", 500)
    with pytest.raises(Interrupted):
        stream_experiment.run(ODDL, CONFIG, str(table), tmp_path, on_progress=stop)
    seen = []
    results = stream_experiment.run(
        ODDL, CONFIG, str(table), tmp_path, on_progress=lambda n, _: seen.append(n)
    )
    assert seen == [500, 1000]
    for key in ("accuracy", "rolling", "events", "num_components"):
        assert results[key] == results_in(finished)[key]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--model=other", "--model"),
        ("--scenario=split", "--scenario"),
        ("--distributed", "--distributed"),
        ("--config.stream.holdout=0.2", "cannot set stream.holdout"),
        ("--preset=paper", "presets stream and default"),
        ("--seed=1", "seed is 0 there"),
        ("--method=gkde", "another method"),
        ("--dataset=digits", "different data"),
    ],
)
def test_what_cannot_be_honoured_is_refused(argument, message, table, finished):
    before = contents(finished)
    assert message in command(f"--dataset={table}", f"--workdir={finished}", argument)
    assert contents(finished) == before


def test_the_two_kinds_of_run_keep_apart_and_share_a_report(table, finished, tmp_path):
    ncm, other = METHODS["ncm"], tmp_path / "ncm"
    experiment.run(ncm, ncm.config_type.create(), DATA, other)
    before = contents(other), contents(finished)
    assert "not a stream's" in command(f"--dataset={table}", f"--workdir={other}")
    with pytest.raises(ValueError, match="holds a model"):
        experiment.run(ODDL, CONFIG, str(table), finished)
    assert (contents(other), contents(finished)) == before

    for folders in [finished], [finished, other]:
        write_report(folders, tmp_path / "report.html", [ncm, ODDL])
        page = (tmp_path / "report.html").read_text()
        assert f"<td>{100 * results_in(finished)['accuracy']:.2f}</td>" in page
        assert "&lt;b&gt;.csv" in page
        assert ("Forgetting" in page) == (other in folders)
    assert (tmp_path / "report_figures/oddl-rolling.png").exists()
    marks = figures.rolling_accuracy(find_runs([finished])).axes[0].lines[2:]
    events = results_in(finished)["events"]
    assert sorted(line.get_xdata()[0] for line in marks) == [event["position"] for event in events]
    assert len({line.get_color() for line in marks}) == len({event["kind"] for event in events})


@pytest.mark.parametrize("samples", [1, 99, 1_000_003])
def test_the_rolling_accuracy_is_bounded_and_reaches_the_end(samples):
    tally = Tally("", samples, 0)
    tally.add(np.arange(samples) >= samples // 2, 1.0)
    rolling = tally.summary()["rolling"]
    assert len(rolling["positions"]) <= 1000
    assert rolling["positions"][-1] == samples
    assert rolling["accuracy"][-1] == pytest.approx(50 / 99 if samples == 99 else 1, abs=1e-5)
