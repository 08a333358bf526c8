"""Adding data to a saved model: each sample counts once, and the figures say what they rest on."""

import json

import numpy as np
import pytest
from helpers import blobs, configure
from PIL import Image

from continual_jax.data import Dataset
from continual_jax.experiment import run
from continual_jax.report import write_report
from continual_jax.run.predictions import write_predictions
from continual_jax.run.taught import sample_ids
from continual_jax.storage.store import Store
from continual_launch.training import print_results
from gkde_jax import GKDE, GKDEClassifier


def add_photos(folder, label, numbers):
    (folder / label).mkdir(parents=True, exist_ok=True)
    for i in numbers:
        pixels = np.random.default_rng([ord(label), i]).integers(60, size=(3, 4), dtype=np.uint8)
        pixels[:, ord(label) % 4] += 190
        Image.fromarray(pixels).save(folder / label / f"{i}.png")


def train(data, workdir, start_from=None, **overrides):
    notes = []
    results = run(*configure("gkde", **overrides), data, workdir, start_from=start_from, on_note=notes.append)
    return results, " ".join(notes), GKDEClassifier.load(workdir).model_.state.groups.mass.sum()


def test_a_folder_that_grows_is_counted_once(tmp_path):
    photos, workdir = tmp_path / "photos", tmp_path / "model"
    add_photos(photos, "a", range(60)), add_photos(photos, "b", range(9))
    first, notes, mass = train(str(photos), workdir)
    assert f"{first['test_samples']} held out" in notes
    assert (first["tested_classes"], first["untested_classes"]) == ([["a", 69 - mass]], ["b"])

    add_photos(photos, "b", range(9, 60)), add_photos(photos, "c", range(40))
    (photos / "a/0.png").rename(photos / "a/renamed.png")
    second, notes, total = train(str(photos), workdir, workdir)
    assert total + second["test_samples"] == 160
    assert second["train_samples"] == total - mass
    assert f"Skipping {second['skipped_samples']} samples" in notes
    assert "out of the test" in notes
    assert (
        json.loads((workdir / "earlier/1/results.json").read_text())["test_samples"] == first["test_samples"]
    )
    assert "already finished" in train(str(photos), workdir, workdir)[1]

    third, _, same = train(str(photos), tmp_path / "again", workdir)
    assert (third["train_samples"], same, third["accuracy"]) == (0, total, second["accuracy"])
    write_report([tmp_path / "again"], tmp_path / "report.html", [GKDE])
    model = GKDEClassifier.load(workdir)
    model.save(tmp_path / "saved"), model.export(tmp_path / "export")
    assert Store(tmp_path / "saved").load()[1]["taught"]["ids"].nbytes == 8 * total
    assert "taught" not in Store(tmp_path / "export").manifest()["parts"]


def test_rows_are_known_by_content_unless_they_repeat():
    x, y = blobs().x_train, blobs().y_train
    assert np.isin(sample_ids(x, y), sample_ids(x[100:200], y[100:200])).sum() == 100
    assert not np.isin(sample_ids(x, y), sample_ids(x, y + 1)).any()
    coarse = x[:, :2] > 0
    assert np.isin(sample_ids(coarse, y), sample_ids(coarse.copy(), y)).all()
    assert not np.isin(sample_ids(coarse[:200], y[:200]), sample_ids(coarse[200:], y[200:])).any()


def test_the_figures_say_what_was_measured(tmp_path, capsys):
    data = blobs()
    one_class = Dataset(
        data.x_train, data.y_train, *(a[data.y_test == 0][:3] for a in (data.x_test, data.y_test))
    )
    results = train(one_class, tmp_path, **{"stream.evaluations": 1})[0]
    assert (results["forgetting"], results["forgetting_tasks"]) == (None, 0)
    print_results(results)
    printed = capsys.readouterr().out
    for text in ("3 samples, of 1 of 6 classes", "not measured", "Tested: 0\n", "Not tested: 1, 2, 3, 4, 5"):
        assert text in printed


@pytest.mark.parametrize(
    ("label", "cell"), [("-1", "-1"), ("+2.5e3", "+2.5e3"), ("-1+1", "'-1+1"), ("é", "é")]
)
def test_a_spreadsheet_reads_the_labels_as_they_are(label, cell, tmp_path):
    x = blobs().x_train[:20]
    np.save(tmp_path / "x.npy", x[:1])
    write_predictions(GKDEClassifier().fit(x, [label] * 20).model_, tmp_path / "x.npy", tmp_path / "out.csv")
    text = (tmp_path / "out.csv").read_text(encoding="utf-8")
    assert text.startswith("\ufeff")
    assert f'0,"{cell}",' in text
