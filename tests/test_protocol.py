"""The field's protocol: class orders, a large first task, the figures over a stream, and sweeps."""

import json

import numpy as np
import pytest
from forked import command
from helpers import blobs, configure, save_npz
from sklearn.neighbors import NearestCentroid

from continual_jax import experiment
from continual_jax.baselines import BASELINES
from continual_jax.run import metrics
from continual_jax.run.signals import Interrupted
from continual_jax.run.streams import make_stream
from continual_jax.settings import StreamConfig

NCM = BASELINES["ncm"]
HUNDRED = blobs(classes=100, size=2, test_size=1)
CLOSE = blobs(spread=0.6)


def classes(**settings):
    return make_stream(HUNDRED, StreamConfig(**settings), 0).classes


def run(data, workdir, settings, **options):
    config = NCM.config_type.create(overrides={f"stream.{k}": v for k, v in settings.items()})
    return experiment.run(NCM, config, data, workdir, **options)


def test_seed_1993_gives_the_published_order():
    order = np.concatenate(classes(order_seed=1993)).tolist()
    assert order[:10] + order[-3:] == [68, 56, 78, 8, 23, 84, 90, 65, 74, 76, 49, 57, 33]


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({"first_task": 50}, [50] + [10] * 5),
        ({"first_task": 50, "num_tasks": 11}, [50] + [5] * 10),
        ({"first_task": 40, "increment": 25}, [40, 25, 25, 10]),
        ({"increment": 50, "num_tasks": 2}, [50, 50]),
        ({"first_task": 98}, [98, 1, 1]),
    ],
)
def test_a_large_first_task(settings, sizes):
    assert list(map(len, classes(**settings))) == sizes


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"first_task": 100}, "must leave some"),
        ({"first_task": 50, "num_tasks": 1}, "at least 2"),
        ({"first_task": 98, "num_tasks": 4}, "need 101 classes"),
        ({"increment": 10, "num_tasks": 5}, "makes 10 tasks"),
        ({"first_task": 50, "scenario": "permuted"}, "divide classes"),
    ],
)
def test_tasks_that_cannot_be_made(settings, cause):
    with pytest.raises(ValueError, match=cause):
        classes(**settings)


def test_the_figures_match_an_independent_run(tmp_path):
    """Nearest means by scikit-learn, scored as PyCIL and Avalanche define, with no accuracy matrix."""
    results = run(CLOSE, tmp_path, {"first_task": 3, "increment": 1, "evaluate_every": 40})
    tasks = [[0, 1, 2], [3], [4], [5]]

    def score(learned, tested):
        train, test = np.isin(CLOSE.y_train, range(learned)), np.isin(CLOSE.y_test, tested)
        model = NearestCentroid().fit(CLOSE.x_train[train], CLOSE.y_train[train])
        return model.score(CLOSE.x_test[test], CLOSE.y_test[test])

    curve = [score(n, range(n)) for n in (3, 4, 5, 6)]
    transfer = [score(6, task) - score(task[-1] + 1, task) for task in tasks[:-1]]
    halfway = [score(n, range(n + 1)) for n in (3, 4, 5)]
    assert np.mean(transfer) < -0.02
    assert results["average_incremental_accuracy"] == pytest.approx(np.mean(curve))
    assert results["backward_transfer"] == pytest.approx(np.mean(transfer))
    assert results["anytime_accuracy"] == pytest.approx(np.mean([0] * 5 + curve + halfway))


def test_the_figures_by_hand_and_only_when_every_stage_was_measured():
    matrix = [[0.8, None, None], [0.9, 0.6, None], [0.5, 0.7, 0.1]]
    results = {"accuracy_matrix": matrix, "test_sizes": [2, 1, 1], "stage_sizes": [60, 20, 20]}
    names = "average_incremental_accuracy", "anytime_accuracy", "backward_transfer"
    assert [metrics.over_the_stream(results)[name] for name in names] == pytest.approx([2.05 / 3, 0.73, -0.1])
    matrix[1] = [None] * 3
    assert [metrics.over_the_stream(results)[name] for name in names] == [None] * 3


def stopping_after(samples):
    def on_progress(done, total):
        if done >= samples:
            raise Interrupted(15)

    return {"on_progress": on_progress}


def test_a_task_free_method_is_tested_within_tasks_across_a_break(tmp_path):
    kind, config = configure("oddl", **{"stream.num_tasks": 2, "stream.evaluate_every": 160})
    with pytest.raises(Interrupted):
        experiment.run(kind, config, blobs(), tmp_path, **stopping_after(240))
    curve = experiment.run(kind, config, blobs(), tmp_path)["accuracy_curve"]
    assert curve["samples"] == [160, 240, 320, 480]
    assert min(curve["accuracy"]) > 0.9


def test_a_run_from_before_the_standard_order_keeps_its_own(tmp_path, monkeypatch):
    former, notes = np.random.default_rng(3).permutation(6), []
    settings = {"order_seed": 3, "num_tasks": 3}
    with monkeypatch.context() as patch:
        patch.setattr(make_stream, "__defaults__", (np.random.default_rng,))
        with pytest.raises(Interrupted):
            run(CLOSE, tmp_path / "old", settings, **stopping_after(160))
    manifest = json.loads((path := tmp_path / "old/manifest.json").read_text())
    del manifest["run"]["standard_order"], manifest["run"]["within_stages"]
    path.write_text(json.dumps(manifest))

    resumed = run(CLOSE, tmp_path / "old", settings, on_note=notes.append)
    fresh = run(CLOSE, tmp_path / "new", settings)
    assert np.ravel(resumed["task_classes"]).tolist() == former.tolist()
    assert resumed["task_classes"] != fresh["task_classes"]
    assert resumed["accuracy"] == fresh["accuracy"]
    assert "keeps the class order" in notes[0]


def test_a_sweep_of_several_methods_varies_the_order_unless_it_is_fixed(tmp_path):
    save_npz(tmp_path / "data.npz", CLOSE)
    shared = "continual-sweep", "--dataset=data.npz", "--num_tasks=2", "--seeds=0,1"

    def results(pattern):
        return [json.loads(path.read_text()) for path in sorted(tmp_path.glob(f"{pattern}/results.json"))]

    done = command(*shared, "--method=slda,ncm", "--grid=ridge=0.5", "--workdir=both", cwd=tmp_path)
    slda, ncm = results("both/slda/*_ridge=0.5"), results("both/ncm/seed=?")
    assert [r["task_classes"] for r in slda] == [r["task_classes"] for r in ncm]
    assert slda[0]["task_classes"] != slda[1]["task_classes"]
    percent = [100 * r["average_incremental_accuracy"] for r in slda]
    assert f"{np.mean(percent):.2f} ± {np.std(percent, ddof=1):.2f}" in done.stdout
    assert "Grouped" not in done.stdout
    assert "warning: These arrays of data.npz are not used: held_out" in done.stderr

    run(str(tmp_path / "data.npz"), tmp_path / "begun/seed=0", {"num_tasks": 2})
    assert "stay sorted" in command(*shared, "--method=ncm", "--workdir=begun", cwd=tmp_path).stderr
    assert [r["task_classes"] for r in results("begun/*")] == [[[0, 1, 2], [3, 4, 5]]] * 2
