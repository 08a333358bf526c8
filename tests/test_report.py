"""The report's files, from results as the first release wrote them. Its models are not needed."""

import csv
import json

import numpy as np
import pytest

from continual_jax.report import figures, write_report
from continual_jax.report.runs import find_runs, group_runs

ODD = "=50%_<b>&$x$"


def save(folder, method, seed, last, components=1, **settings):
    folder.mkdir(parents=True)
    results = {
        "method": method,
        "accuracy": last,
        "grouped_accuracy": 0.4321,
        "within_task_accuracy": 1.0,
        "forgetting": 1 - last,
        "accuracy_matrix": [[1.0, None], [last, last]],
        "num_components": components,
        "routing": np.ones((2, components)).tolist(),
        "test_sizes": [10, 10],
        "stage_sizes": [30, 10],
        "task_classes": [[0], [1]],
        "seconds": 1.0,
        "model_bytes": 1000,
        "dataset": "arrays",
        "config": {"seed": seed} | settings,
        "versions": {},
    }
    (folder / "results.json").write_text(json.dumps(results))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    save(folder / "a/b/c/seed=0", "slda", 0, 0.5)
    save(folder / "a/seed=1", "slda", 1, 0.7)
    save(folder / "a/seed=1/earlier/1", "slda", 2, 0.1)
    save(folder / "own", ODD, 3, 0.9, components=2)
    (folder / "a/loop").symlink_to(folder)
    write_report([folder, folder / "own"], folder / "out/report.html", [], ["pdf", "svg"])
    return folder


def table(folder, name):
    with open(folder / f"out/report_tables/{name}.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_runs_are_found_once_at_any_depth_and_get_the_newer_figures(folder):
    assert sorted(row["seed"] for row in table(folder, "runs")) == ["0", "1", "3"]
    slda = table(folder, "accuracy")[0]
    names = (
        "accuracy_std",
        "average_incremental_accuracy_mean",
        "anytime_accuracy_mean",
        "backward_transfer_mean",
    )
    assert [float(slda[name]) for name in names] == pytest.approx([0.02**0.5, 0.8, 0.9, -0.4])


def test_a_title_stays_text_and_grouped_accuracy_stands_apart(folder):
    latex, page = (
        (folder / "out" / name).read_text("utf-8") for name in ("report_tables/accuracy.tex", "report.html")
    )
    assert r"=50\%\_\ensuremath{<}b\ensuremath{>}\&\$x\$" in latex
    assert "60.00 ± 14.14" in latex
    assert "<b>" not in page
    assert [row["method"] for row in table(folder, "grouped")] == ["'" + ODD]
    assert (page.count("43.21"), latex.count("43.21")) == (1, 0)


def test_figures_are_named_after_their_runs_in_each_format(folder):
    files = {path.name: path.read_bytes() for path in (folder / "out/report_figures").iterdir()}
    stems = "accuracy", "costs", "slda-seed0-matrix", "50-_-b-x-seed3-matrix", "50-_-b-x-seed3-routing"
    assert files.keys() == {f"{stem}.{kind}" for stem in stems for kind in ("png", "pdf", "svg")}
    assert b"/CIDFontType2" in files["accuracy.pdf"]
    assert b"<svg" in files["accuracy.svg"]


def test_a_curve_has_a_band_over_seeds(folder):
    (band,) = figures.accuracy_curves(group_runs(find_runs([folder]))).axes[0].collections
    x, y = band.get_paths()[0].vertices.T
    assert (y[x == 2].min(), y[x == 2].max()) == pytest.approx((60 - 200**0.5, 60 + 200**0.5))


def test_the_legend_names_each_class():
    legend = figures.embedding(np.eye(3, 2), np.array(["_a", "b", "_a"])).legends[0]
    assert [text.get_text() for text in legend.texts] == ["_a", "b"]


def test_titles_say_when_methods_saw_different_streams_and_strangers_are_left_out(tmp_path):
    save(tmp_path / "a", "slda", 0, 0.5)
    save(tmp_path / "b", "ncm", 0, 0.5, **{"stream.first_task": 50})
    (tmp_path / "results.json").write_text("[]")
    with pytest.warns(UserWarning, match="left out"):
        assert list(group_runs(find_runs([tmp_path]))) == ["slda", "ncm first_task=50"]
    with pytest.raises(ValueError, match="one of png, pdf, svg"):
        write_report([tmp_path], tmp_path / "report.html", [], ["eps"])
