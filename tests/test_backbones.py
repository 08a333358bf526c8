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
