"""The top labels and the scores of `continual-predict`, and `continual-inspect`."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from etils import epath
from forked import command
from helpers import blobs, classifier
from PIL import Image

from continual_jax.run.answers import compare, label_column
from continual_jax.run.predictions import write_predictions
from continual_jax.storage.store import Store
from continual_launch.description import print_model
from gkde_jax import GKDEClassifier

DATA = blobs()
NAMES = np.array(["=sum(1)", "[red]b", "\x1b[2Jc", "NA", "007", "é"])


def table_rows(printed):
    return [re.split(r"\s*│\s*", line)[1:-1] for line in printed.splitlines() if "│" in line]


@pytest.fixture(scope="module")
def numbered():
    return GKDEClassifier().fit(DATA.x_train, DATA.y_train)


def scored(model, source, asked=""):
    source = epath.Path(source)
    column = label_column(model.model_, source, asked)
    predicted = write_predictions(model.model_, source, source.parent / "out.csv", label=column)
    return compare(model.model_, source, column, predicted)


def test_the_command_ranks_labels_and_scores_them(tmp_path):
    model = GKDEClassifier().fit(DATA.x_train, NAMES[DATA.y_train])
    model.save(tmp_path / "model")
    truth = model.predict(DATA.x_test).astype(object)
    truth[np.flatnonzero(truth == "NA")[:5]] = NAMES[2]
    truth[np.flatnonzero(truth == "007")[:3]] = "other", "", ""
    table = pd.DataFrame(DATA.x_test).add_prefix("x")
    table.insert(3, "Kind", truth)
    table.to_csv(tmp_path / "in.csv", index=False)
    done = command("continual-predict", "--model=model", "--input=in.csv", "--label=kind", cwd=tmp_path)

    assert f"Accuracy {112 / 118:.2%}, on 118 labelled inputs" in done.stdout, done.stderr
    rows = table_rows(done.stdout)
    assert rows[:2] == [["other", "not learned", "1"], [r"\x1b[2Jc", "80.00%", "25"]]
    assert ["[red]b", "100.00%", "20"] in rows
    assert rows[-2:] == [[r"\x1b[2Jc", "NA", "5"], ["other", "007", "1"]]
    written, p = (
        pd.read_csv(tmp_path / "predictions.csv", keep_default_na=False),
        model.predict_proba(DATA.x_test),
    )
    assert list(written)[:6] == ["input", "label", "probability", "novelty", "unknown", "label_2"]
    assert written["unknown"].tolist() == model.is_novel(DATA.x_test).tolist()
    assert 0 < written["unknown"].sum() < 20
    assert (written[["label", "label_2", "label_3"]].nunique(axis=1) == 3).all()
    names = [re.sub("^=", "'=", name) for name in model.classes_]
    for suffix, expected in zip(["", "_2", "_3"], np.sort(p).T[::-1], strict=False):
        columns = [names.index(name) for name in written["label" + suffix]]  # Unlikely classes may tie.
        np.testing.assert_array_equal(p[np.arange(120), columns], expected)
        np.testing.assert_allclose(written["probability" + suffix], expected, atol=1e-6)


@pytest.mark.parametrize(("top", "last"), [(1, "unknown"), (50, "probability_6")])
def test_there_are_no_more_top_labels_than_classes(numbered, tmp_path, top, last):
    np.save(tmp_path / "x.npy", DATA.x_test)
    write_predictions(numbered.model_, tmp_path / "x.npy", tmp_path / "out.csv", top)
    assert list(pd.read_csv(tmp_path / "out.csv"))[-1] == last


def test_labels_are_found_in_arrays_and_tables(numbered, tmp_path):
    x, y = DATA.x_test, numbered.predict(DATA.x_test)
    wrong = np.r_[(y[:4] + 1) % 6, y[4:]]
    for arrays in ({"x": x, "y": wrong, "y_test": y}, {"x_test": x, "y_test": wrong.astype(str)}):
        np.savez(tmp_path / "in.npz", **arrays)
        assert scored(numbered, tmp_path / "in.npz").right.total() == 116
    np.savez(tmp_path / "in.npz", x=x, y_test=y)
    assert scored(numbered, tmp_path / "in.npz") is None

    table = pd.DataFrame(x).add_prefix("x")
    labelled = table.assign(label=np.r_[wrong[:-10], [np.nan] * 10])
    labelled.to_csv(tmp_path / "in.csv")
    labelled.to_parquet(tmp_path / "in.parquet")
    for name in ("in.csv", "in.parquet"):
        result = scored(numbered, tmp_path / name)
        assert (result.right.total(), result.totals.total(), result.strangers) == (106, 110, set())
    table.rename(columns={"x0": "label"}).to_csv(tmp_path / "in.csv", index=False)
    assert scored(numbered, tmp_path / "in.csv") is None
    with pytest.raises(ValueError, match="no column 'x1' besides the model's inputs"):
        scored(numbered, tmp_path / "in.csv", "x1")


def test_labels_are_found_in_folders_and_lists_of_images(tmp_path):
    x, root = np.uint8(128 + 12 * DATA.x_train).reshape(-1, 6, 2), tmp_path / "photos"
    model = GKDEClassifier().fit(x, DATA.y_train)
    places = {"test/0/a.png": 0, "test/0/1/b.png": 0, "test/1/c.png": 2, "test/new/d.png": 3, "e.png": 4}
    for place, label in places.items():
        (root / place).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(x[DATA.y_train == label][0]).save(root / place)
    expected = {0: 2, 1: 1, "new": 1}, {0: 2}, {(1, 2): 1, ("new", 3): 1}, {"new"}
    assert scored(model, root) == expected
    assert scored(model, root / "test/new") is None
    pd.DataFrame({"file": list(places), "label": [0, 0, 1, "new", ""]}).to_csv(root / "in.csv", index=False)
    assert scored(model, root / "in.csv") == expected


@pytest.mark.parametrize("variant", ["gkde", "oddl"])
def test_inspection_counts_every_sample_and_needs_no_backbone(variant, tmp_path, capsys):
    model = classifier(variant).set_params(backbone=np.tanh, random_state=3)
    model.fit(DATA.x_train, NAMES[DATA.y_train]).partial_fit(DATA.x_test[:1], ["late"], sample_weight=2.5)
    for save in (model.save, model.export):
        save(tmp_path)
        print_model(Store(tmp_path))
        printed = capsys.readouterr().out
        rows = table_rows(printed)
        for row in (["Backbone", "custom"], ["[red]b", "80"], [r"\x1b[2Jc", "80"], ["late", "2.5"]):
            assert row in rows
        assert ["Holds raw samples", "yes"] in rows
        assert "seed=3" in printed
        assert ("waiting" in printed) == (save == model.save)


def test_inspection_of_old_foreign_and_damaged_models(numbered, tmp_path, capsys):
    print_model(Store(Path(__file__).parent / "fixtures/format-1/oddl"))
    assert ["Format", "1"] in table_rows(capsys.readouterr().out)
    numbered.export(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"method": "mine"}))
    print_model(Store(tmp_path))
    rows = table_rows(capsys.readouterr().out)
    assert all(row in rows for row in (["Method", "mine"], ["Holds raw samples", "no"], ["5"]))
    epath.Path(tmp_path, "parts", manifest["parts"]["predictor"]).rmtree()
    with pytest.raises(ValueError, match="predictor"):
        print_model(Store(tmp_path))
