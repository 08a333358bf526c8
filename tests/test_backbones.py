import functools
import re

import numpy as np
import pytest
from helpers import features
from sklearn.datasets import load_digits

from continual_jax.backbones import Backbone
from continual_jax.data.checks import as_inputs
from continual_jax.settings import BackboneConfig, Config

PIXELS = np.random.default_rng(0).integers(256, size=(20, 12, 14, 3), dtype=np.uint8)


def fitted(x, **settings):
    return Backbone.fit(Config(backbone=BackboneConfig(filters=16, **settings)), as_inputs(x))


def extractor(x, **settings):
    return functools.partial(features, fitted(x, **settings))


def test_patch_features_match_float64():
    backbone = fitted(PIXELS)
    state, image = backbone.record["patches"], PIXELS[0] / 255
    patches = np.array([image[i : i + 6, j : j + 6].ravel() for i in range(7) for j in range(9)])
    patches -= patches.mean(1, keepdims=True)
    patches /= np.sqrt(patches.var(1, keepdims=True) + state["floor"])
    responses = patches @ state["filters"].reshape(-1, 16) - state["offsets"]
    expected = np.sqrt(state["pooling"] @ np.maximum(np.c_[responses, -responses] - 1, 0))
    assert responses.std() == pytest.approx(1, abs=0.1)
    np.testing.assert_allclose(features(backbone, PIXELS[:1])[0], expected.ravel(), atol=2e-3)


COLOUR = np.random.default_rng(0).integers(256, size=(80, 16, 19, 3), dtype=np.uint8)


def gaussian_windows(positions, cells):
    offsets = (np.arange(positions) + 0.5) * cells / positions - np.arange(cells)[:, None] - 0.5
    return np.exp(-2 * offsets**2)


def pooled_energies(responses, rows, columns):
    energies = np.maximum(np.concatenate([responses, -responses], 2), 0) ** 2
    rows, columns = (weights / weights.sum(1, keepdims=True) for weights in (rows, columns))
    return np.cbrt(np.einsum("ih,jw,hwf->ijf", rows, columns, energies))


def test_two_layers_match_float64():
    backbone = fitted(COLOUR)
    first, second = (backbone.record["patches"][name] for name in ("first", "second"))

    def encode(image):
        patches = np.array([[image[i : i + 4, j : j + 4].ravel() for j in range(16)] for i in range(13)])
        patches = (patches - patches.mean(2)[..., None]) / np.sqrt(patches.var(2)[..., None] + first["floor"])
        responses = patches @ first["filters"] - first["offsets"]
        cells = pooled_energies(responses, gaussian_windows(13, 7), gaussian_windows(16, 8)) @ first["basis"]
        patches = np.array([[cells[i : i + 2, j : j + 2].ravel() for j in range(5)] for i in range(6)])
        responses = patches @ second["filters"] - second["offsets"]
        return pooled_energies(responses, gaussian_windows(6, 2), gaussian_windows(7, 3)[:2, :5])

    plain, mirrored = encode(COLOUR[0] / 255), encode(COLOUR[0, :, ::-1] / 255)
    expected = np.concatenate([(plain + mirrored) @ second["even"], (plain - mirrored) @ second["odd"]], 2)
    np.testing.assert_allclose(features(backbone, COLOUR[:1])[0], expected.ravel(), atol=2e-3)


def test_two_layers_tell_left_from_right_most_where_images_face_one_way():
    facing = COLOUR // 4
    facing[:, :, :5] += 150
    both_ways = np.concatenate([facing[:40], facing[40:, :, ::-1]])
    backbones = [fitted(x) for x in (facing, both_ways)]
    assert [backbone.record["patches"]["second"]["odd"].shape[1] for backbone in backbones] == [4, 2]
    z = features(backbones[1], both_ways)
    assert ((z - z.mean(0)) @ (z[:20].mean(0) - z[40:60].mean(0)) > 0).tolist() == [True] * 40 + [False] * 40
    alike = extractor(both_ways, mirror=True)
    np.testing.assert_allclose(alike(facing), alike(facing[:, :, ::-1]), atol=1e-4)


def test_one_image_is_enough_for_two_layers_and_one_layers_settings_keep_one():
    assert np.isfinite(extractor(COLOUR[:1])(COLOUR)).all()
    assert "second" not in fitted(COLOUR, grid=2).record["patches"]
    with pytest.raises(ValueError, match=r"backbone\.grid is for one"):
        fitted(COLOUR, grid=2, layers=2)


def test_mirroring_makes_left_and_right_alike():
    plain, mirrored = extractor(PIXELS), extractor(PIXELS, mirror=True, channels=8)
    np.testing.assert_allclose(mirrored(PIXELS), mirrored(PIXELS[:, :, ::-1]), atol=1e-5)
    assert not np.allclose(plain(PIXELS), plain(PIXELS[:, :, ::-1]), atol=1e-2)


@pytest.mark.parametrize("name", ["patches", "identity", "mlp"])
def test_the_pixels_type_and_layout_have_no_effect(name):
    grey = PIXELS[..., 0]
    from_bytes = extractor(grey, name=name)
    expected = from_bytes(as_inputs(grey))
    for x in (grey / 255, np.float32(grey)[..., None], grey[:, None]):
        np.testing.assert_allclose(extractor(x, name=name)(as_inputs(x)), expected, atol=5e-3)
        np.testing.assert_allclose(from_bytes(as_inputs(x)), expected, atol=5e-3)


def test_only_the_start_of_the_stream_is_used():
    x = np.resize(PIXELS, (600, 12, 14, 3))
    np.testing.assert_array_equal(extractor(x)(PIXELS), extractor(np.r_[x[:500], 255 - x[500:]])(PIXELS))


DIGITS = load_digits().images[:200, ..., None] / 16
SCALES = {
    "bytes": np.uint8(DIGITS * 255),
    "words": np.uint16(DIGITS * 65535),
    "0 to 1": DIGITS,
    "0 to 255": np.float32(DIGITS * 255),
    "0 to 255, int": np.int64(DIGITS * 255),
    "0 to 255, uint16": np.uint16(DIGITS * 255),
    "0 to 65535": DIGITS * 65535,
    "12 bits": np.uint16(DIGITS * 4095),
    "0 to 16": DIGITS * 16,
    "divided twice": DIGITS / 255,
    "standardised": (DIGITS - DIGITS.mean()) / DIGITS.std(),
    "-1 to 1": 2 * DIGITS - 1,
    "Hounsfield": np.int16(DIGITS * 1100 - 1000),
}
USUAL = ["bytes", "words", "0 to 1", "0 to 255"]


@pytest.mark.parametrize("first", SCALES)
def test_every_pairing_of_scales_is_right_or_refused(first):
    backbone, accepted = fitted(SCALES[first], name="identity", center=False), set()
    expected = features(backbone, SCALES[first])
    for second, x in SCALES.items():
        try:
            got = features(backbone, x)
        except ValueError as error:
            assert re.search("ran from about .+ to .+ run from .+ to ", str(error))  # noqa: PT017
        else:
            np.testing.assert_allclose(got, expected, atol=5e-3, err_msg=second)
            accepted.add(second)
    assert accepted >= {first, *(USUAL if first == "bytes" else USUAL[:2] if first in USUAL else [])}
    for image in [*SCALES[first], 0 * SCALES[first][0]]:
        features(backbone, image[None])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("0 to 255", "0 to 1"),
        ("0 to 1", "0 to 255"),
        ("standardised", "0 to 1"),
        ("bytes", "standardised"),
        ("-1 to 1", "bytes"),
    ],
)
def test_one_image_on_another_scale_is_refused(first, second):
    with pytest.raises(ValueError, match="ran from about"):
        features(fitted(SCALES[first], name="identity"), SCALES[second][:1])


def test_stray_pixels_and_noise_do_not_change_the_scale_and_white_overrides_it():
    x = SCALES["0 to 255"].copy()
    x[0, 0, 0], x[1, 0, 0] = -0.5, 900
    backbone = fitted(x, name="identity", center=False)
    np.testing.assert_allclose(features(backbone, SCALES["bytes"]), DIGITS.reshape(200, -1), atol=5e-3)
    noisy = DIGITS + np.random.default_rng(0).normal(0, 0.15, DIGITS.shape)
    np.testing.assert_allclose(
        features(fitted(DIGITS, name="identity", center=False), noisy), noisy.reshape(200, -1), atol=1e-6
    )
    assert features(fitted(x, name="identity", center=False, white=4), DIGITS).max() == 0.25
