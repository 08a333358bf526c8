"""CSV and Parquet files, and data frames with categories and gaps."""

import jax
import numpy as np
import pandas as pd
import pytest
from forked import command
from helpers import blobs, configure, features
from PIL import Image

from continual_jax.backbones import Backbone
from continual_jax.data import TableOptions, load_dataset, read_in_order, sheets, tables
from continual_jax.data.frames import encode_frame
from continual_jax.experiment import run
from continual_jax.run.predictions import write_predictions
from continual_jax.run.streams import make_stream
from continual_jax.run.taught import sample_ids
from continual_jax.settings import Config, StreamConfig
from gkde_jax import GKDEClassifier
from oddl_jax import ODDLClassifier

DATA = blobs()
NUMBERS = pd.DataFrame(DATA.x_train, columns=list("abcdefghijkl"))
CLEAN = "size,colour,kind\n1.5,red,café\n,dark blue,NA\n-2.25,red,007\n"


@pytest.fixture
def load(tmp_path):
    def load(content, holdout=0, **options):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_dataset(str(tmp_path / "t.csv"), holdout=holdout, table=TableOptions(**options))

    return load


def fitted(frame):
    return Backbone.fit(Config.create(overrides={"backbone.center": False}), encode_frame(frame))


def vectors(backbone, frame):
    return features(backbone, encode_frame(frame, backbone.columns))


def test_a_clean_file(load):
    data = load(CLEAN)
    x = np.asarray(data.x_train)
    assert data.x_train.columns[:2] == (("size", "colour"), ("number", "category"))
    np.testing.assert_array_equal(x[:, 0], [1.5, np.nan, -2.25])
    assert x[0, 1] == x[2, 1] == 0xB1F51A * 2.0**80 != x[1, 1]  # Saved models rest on this hash.
    assert data.y_train.tolist() == ["café", "NA", "007"]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\r\n" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
        "\ufeffSales,,\n,,\n" + CLEAN.replace("\n", "\n\n") + ",,\n  \n",
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("é", "e\u0301").replace(",", " , ").replace("\n", ",\r"),
        CLEAN.replace("1.5", '"1,5"').replace("-2.25", '"-2,25"').replace("\n,", "\nn/a,"),
        ',size,colour,kind\n0,1.5,"red\n",café\n1,?,dark blue,NA\n2,-2.25,red,007',
    ],
)
def test_a_spreadsheets_file_is_the_clean_one(load, content):
    assert load(content).fingerprint() == load(CLEAN).fingerprint()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        (b"PK\3\4\0\0\x81\x8d", "not text"),
        ("1.5,2,x\n3,4,y\n", "no header"),
        ("red,x\nblue,y\nred,x\n", "no header"),
        ("a,a,y\n1,2,x\n", "2 columns are named 'a'"),
        ("id,y\n1,x\n2,x\n", "no inputs"),
        ("Title\n\na,y\n1,x\noops,x\n3,x\n", "row 5, column 'a': 'oops' is not a number"),
        ("a,y\n" + "1,x\n" * 600 + "oops,x\n", "row 602, column 'a'"),
        ('a,y\n"1,234",x\n"5,678",x\n', "'1,234' .* thousands"),
        ("a;y\n1.234;x\n12;x\n", "'1.234' .* thousands"),
        ("a,y\n01/02/2024,x\n", "not a date of the form"),
        ("a,y\n1,x\n1e30,x\n", "row 3.* too large"),
        ("a,b,y\n1,2,x\n1,x\n", "row 3 has 2 cells"),
        ('a,y\n1,"x\n2,y\n', "row 2 has a quote"),
        ("a,y\n1,x\n2,\n", "row 3 has no label"),
        ("a,y\n1,0\n2,NA\n", "row 3 has no label"),
        ("a,y\n1,0.5\n", "'y'.* continuous.*--label"),
        ("a,y\n" + "".join(f"1,{i}\n" for i in range(10_001)), "10,001 classes"),
        ("file,y\nabsent.png,x\n", "row 2: there is no image .*absent.png"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_file_gets_its_cause(load, content, cause):
    with pytest.raises(ValueError, match=f"t.csv: .*{cause}"):
        load(content)


def test_a_table_past_the_limit_is_refused(load, monkeypatch):
    monkeypatch.setattr(tables, "MAX_TABLE_CELLS", 5)
    with pytest.raises(ValueError, match="cells are past the limit of 5"):
        load(CLEAN)


def test_roles_of_columns(load):
    text = "y,user_id,zip,note,ok,day,split\n1,7,10,a,TRUE,1970-01-03,train\n"
    text += "2.0,8,5b,b,false,1970-01-01 12:00,test\n"
    data = load(text, label="Y", categories="zip", ignore="note")
    assert data.x_train.columns.names == ("zip", "ok", "day")
    assert data.x_train.columns.left_out == ("user_id", "note", "split")
    assert (data.x_train.values[0, 1:].tolist(), data.x_test.values[0, 1:].tolist()) == ([1, 2], [0, 0.5])
    assert (data.y_train.tolist(), data.y_test.tolist(), data.held_out) == ([1], [2], False)
    assert load("a,y\n1,1\n", text_labels=True).y_train.tolist() == ["1"]
    assert load("a,y\n1,True\n2,false\n").y_train.tolist() == [True, False]
    with pytest.raises(ValueError, match="no column 'z': its columns are 'size', 'colour', 'kind'"):
        load(CLEAN, label="z")


def test_csv_parquet_and_data_frame_agree(tmp_path):
    frame = pd.DataFrame(
        {
            "n": pd.array([1, None, 3], "Int64"),
            "text": ["a", None, "b"],
            "group": pd.Categorical([None, "x", "y"]),
            "ok": [True, None, False],
            "when": pd.to_datetime(["2024-01-31", None, "2024-02-01"]),
            "y": [5, 6, 5],
        },
        index=[4, 9, 2],
    )
    frame.to_csv(tmp_path / "t.csv"), frame.to_parquet(tmp_path / "t.parquet")
    first, second = (load_dataset(str(tmp_path / name)) for name in ("t.csv", "t.parquet"))
    assert first.fingerprint() == second.fingerprint()
    assert first.x_train.values[2, [0, 3, 4]].tolist() == [3, 0, 19754]
    for columns in (None, first.x_train.columns):
        np.testing.assert_array_equal(encode_frame(frame.drop(columns="y"), columns), first.x_train)
    (tmp_path / "t.parquet").write_bytes((tmp_path / "t.parquet").read_bytes()[:-20])
    with pytest.raises(ValueError, match="cut off"):
        load_dataset(str(tmp_path / "t.parquet"))


def test_rows_keep_their_places_and_ids_as_a_file_of_repeats_grows(load):
    lines = [f"{a},{b}\n" for a, b in np.random.default_rng(0).integers(3, size=(600, 2))] + ["1,9\n"] * 9
    small, large = (load("a,y\n" + "".join(lines[:n]), holdout=0.2) for n in (300, 609))
    assert small.x_test.rows.tolist() == [row for row in large.x_test.rows if row < 300]
    assert len(large.y_test) == pytest.approx(120, abs=25)
    assert 9 not in large.y_test
    known = np.isin(sample_ids(large.x_train, large.y_train), sample_ids(small.x_train, small.y_train))
    np.testing.assert_array_equal(known, large.x_train.rows < 300)

    stream = make_stream(large, StreamConfig(scenario="ordered", num_tasks=3), 0)
    assert np.concatenate([s.rows for _, s in stream.stages]).tolist() == list(range(len(large.y_train)))
    middle, tested = (
        large.x_train.rows[stream.stages[1].samples.rows],
        large.x_test.rows[stream.tests[1].rows],
    )
    assert middle[0] < tested.min() < tested.max() < large.x_train.rows[stream.stages[2].samples.rows[0]]


def test_ordered_deals_out_a_test_split_by_class():
    order = np.argsort(DATA.y_train)
    data = type(DATA)(DATA.x_train[order], DATA.y_train[order], DATA.x_test, DATA.y_test)
    stream = make_stream(data, StreamConfig(scenario="ordered", num_tasks=4), 0)
    assert [np.bincount(test.y).tolist() for test in stream.tests[:2]] == [[20, 10], [0, 10, 20]]


def test_reading_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(sheets, "_CHUNK_CELLS", 1)
    path, text = tmp_path / "t.csv", "a,y\n \n" + "".join(f"{i:<2000},{i % 2}\n" for i in range(1500))
    path.write_text(text)
    x, y = zip(*read_in_order(str(path), Config()), strict=True)
    assert len(x) == 3
    assert (np.concatenate(x)[:, 0].tolist(), np.concatenate(y).tolist()) == ([*range(1500)], [0, 1] * 750)
    for line, cause in [
        ("7,word", "text follows the first rows' numbers"),
        ("word,1", "row 1503, column 'a'"),
    ]:
        path.write_text(text + line)
        with pytest.raises(ValueError, match=cause):
            list(read_in_order(str(path), Config()))


def test_a_table_of_images(load, tmp_path):
    (tmp_path / "photos").mkdir()
    for value in (10, 20):
        Image.new("L", (4, 4), value).save(tmp_path / f"photos/{value}.png")
    data = load("file,author,y\nphotos/20.png,me,b\nphotos\\10.png,me,a\n")
    assert (np.asarray(data.x_train)[:, 0, 0, 0].tolist(), data.y_train.tolist()) == ([20, 10], ["b", "a"])


def test_gaps_are_filled_and_late_values_have_room():
    backbone = fitted(pd.DataFrame({"a": [1.0, 3], "b": [None, 4], "text": ["x", "y"], "late": np.nan}))
    late = pd.DataFrame({"a": [None, 5], "b": [7, None], "text": ["new", None], "late": ["word", 9]})
    x = vectors(backbone, late)
    assert x[:, :5].tolist() == [[2, 7, 0, 0, 1], [5, 4, 9, 1, 0]]
    assert x[:, 5:].reshape(2, 2, 32).any(2).tolist() == [[True, True], [False, False]]
    rows = encode_frame(late, backbone.columns).values
    np.testing.assert_array_equal(jax.jit(Backbone.apply)(backbone, rows), x)
    many = pd.DataFrame({"text": [f"value {i}" for i in range(100)]})
    assert len(np.unique(vectors(fitted(many), many), axis=0)) == 100
    with pytest.raises(ValueError, match="row 1, column 'a': 'oops'"):
        vectors(backbone, late.assign(a=[1, "oops"]))
    with pytest.raises(ValueError, match="'text' holds categories"):
        features(backbone, np.ones((1, 4)))


def test_a_frame_of_numbers_is_its_array():
    by_frame, by_array = (GKDEClassifier().fit(x, DATA.y_train) for x in (NUMBERS, DATA.x_train))
    np.testing.assert_array_equal(by_frame.predict_proba(NUMBERS), by_array.predict_proba(DATA.x_train))
    assert (by_frame.predict(NUMBERS.assign(a=np.nan)) == DATA.y_train).mean() > 0.97
    with pytest.raises(ValueError, match="NaN"), pytest.warns(UserWarning, match="feature names"):
        by_frame.predict(DATA.x_train * np.nan)


def test_the_encoding_does_not_depend_on_the_cuts():
    frame = pd.DataFrame(
        {"a": [np.nan, 1, 2, 6], "text": [np.nan, "secret", "b", "b"], "c": [1, 2, np.nan, 3]}
    )
    cut = ODDLClassifier()
    for row in frame.to_dict("records"):
        cut.partial_fit(pd.DataFrame([row]), [0])
    whole = ODDLClassifier().fit(frame, [0] * 4).model_
    first, second = (
        Backbone.fit(whole.config, m.backbone.described(m.opening.x)) for m in (cut.model_, whole)
    )
    assert first.columns == second.columns == whole.backbone.columns
    np.testing.assert_array_equal(vectors(first, frame), vectors(whole.backbone, frame))


def test_a_growing_file_and_predictions_by_name(tmp_path):
    frame, path, workdir = NUMBERS.assign(y=DATA.y_train), tmp_path / "t.csv", tmp_path / "model"
    frame[:300].to_csv(path)
    recipe = configure("gkde", **{"stream.scenario": "ordered", "stream.num_tasks": 1})
    first = run(*recipe, str(path), workdir)
    frame[frame.columns[::-1]].to_csv(path)
    second = run(*recipe, str(path), workdir, start_from=workdir)
    assert second["skipped_samples"] == first["train_samples"]
    assert first["train_samples"] + second["train_samples"] + second["test_samples"] == 480
    assert second["accuracy"] > 0.97

    frame.to_csv(path)
    model = GKDEClassifier.load(workdir)
    predicted = model.predict(pd.read_csv(path))
    assert (predicted == DATA.y_train).mean() > 0.97
    NUMBERS[NUMBERS.columns[::-1]].assign(extra="x").to_csv(path, index=False, sep=";", decimal=",")
    write_predictions(model.model_, path, tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv").label.tolist() == predicted.tolist()
    NUMBERS.drop(columns="c").to_csv(path)
    with pytest.raises(ValueError, match="no column 'c'"):
        write_predictions(model.model_, path, tmp_path / "out.csv")


def test_categories_are_learned_saved_and_not_exported(tmp_path):
    frame = pd.DataFrame({"noise": DATA.x_train[::-1, 0], "text": [f"secret {y}" for y in DATA.y_train]})
    model = GKDEClassifier().partial_fit(pd.DataFrame({"noise": [0.5], "text": [np.nan]}), [0])
    for rows in (DATA.y_train < 3, DATA.y_train >= 3):
        model.partial_fit(frame[rows], DATA.y_train[rows])
    model.export(tmp_path / "model")
    assert not any(b"secret" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    loaded = GKDEClassifier.load(tmp_path / "model")
    assert (loaded.n_features_in_, loaded.feature_names_in_.tolist()) == (2, ["noise", "text"])
    frame.to_parquet(tmp_path / "t.parquet")
    write_predictions(loaded.model_, tmp_path / "t.parquet", tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv").label.tolist() == DATA.y_train.tolist()


def test_a_command_takes_a_table_in_file_order():
    settings = command("oddl-train", "--dataset=t.csv", "--label=kind", "--settings").stdout.split()
    assert {"--config.stream.scenario=ordered", "--config.stream.label=kind"} <= set(settings)


@pytest.mark.parametrize("count", [16, 480])
def test_wild_values_leave_the_origin_near_the_data(count):
    x = np.float64(DATA.x_train[:count])
    x[:, 1], x[:, 2] = 255 * (np.arange(count) == 3), 1e9 + x[:, 2]
    np.testing.assert_array_equal(Backbone.fit(Config(), x).record["origin"], x.mean(0))
    wild = x.copy()
    wild[0], wild[5, 0] = -1e9, 1e12
    assert abs(Backbone.fit(Config(), wild).record["origin"] - np.median(x, 0)).max() < 2
