import importlib.util
import json
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from etils import epath
from helpers import blobs, save_npz
from PIL import Image

from continual_jax import devices
from continual_jax.data import load_dataset
from continual_jax.data.checks import as_inputs
from continual_jax.data.dataset import hold_out_files
from continual_jax.data.images import Images
from continual_jax.data.npz import read_inputs

FIXTURES = Path(__file__).parent / "fixtures"


def write(path, shade=0, size=(10, 10)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (shade, 0, 0)).save(path)


@pytest.mark.parametrize("test_name", ["test", "Val"])
def test_a_folder_as_people_keep_it(tmp_path, test_name):
    for shade, name in enumerate(["007", "7", "café"]):
        write(tmp_path / "train" / name / "a.PNG", shade)
        write(tmp_path / "train" / name / "more/猫.bmp", shade, (30, 20))
        write(tmp_path / test_name / unicodedata.normalize("NFD", name) / "b.png", shade)
        for clutter in (".DS_Store", "._a.PNG", "Thumbs.db", "notes.txt"):
            (tmp_path / "train" / name / clutter).write_text("clutter")
    write(tmp_path / "train/__MACOSX/a.png")
    write(tmp_path / "train/.ipynb_checkpoints/a.png")
    data = load_dataset(str(tmp_path))
    assert data.y_train.tolist() == ["007", "007", "7", "7", "café", "café"]
    assert data.y_test.tolist() == ["007", "7", "café"]
    assert data.x_train.shape == (6, 10, 10, 3)
    assert np.asarray(data.x_train)[:, 0, 0, 0].tolist() == [0, 0, 1, 1, 2, 2]
    write(tmp_path / "train/7/a.PNG", 99)
    assert load_dataset(str(tmp_path)).fingerprint() != data.fingerprint()


def held_shades(folder, seed=0):
    return set(np.asarray(load_dataset(str(folder), seed).x_test)[:, 0, 0, 0].tolist())


def test_a_files_place_in_the_hold_out_outlasts_growth_and_renaming(tmp_path):
    for i in range(60):
        write(tmp_path / "bc"[i % 2] / f"{i}.bmp", i)
    held = held_shades(tmp_path)
    assert 5 < len(held) < 20
    assert held != held_shades(tmp_path, seed=1)
    assert load_dataset(str(tmp_path)).held_out
    whole = load_dataset(str(tmp_path), holdout=0)
    assert (len(whole.x_train), whole.held_out) == (60, False)

    (tmp_path / "b").rename(tmp_path / "z")
    for i in range(60, 120):
        write(tmp_path / "acz"[i % 3] / f"0{i}.bmp", i)
    for i in range(1, 60, 2):
        write(tmp_path / f"c/copy of {i}.bmp", i)
    assert held_shades(tmp_path) & set(range(60)) == held
    assert not held_shades(tmp_path) & set(
        np.asarray(load_dataset(str(tmp_path)).x_train)[:, 0, 0, 0].tolist()
    )


def test_small_and_unlucky_classes_keep_their_training_files():
    y = np.repeat(np.arange(600), [9, 10] * 300)
    hashes = np.random.default_rng(0).integers(256, size=(len(y), 16), dtype=np.uint8)
    x = Images(None, np.arange(len(y)), hashes, (1, 1, 1), np.dtype(np.uint8))
    data = hold_out_files(x, y, 0.2, 0)
    held = np.bincount(data.y_test, minlength=600)
    assert (held[::2].max(), held[1::2].max()) == (0, 4)
    assert held[1::2].mean() == pytest.approx(2, abs=0.2)
    assert set(data.x_test.rows) < set(hold_out_files(x, y * 0, 0.2, 0).x_test.rows)
    assert np.bincount(hold_out_files(x, y, 0.9, 0).y_train, minlength=600).min() == 1


def test_photographs_are_brought_to_one_size(tmp_path):
    write(tmp_path / "a/wide.png", size=(300, 90))
    assert load_dataset(str(tmp_path)).x_train.shape == (1, 256, 256, 3)


def test_tiny_imagenets_layout(tmp_path):
    root = tmp_path / "tiny-imagenet-200"
    for name in ("train/n1/images/a", "train/n2/images/b", "val/images/v0", "val/images/v1", "test/images/t"):
        write(root / f"{name}.JPEG")
    (root / "val/val_annotations.txt").write_text("v1.JPEG\tn1\t0\t0\t9\t9\r\nv0.JPEG\tn2\t0\t0\t9\t9\r\n")
    data = load_dataset(str(tmp_path))
    assert (data.y_train.tolist(), data.y_test.tolist()) == (["n1", "n2"], ["n2", "n1"])


def test_medmnists_names(tmp_path):
    x, y = np.arange(96, dtype=np.uint8).reshape(6, 4, 4), np.arange(6, dtype=np.uint8)[:, None]
    rows = {"train": slice(3), "val": slice(3, 4), "test": slice(4, 6)}
    arrays = {f"{split}_{k}": v[rows[split]] for split in rows for k, v in {"images": x, "labels": y}.items()}
    np.savez(tmp_path / "med.npz", **arrays)
    data = load_dataset(str(tmp_path / "med.npz"))
    assert (data.y_train.tolist(), data.y_test.tolist(), data.held_out) == ([0, 1, 2], [4, 5], False)
    np.testing.assert_array_equal(data.x_train[..., 0], x[:3])
    np.testing.assert_array_equal(read_inputs(epath.Path(tmp_path / "med.npz")), x[4:])


def test_unknown_file_types_get_the_supported_ones(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/table.xlsx").write_text("1,2")
    with pytest.raises(ValueError, match=r"table.xlsx is not of a supported type.*npz.*csv.*folder.*TFDS"):
        load_dataset(str(tmp_path / "a/table.xlsx"))
    with pytest.raises(ValueError, match="no images of a supported type: JPEG, PNG"):
        load_dataset(str(tmp_path))


def test_bad_archives(tmp_path):
    data = blobs()
    whole = save_npz(tmp_path / "whole.npz", data).read_bytes()
    (tmp_path / "cut.npz").write_bytes(whole[:5000])
    np.savez(tmp_path / "pickled.npz", x_train=data.x_train, y_train=data.y_train.astype(object))
    np.savez(tmp_path / "unlabelled.npz", x_train=data.x_train)
    np.savez(tmp_path / "narrow.npz", **vars(data) | {"x_test": data.x_test[:, 1:]})
    for name, message in {
        "cut": "cut off",
        "pickled": "pickled objects",
        "unlabelled": "no y_train",
        "narrow": "shape",
    }.items():
        with pytest.raises(ValueError, match=f"{name}.npz.* {message}"):
            load_dataset(str(tmp_path / f"{name}.npz"))


def test_channel_layouts():
    assert as_inputs(np.zeros((2, 3, 8, 9))).shape == (2, 8, 9, 3)
    with pytest.raises(ValueError, match="ambiguous"):
        as_inputs(np.zeros((2, 3, 8, 3)))


def check_tiny_digits():
    from sklearn.datasets import load_digits

    data, digits = load_dataset("tiny_digits"), load_digits()
    got = np.concatenate([data.x_train, data.x_test]).reshape(40, -1)
    assert len(data.x_train) == 30
    pairs = zip(got.tolist(), [*data.y_train, *data.y_test], strict=True)
    assert sorted(pairs) == sorted(zip((digits.data[:40] * 15).tolist(), digits.target[:40], strict=True))


def test_prepared_tfds_data(monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(FIXTURES / "tfds"))
    check_tiny_digits()
    assert "tensorflow" not in sys.modules
    with pytest.raises(ValueError, match="not a TFDS data set"):
        load_dataset("mnsit")


def copy_tiny_digits(monkeypatch, folder, change):
    """A copy of the prepared data, whose description `change` has edited."""
    monkeypatch.setenv("TFDS_DATA_DIR", str(folder))
    copy = shutil.copytree(FIXTURES / "tfds", folder, dirs_exist_ok=True) / "tiny_digits/1.0.0"
    info = json.loads((copy / "dataset_info.json").read_text())
    (copy / "dataset_info.json").write_text(json.dumps(info | change(info)))
    return copy


def test_tfds_data_without_a_test_split_gets_a_hold_out(monkeypatch, tmp_path):
    copy_tiny_digits(monkeypatch, tmp_path, lambda info: {"splits": info["splits"][:1]})
    monkeypatch.setattr("continual_jax.data.dataset._FEWEST_TO_HOLD_OUT", 2)
    data = load_dataset("tiny_digits", holdout=0.4)
    assert data.held_out
    assert 0 < len(data.y_test) == 30 - len(data.y_train)
    assert not len(load_dataset("tiny_digits", holdout=0).y_test)


def test_tfds_data_prepared_as_tfrecord(monkeypatch, tmp_path):
    from array_record.python.array_record_data_source import ArrayRecordDataSource

    copy = copy_tiny_digits(monkeypatch, tmp_path, lambda info: {"fileFormat": "tfrecord"})
    for path in sorted(copy.glob("*.array_record-*")):
        records, shard = (
            ArrayRecordDataSource(str(path)),
            copy / path.name.replace("array_record", "tfrecord"),
        )
        examples = [records[row] for row in range(len(records))]
        shard.write_bytes(b"".join(len(e).to_bytes(8, "little") + bytes(4) + e + bytes(4) for e in examples))
        path.unlink()
    check_tiny_digits()
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"train files .* cut off"):
        load_dataset("tiny_digits")


def test_every_host_gets_all_tfds_labels(monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(FIXTURES / "tfds"))
    alone, sent = load_dataset("tiny_digits"), []
    monkeypatch.setattr(devices, "num_hosts", lambda: 2)
    monkeypatch.setattr(devices, "highest", lambda value: value)
    # The hosts take turns: the first records what it sends, and the second receives that.
    for host, gather in enumerate(
        [lambda x: sent.append(x) or np.stack([x, x]), lambda x: np.stack([sent.pop(0), x])]
    ):
        monkeypatch.setattr("jax.process_index", lambda host=host: host)
        monkeypatch.setattr(devices.multihost_utils, "process_allgather", gather)
        data = load_dataset("tiny_digits")
    assert data.fingerprint() == alone.fingerprint()


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is not None, reason="TensorFlow is installed")
def test_a_manual_tfds_download_is_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    with pytest.raises(ValueError, match=r"^.*by hand.*ILSVRC2012_img_train.*$"):
        load_dataset("imagenet2012")


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is not None, reason="TensorFlow is installed")
@pytest.mark.parametrize("name", ["mnist", "fashion_mnist", "cifar10", "cifar100", "imagenette/160px-v2"])
def test_unprepared_tfds_data_gives_the_install_command(name, monkeypatch, tmp_path):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    with pytest.raises(ValueError, match="pip install tensorflow-cpu"):
        load_dataset(name)


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is None, reason="needs the prepare extra")
def test_preparing_tfds_data(monkeypatch, tmp_path):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", "import fixtures.tiny_digits"], cwd=FIXTURES.parent, check=True)
    check_tiny_digits()
