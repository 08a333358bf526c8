"""Paths, Pillow images and photos of any size as an estimator's inputs."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits

from continual_jax.data import load_dataset
from continual_jax.data.photos import as_images
from gkde_jax import GKDEClassifier
from oddl_jax import ODDLClassifier

SETTINGS = {"backbone": "identity", "config": {"stream.image_side": 8}}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Digits in files of many sizes, a third of them stored on their side, with their labels."""
    root, digits, paths = tmp_path_factory.mktemp("photos"), load_digits(), []
    for i in np.flatnonzero(digits.target < 3)[:90]:
        image = Image.fromarray(np.uint8(digits.images[i] * 15)).resize((70 + i % 20, 80 + i % 7))
        exif, path = Image.Exif(), root / str(digits.target[i]) / f"{i:03}.{'png' if i % 2 else 'jpg'}"
        if i % 3 == 0:
            image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
        path.parent.mkdir(exist_ok=True)
        image.save(path, exif=exif)
        paths.append(path)
    return sorted(paths), [path.parent.name for path in sorted(paths)]


@pytest.fixture(scope="module")
def model(photos):
    return GKDEClassifier(**SETTINGS).fit(*photos)


def test_paths_are_learned_as_a_command_reads_their_folder(photos, model):
    data = load_dataset(str(photos[0][0].parents[1]), holdout=0, shape=(8, 8))
    pixels = np.asarray(data.x_train)
    expected = GKDEClassifier(backbone="identity").fit(pixels, data.y_train).predict_proba(pixels)
    paths = photos[0]
    with Image.open(paths[0]) as closed:
        unread = [closed, *map(Image.open, paths[1:])]
    for x in (paths, iter(paths), np.array(paths, str), pd.Series(map(str, paths)), unread):
        np.testing.assert_array_equal(model.predict_proba(x), expected)
    assert all(image.tile for image in unread), "their pixels must not stay in memory"
    for image in unread:
        image.close()
    assert model.predict(paths[-1]).tolist() == ["2"]
    at_their_own_size = load_dataset(str(paths[0].parents[1]), holdout=0).x_train
    np.testing.assert_array_equal(model.predict_proba(at_their_own_size), expected)


def test_images_in_memory_are_turned_and_fitted_as_their_files_are(photos):
    paths = [path for path in photos[0] if path.suffix == ".png"]
    expected = np.asarray(as_images(paths, (8, 8, 1)))
    images = [Image.open(io.BytesIO(path.read_bytes())) for path in paths]
    arrays = [np.rot90(np.asarray(image), -1 if image.getexif() else 0) for image in images]
    channels_first = [np.stack([array] * 3) for array in arrays]
    for x in (images, [image.convert("RGBA") for image in images], arrays, channels_first):
        np.testing.assert_array_equal(as_images(x, (8, 8, 1)), expected)
    floats = np.asarray(as_images([array / 255 for array in arrays], (8, 8, 1)))
    assert floats.dtype == np.float32
    np.testing.assert_allclose(floats * 255, expected, atol=5)
    deep = np.asarray(as_images([Image.fromarray(np.uint16(array) * 16) for array in arrays], (8, 8, 1)))
    assert deep.dtype == np.uint16
    np.testing.assert_allclose(deep / 16, expected, atol=5)


def test_a_batch_of_photos_is_resized_but_one_of_other_small_images_is_a_mistake(model):
    digits = load_digits()
    small, y = np.uint8(digits.images[digits.target < 3][:30] * 15), digits.target[digits.target < 3][:30]
    assert model.score(small.repeat(12, 1).repeat(12, 2), y.astype(str)) > 0.9
    for wrong in (small[:, :7], np.zeros((100, 120, 3), np.uint8)):
        with pytest.raises(ValueError, match="takes samples of shape"):
            model.predict(wrong)


def test_large_photos_get_the_commands_size():
    assert as_images([Image.new("RGB", (300, 90)), Image.new("L", (70, 500))], None).shape == (2, 256, 256, 3)


def test_a_stream_of_paths_gains_a_class(photos):
    paths, y = map(np.array, photos)
    model, old = ODDLClassifier(**SETTINGS), y != "2"
    model.partial_fit(paths[old], y[old]).partial_fit(paths[~old], y[~old])
    assert model.score(paths, y) > 0.95


def test_a_bad_photo_is_named_and_nothing_is_learned(photos, model, tmp_path):
    good, before = photos[0][0], model.model_
    (tmp_path / "cut.jpg").write_bytes(good.read_bytes()[:300])
    closed = Image.new("L", (9, 9))
    closed.close()
    for bad, message in [
        (tmp_path / "cut.jpg", "cut.jpg"),
        ("a sentence", "'a sentence': No such file.*Text in X"),
        (tmp_path, "load_dataset reads folders"),
        (None, r"X\[1\] is not a path"),
        (closed, r"X\[1\].*closed"),
        (Image.new("L", (0, 0)), r"X\[1\] is empty"),
        (np.full((9, 9), np.nan), r"X\[1\] holds NaN"),
        (np.zeros((9, 9, 5)), r"X\[1\] is not a grey or a colour image"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.partial_fit([good, bad], ["0", "new"])
    assert model.model_ is before
    with pytest.raises(ValueError, match="not images or text"):
        as_images([good], (64,))


def test_embeddings_are_where_the_kernel_measures_distances(photos, model):
    z, head = model.embed(photos[0]), model.predictor_.head
    anchors = np.asarray(head.anchors)[np.asarray(head.shares) > 0]
    assert z.shape == (90, 64)
    assert cdist(z, anchors).min(1).mean() < 0.4 * cdist(z, z).mean()
    np.testing.assert_allclose(model.embed(photos[0][3:4]), z[3:4], atol=1e-4)
