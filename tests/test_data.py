import importlib.util
import io
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from helpers import blobs, save_npz
from PIL import Image

from continual_jax.data import load_dataset
from continual_jax.data.checks import as_inputs
from continual_jax.data.images import decode

FIXTURES = Path(__file__).parent / "fixtures"
RAMP = np.uint8(np.add.outer(np.arange(16) * 10, np.arange(24) * 4))


def write(path, shade=0, size=(10, 10)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (shade, 0, 0)).save(path)


def encoded(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(Image.fromarray(np.rot90(RAMP)), "JPEG", quality=100, exif=exif)


@pytest.mark.parametrize(
    "data",
    [
        *(encoded(Image.fromarray(RAMP).convert(mode), "PNG") for mode in ("L", "LA", "P", "RGB", "RGBA")),
        *(encoded(Image.fromarray(RAMP), format, lossless=True) for format in ("BMP", "GIF", "TIFF", "WEBP")),
        *(encoded(Image.fromarray(np.uint16(RAMP) * 257), format) for format in ("PNG", "TIFF", "PPM")),
        encoded(Image.fromarray(np.float32(RAMP / 255)), "TIFF"),
        encoded(Image.fromarray(RAMP).convert("CMYK"), "JPEG", quality=100),
        encoded(Image.fromarray(RAMP.repeat(3, 0).repeat(3, 1)), "PNG"),
        rotated(),
    ],
    ids=lambda _: "",
)
@pytest.mark.parametrize("channels", [1, 3])
def test_every_form_of_an_image_decodes_alike(data, channels):
    np.testing.assert_allclose(
        np.int32(decode("", data, (16, 24, channels))), np.dstack([RAMP] * channels), atol=2
    )


def test_transparent_pixels_are_white():
    assert (decode("", encoded(Image.new("RGBA", (4, 4), (9, 50, 9, 0)), "PNG"), (4, 4, 3)) == 255).all()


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


def test_bare_class_folders_get_a_seeded_stratified_hold_out(tmp_path):
    for i in range(30):
        write(tmp_path / "ab"[i >= 10] / f"{i}.png", i, (300, 90))
    splits = [load_dataset(str(tmp_path), seed) for seed in (0, 0, 1)]
    assert splits[0].x_train.shape == (24, 256, 256, 3)
    assert splits[0].y_test.tolist() == list("aabbbb")
    assert splits[0].fingerprint() == splits[1].fingerprint() != splits[2].fingerprint()
    assert len(load_dataset(str(tmp_path), holdout=0).x_train) == 30


def test_tiny_imagenets_layout(tmp_path):
    root = tmp_path / "tiny-imagenet-200"
    for name in ("train/n1/images/a", "train/n2/images/b", "val/images/v0", "val/images/v1", "test/images/t"):
        write(root / f"{name}.JPEG")
    (root / "val/val_annotations.txt").write_text("v1.JPEG\tn1\t0\t0\t9\t9\r\nv0.JPEG\tn2\t0\t0\t9\t9\r\n")
    data = load_dataset(str(tmp_path))
    assert (data.y_train.tolist(), data.y_test.tolist()) == (["n1", "n2"], ["n2", "n1"])


@pytest.mark.parametrize(
    "name", ["a/empty.jpg", "a/cut.png", "a/cut.jpg", "a/phone.heic", "loose.png", "a/huge.bmp"]
)
def test_a_bad_image_is_named(tmp_path, name):
    write(tmp_path / "a/good.png")
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8))
    bmp = encoded(noise, "BMP")
    content = {"a/cut.png": encoded(noise, "PNG")[:900], "a/cut.jpg": encoded(noise, "JPEG")[:900]}
    content["a/huge.bmp"] = bmp[:18] + np.int32([40_000, 40_000]).tobytes() + bmp[26:]
    (tmp_path / name).write_bytes(content.get(name, b""))
    with pytest.raises(ValueError, match=name):
        np.asarray(load_dataset(str(tmp_path), holdout=0).x_train)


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


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is not None, reason="TensorFlow is installed")
@pytest.mark.parametrize("name", ["mnist", "fashion_mnist", "cifar10", "cifar100"])
def test_unprepared_tfds_data_gives_the_install_command(name, monkeypatch, tmp_path):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    with pytest.raises(ValueError, match="pip install tensorflow-cpu"):
        load_dataset(name)


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is None, reason="needs the prepare extra")
def test_preparing_tfds_data(monkeypatch, tmp_path):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", "import fixtures.tiny_digits"], cwd=FIXTURES.parent, check=True)
    check_tiny_digits()
