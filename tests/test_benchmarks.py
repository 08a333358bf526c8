import functools
from pathlib import Path

import numpy as np
import pytest
from helpers import blobs, save_npz

from benchmarks.results.cells import Claim, percent
from benchmarks.results.lab import Lab, Run
from benchmarks.results.page import PAGES, RECORD, write_pages
from benchmarks.results.staleness import code_hash
from benchmarks.speed import ours, scikit_learn


def test_the_results_pages_are_what_the_record_gives(tmp_path):
    lab = Lab(RECORD, tmp_path, tmp_path)
    write_pages(lab, [], tmp_path)
    for page in PAGES:
        written, kept = (folder / f"{page}.md" for folder in (tmp_path, Path(__file__).parents[1] / "docs"))
        assert written.read_text(encoding="utf-8") == kept.read_text(encoding="utf-8")
    assert lab.used.keys() == lab.records.keys()


def test_a_run_is_recorded_once_and_only_if_it_can_be_made(tmp_path):
    data, run = save_npz(tmp_path / "blobs.npz", blobs()), Run("ncm", "blobs.npz").but(seed=1)
    lab = Lab(tmp_path / "record.jsonl", tmp_path, tmp_path / "work")
    assert lab.train(run) is None
    lab.active = True
    assert lab.train(run, heavy=True) is None
    assert lab.train(run._replace(dataset="absent.npz")) is None
    first = lab.train(run)
    assert first["accuracy"] > 0.95
    data.unlink()
    assert Lab(lab.path, tmp_path, tmp_path).train(run) == first


def record(*percentages):
    names = "accuracy", "grouped_accuracy", "within_task_accuracy"
    return [dict(zip(names, np.divide(percentages, 100), strict=True))]


@pytest.mark.parametrize(
    ("full", "reduced", "verdict"),
    [
        (record(89.5, 95, 99), [], "reproduced"),
        (record(88, 95, 99), [], "reproduced only when grouped"),
        (record(50, 60, 70), [record(95, 95, 95)], "not reproduced"),
        ([], [record(1, 2, 3), record(50, 60, 95)], "reproduced only within task, in a reduced run"),
        ([], [record(50, 60, 70)], "not run at full size; reduced runs fall short"),
        ([], [[]], "not run"),
    ],
)
def test_verdicts(full, reduced, verdict):
    assert Claim("", 90, Run("gkde", ""), full, reduced).verdict == verdict


def test_within_task_accuracy_supports_only_a_claim_that_may_mean_it():
    assert (
        Claim("", 50, Run("oddl", ""), record(26, 26, 80), [], within_task=False).verdict == "not reproduced"
    )


def test_our_side_and_the_peers_do_the_same_work():
    np.testing.assert_allclose(ours.scoring(9, 3, 50, 5)(), scikit_learn.scoring(9, 3, 50, 5)(), atol=1e-4)


def test_the_hash_is_the_same_on_every_python(tmp_path):
    (tmp_path / "gkde_jax").mkdir()
    (tmp_path / "gkde_jax/method.py").write_text('def f(a):\n    return f"{a[\'b\']:>{a}} {a:.1f}", ""')
    assert code_hash("gkde", root=tmp_path) == "37b88dc7ad75"


def test_a_figure_is_stale_once_its_code_changes(tmp_path, monkeypatch):
    for name, text in [("old", "A = 1"), ("reworded", "# Why.\nA = (1)"), ("new", "A = 2")]:
        (tmp_path / name / "gkde_jax/ridge").mkdir(parents=True)
        (tmp_path / name / "gkde_jax/ridge/search.py").write_text(f'"""{name}"""\n{text}')
    lab, cells = Lab(tmp_path / "record.jsonl", tmp_path, tmp_path), []
    for name, lab.active, accuracy in [
        ("old", True, 0.5),
        ("reworded", True, 0),
        ("new", False, 0),
        ("new", True, 1),
    ]:
        monkeypatch.setattr(
            "benchmarks.results.lab.code_hash", functools.partial(code_hash, root=tmp_path / name)
        )
        cells.append(percent([lab.measure("run", "oddl", None, functools.partial(dict, accuracy=accuracy))]))
    assert cells == ["50.0", "50.0", "50.0†", "100.0"]
