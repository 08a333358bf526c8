"""The named networks, against features that timm and transformers gave for the real weights.

`fixtures/reference_features.npz` lets that run without PyTorch. With the peers extra installed, the same
comparison is also made live, and running this file as a script writes the fixture.
"""

import dataclasses
import importlib.util
import json
import sqlite3
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from helpers import lowered_products
from PIL import Image
from safetensors.numpy import load_file, save_file

from continual_jax.backbones import Backbone, cache
from continual_jax.backbones.catalogue import build_network, choose_backbone
from continual_jax.backbones.extraction import host_features
from continual_jax.backbones.publisher import Conventions, read_conventions
from continual_jax.backbones.vision import RECIPES, Recipe, crop_and_flip
from continual_jax.backbones.weights import locate_weights
from continual_jax.data.folders import open_images
from continual_jax.settings import BackboneConfig, Config
from gkde_jax import GKDEClassifier, GKDEConfig
from oddl_jax import ODDLClassifier

REFERENCE = Path(__file__).parent / "fixtures/reference_features.npz"
CASES = [("resnet18", 64), ("vit_tiny", 224), ("vit_tiny", 96), ("dinov2_small", 56), ("vit_b16", 64)]
FULL_SIZE = [("resnet18", 224), ("dinov2_small", 224), ("vit_b16", 224)]


def images(side, count=2, seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, side, side, 3), dtype=np.uint8)


def backbone(name, x, **settings):
    overrides = {f"backbone.{key}": value for key, value in (settings | {"name": name}).items()}
    fitted = Backbone.fit(Config.create(overrides=overrides), x)
    return lambda x, cache=None: host_features(fitted, [x], cache)


def pytorch_features(name, side):
    import timm
    import torch
    import transformers

    repository, pixels = RECIPES[name].repository, torch.tensor(images(side)).permute(0, 3, 1, 2) / 255
    if repository.startswith("timm/"):
        size = {"img_size": side} if "vit" in name else {}
        model = timm.create_model(f"hf-hub:{repository}", pretrained=True, num_classes=0, **size).eval()
        mean, std = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
    else:
        network = transformers.AutoModel.from_pretrained(repository).eval()
        processor = transformers.AutoImageProcessor.from_pretrained(repository)
        mean, std = processor.image_mean, processor.image_std

        def model(x):
            return network(
                x, **{"interpolate_pos_encoding": True} if name == "vit_b16" else {}
            ).last_hidden_state[:, 0]

    with torch.no_grad():
        return model((pixels - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]).numpy()


def assert_close(name, side, expected):
    fitted = Backbone.fit(Config(backbone=BackboneConfig(name, image_size=side)), images(side))
    # Without a side, as in format 1, positions are resized as each publisher's own library does it.
    record = {key: value for key, value in fitted.record.items() if key != "side"}
    got = host_features(Backbone.restore(fitted.config, fitted.shape, record, None), [images(side)])
    assert np.linalg.norm(got - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("name", "side"),
    [
        pytest.param(*case, marks=[pytest.mark.slow] * (case[0] == "vit_b16" or case[1] > 96))
        for case in CASES
    ],
)
def test_features_match_the_recorded_reference(name, side):
    assert_close(name, side, np.load(REFERENCE)[f"{name}-{side}"])


@pytest.mark.skipif(importlib.util.find_spec("timm") is None, reason="needs the peers extra")
@pytest.mark.parametrize(("name", "side"), CASES + FULL_SIZE)
def test_features_match_pytorch(name, side):
    assert_close(name, side, pytorch_features(name, side))


def test_new_models_shrink_position_embeddings_as_pillow_does():
    fitted = Backbone.fit(Config(backbone=BackboneConfig("dinov2_small", image_size=112)), images(32))
    grid = load_file(usual_weights("dinov2_small"))["embeddings.position_embeddings"][0, 1:, 0].reshape(
        37, 37
    )
    expected = np.ravel(Image.fromarray(grid).resize((8, 8), Image.Resampling.BICUBIC))
    np.testing.assert_allclose(
        fitted.variables["params"]["network"]["pos_embed"][0, 1:, 0], expected, atol=1e-5
    )


def usual_weights(name):
    return locate_weights(RECIPES[name].repository, RECIPES[name].revision, configs=True)[0]


@pytest.fixture
def weights(tmp_path):
    """A local copy of ResNet-18's weights, and a slightly different one."""
    tensors = load_file(usual_weights("resnet18"))
    for name, factor in [("same", 1), ("other", 1.5)]:
        (tmp_path / name).mkdir()
        save_file(tensors | {"bn1.bias": tensors["bn1.bias"] * factor}, tmp_path / name / "model.safetensors")
    return tmp_path


@pytest.mark.slow
def test_the_cache_is_keyed_on_content_weights_and_preprocessing(weights):
    x, cache = images(32, 4), weights / "cache"

    def stored_after(x, **settings):
        fitted = backbone("resnet18", x, **{"image_size": 32} | settings)
        np.testing.assert_allclose(fitted(x, cache), fitted(x), atol=1e-4)
        return sum(
            sqlite3.connect(p).execute("SELECT count(*) FROM features").fetchone()[0] for p in cache.iterdir()
        )

    assert stored_after(x) == 4
    assert stored_after(x[::-1], weights=str(weights / "same")) == 4
    x[0, 0, 0, 0] ^= 1
    assert stored_after(x) == 5
    assert stored_after(x, weights=str(weights / "other")) == 9
    assert stored_after(x, image_size=40) == 13


def test_a_model_refuses_other_weights(weights):
    x = images(32, 4)
    model = GKDEClassifier(backbone="resnet18", config={"backbone.image_size": 32}).fit(x, [0, 0, 1, 1])
    model.save(weights / "model")
    np.testing.assert_array_equal(
        GKDEClassifier.load(weights / "model", weights / "same").predict_proba(x), model.predict_proba(x)
    )
    with pytest.raises(ValueError, match="not the ones"):
        GKDEClassifier.load(weights / "model", weights / "other")
    with pytest.raises(ValueError, match="do not fit"):
        backbone("vit_tiny", x, weights=str(weights / "same"))


@pytest.mark.parametrize("name", ["resnet18", "vit_tiny", "vit_b16", "dinov2_small"])
def test_the_usual_conventions_are_the_publishers(name):
    path = usual_weights(name)
    assert (read_conventions(path.parent), path.parent.name) == (
        RECIPES[name].conventions,
        RECIPES[name].revision,
    )


@pytest.mark.parametrize(
    ("name", "extra"), [("resnet18", "layer1.2.conv1.weight"), ("vit_tiny", "reg_token")]
)
def test_weights_with_tensors_left_over_are_refused(name, extra, tmp_path):
    save_file(
        load_file(usual_weights(name)) | {extra: np.ones(3, np.float32)}, tmp_path / "model.safetensors"
    )
    with pytest.raises(ValueError, match=f"another network: this backbone has no {extra.replace('.', '_')}"):
        backbone(name, images(32), image_size=32, weights=str(tmp_path))
    # A model that was saved with such weights still opens.
    fitted = Backbone.fit(Config(backbone=BackboneConfig(name, image_size=32)), images(32))
    moved = dataclasses.replace(fitted.config, weights=str(tmp_path))
    assert Backbone.restore(moved, fitted.shape, fitted.record, None).dimension == fitted.dimension


def test_other_weights_bring_their_own_conventions_which_the_model_keeps(tmp_path):
    tensors = load_file(usual_weights("vit_tiny"))
    save_file(tensors | {"norm.bias": tensors["norm.bias"] + 1}, tmp_path / "model.safetensors")
    config, x = (
        Config.create(overrides={"backbone.name": "vit_tiny", "backbone.weights": str(tmp_path)}),
        images(32),
    )
    with pytest.raises(ValueError, match="has no config"):
        Backbone.fit(config, x)
    (tmp_path / "config.json").write_text(
        json.dumps({"pretrained_cfg": {"mean": [0.4] * 3, "std": [0.2] * 3}})
    )
    fitted = Backbone.fit(config, x)
    (tmp_path / "config.json").unlink()
    restored = Backbone.restore(fitted.config, fitted.shape, fitted.record, None)
    assert (
        restored.network.conventions
        == fitted.network.conventions
        == Conventions((0.4,) * 3, (0.2,) * 3, 0.875)
    )


class Pixels(nn.Module):
    dtype: object = None

    def __call__(self, x, train):
        return x


@pytest.mark.parametrize("squash", [False, True])
def test_an_oblong_image_keeps_its_ends_only_if_the_publisher_squashes(squash, monkeypatch, tmp_path):
    image = np.zeros((16, 64, 3), np.uint8)
    image[:, :16] = 255
    monkeypatch.setitem(RECIPES, "vit_b16", Recipe(Pixels(), Conventions((0,) * 3, (1,) * 3, squash=squash)))
    network = build_network(BackboneConfig("vit_b16", image_size=16), image.shape, None)
    Image.fromarray(image).save(tmp_path / "a.png")
    files = Backbone(None, None, None, network, None, None).view(
        open_images([tmp_path / "a.png"], (16, 16, 3))
    )
    for seen in (network.apply({}, image[None] / 255), np.asarray(files) / 255):
        assert seen.mean() == pytest.approx(0.25 * squash, abs=0.01)


@pytest.mark.parametrize("name", ["slim_resnet18", "vit_tiny"])
def test_float32_is_asked_for_in_every_product(name, monkeypatch):
    monkeypatch.setattr("continual_jax.nn.convolution.on_cpu", lambda: False)
    network, x = (
        build_network(BackboneConfig(name, image_size=16), (16, 16, 3), None),
        np.zeros((1, 16, 16, 3)),
    )
    variables = jax.eval_shape(network.init, jax.random.key(0), x)
    products = lowered_products(jax.grad(lambda variables: network.apply(variables, x).sum()), variables)
    assert len(products) > 20
    assert all("HIGHEST" in line for line in products)


def test_the_feature_cache_is_capped(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_FEATURE_CACHE", 200_000)
    rows = np.arange(400 * 512, dtype=np.float32).reshape(20, 20, 512)
    for identity, x in zip("a" * 5 + "b" * 5 + "c" * 10, rows, strict=True):
        np.testing.assert_array_equal(cache.cached_rows(tmp_path, identity, x, lambda x: x), x)
        assert 0 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 200_000
    cache.cached_rows(tmp_path, "c", rows[-1], pytest.fail)


def test_bfloat16_stays_close():
    full, half = (
        backbone("resnet18", images(32), image_size=32, precision=p)(images(32))
        for p in ("float32", "bfloat16")
    )
    assert 0 < np.linalg.norm(full - half) < 0.1 * np.linalg.norm(full)


def test_the_default_follows_the_data():
    shapes = [(300,), (28, 28, 1), (64, 64, 3), (200, 300, 3)]
    assert [choose_backbone(s, GKDEConfig()) for s in shapes] == [
        "identity",
        "patches",
        "patches",
        "dinov2_small",
    ]
    assert choose_backbone((32, 32, 3), GKDEConfig.create("paper-cifar100")) == "resnet18"


def test_augmentation_shifts_and_mirrors():
    ramp = np.broadcast_to(np.arange(16.0)[:, None], (200, 16, 16, 1))
    middles = {
        tuple(row) for row in np.asarray(crop_and_flip(jax.random.key(0), ramp))[:, 8, 7:9, 0].tolist()
    }
    assert middles == {pair for left in range(5, 10) for pair in [(left, left + 1), (left + 1, left)]}


def colours(count):
    """Noisy images whose class is their brightest channel, or none."""
    y = np.arange(count) % 4
    return images(16, count) // 2 + np.uint8(120 * np.eye(4)[y, None, None, :3]), y


@pytest.mark.slow
def test_gkde_fine_tunes_and_stacks_a_resnet_for_each_task(tmp_path):
    x, y = colours(128)
    settings = {"batch_size": 16, "epochs": 6, "num_anchors": 8}
    model = (
        GKDEClassifier("paper", "slim_resnet18", settings)
        .fit(x[y < 2], y[y < 2])
        .partial_fit(x[y > 1], y[y > 1])
    )
    scores = next(model.model_.scores(x))
    assert np.mean(np.where(y < 2, scores.predict(0), scores.predict(1)) == y) > 0.9
    first, second = (jax.tree.leaves(task.variables["batch_stats"])[0] for task in model.model_.state.models)
    assert not np.allclose(first, second)
    model.save(tmp_path)
    np.testing.assert_array_equal(GKDEClassifier.load(tmp_path).predict_proba(x), model.predict_proba(x))


@pytest.mark.slow
def test_oddl_learns_colour_images_with_a_resnet_and_a_convolutional_vae():
    x, y = colours(128)
    settings = {
        "memory_size": 64,
        "round_size": 32,
        "evict": 32,
        "batch_size": 16,
        "generated": 16,
        "steps": 15,
    }
    model = ODDLClassifier("paper", config=settings).fit(x, y)
    assert model.model_.backbone.config.name == "slim_resnet18"
    assert model.score(x, y) > 0.9
    assert model.predictor_.head.generate(2).shape[1:] == (2, 16 * 16 * 3)


if __name__ == "__main__":
    np.savez(REFERENCE, **{f"{name}-{side}": pytorch_features(name, side) for name, side in CASES})
