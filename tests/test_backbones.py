import functools

import numpy as np
import pytest
from helpers import features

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
