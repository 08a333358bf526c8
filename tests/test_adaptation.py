"""Adapting a pretrained backbone. DINOv2's first two blocks stand in for it."""

import re
import signal

import jax
import numpy as np
import pytest
from helpers import features, saved_digest
from safetensors.numpy import load_file, save_file
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from sklearn.datasets import load_digits

from benchmarks.results.serving import serve
from continual_jax import experiment
from continual_jax.anytime import Batch
from continual_jax.backbones import Backbone, adapters
from continual_jax.backbones.vision import RECIPES
from continual_jax.backbones.weights import locate_weights
from continual_jax.data import Dataset
from continual_jax.run.signals import Interrupted
from continual_jax.storage.store import Store
from gkde_jax import GKDE, GKDEClassifier, GKDEConfig, adaptation
from oddl_jax import ODDLClassifier

X, Y = load_digits(return_X_y=True)
X = np.uint8(X * 15).reshape(-1, 8, 8, 1)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    recipe, path = RECIPES["dinov2_small"], tmp_path_factory.mktemp("weights") / "model.safetensors"
    tensors = load_file(locate_weights(recipe.repository, recipe.revision)[0])
    save_file({name: a for name, a in tensors.items() if not re.search(r"layer\.([2-9]|1\d)", name)}, path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(
            RECIPES, "dinov2_small", recipe._replace(network=recipe.network.clone(depth=2), small_side=28)
        )
        patch.setattr(adaptation, "_CLEAN", 0)  # So shallow a network tells digits apart too poorly.
        yield {"backbone.name": "dinov2_small", "backbone.weights": str(path), "backbone.adapt_samples": 320}


@pytest.fixture(scope="module")
def adapted(settings):
    return GKDEClassifier(config=settings).fit(X[:500], Y[:500])


def held_out_loss(backbone):
    z = np.float64(features(backbone, X[1000:1200]))
    z /= np.linalg.norm(z, axis=1, keepdims=True)
    logits, y = -cdist(z[:100], z[100:], "sqeuclidean") / 0.2, Y[1000:1200]
    return np.mean(logsumexp(logits, 1) - logsumexp(logits, 1, y[:100, None] == y[100:]))


def test_adapters_add_their_product_to_the_kernels():
    rng = np.random.default_rng(0)
    shapes = {"layer1_0_conv1": (3, 3, 4, 5), "blocks_0_attn_qkv": (6, 18), "blocks_0_mlp_fc1": (6, 7)}
    layers = {name: {"kernel": rng.standard_normal(shape)} for name, shape in shapes.items()}
    pairs = adapters.untrained({"params": {"network": layers}}, 2, rng)
    assert {name: pair["up"].shape for name, pair in pairs.items()} == {
        "layer1_0_conv1": (2, 5),
        "blocks_0_attn_qkv": (6, 18),
    }
    pairs["layer1_0_conv1"]["up"] += 1
    got = adapters.merged({"params": {"network": layers}}, pairs)["params"]["network"]
    layers["layer1_0_conv1"] = {
        "kernel": layers["layer1_0_conv1"]["kernel"]
        + pairs["layer1_0_conv1"]["down"].sum(1).reshape(3, 3, 4, 1)
    }
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), got, layers)


def test_adapting_lowers_the_loss_on_unseen_images(adapted, settings):
    off = {"backbone.adapt": False, "backbone.image_size": 28}
    frozen = GKDEClassifier(config=settings | off).fit(X[:500], Y[:500]).model_.backbone
    backbone = adapted.model_.backbone
    assert (backbone.network.size, "adapters" in frozen.record) == (28, False)
    assert held_out_loss(backbone) < held_out_loss(frozen) - 0.02
    assert backbone.fingerprint != frozen.fingerprint


@pytest.mark.slow
def test_the_softmax_loss_trains_other_adapters(adapted, settings):
    model = GKDEClassifier(config=settings | {"backbone.adapt_loss": "softmax"}).fit(X[:500], Y[:500])
    ours, theirs = (each.model_.backbone.record["adapters"] for each in (adapted, model))
    assert ours.keys() == theirs.keys()
    assert 0 < abs(theirs["blocks_0_attn_proj"]["up"]).max() != abs(ours["blocks_0_attn_proj"]["up"]).max()


@pytest.mark.slow
def test_adapters_are_saved_and_exported_and_stay_as_classes_are_added(adapted, tmp_path):
    adapted.export(tmp_path / "model")
    loaded = GKDEClassifier.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict_proba(X[-8:]), adapted.predict_proba(X[-8:]))
    loaded.export_onnx(tmp_path / "model.onnx")
    np.testing.assert_allclose(serve(tmp_path, X[-8:])[0], loaded.predict_proba(X[-8:]), atol=1e-3)
    later = loaded.partial_fit(X[500:800], Y[500:800] + 10)
    assert later.model_.backbone.fingerprint == adapted.model_.backbone.fingerprint


def test_wrong_labels_are_left_out(settings, monkeypatch):
    monkeypatch.setattr(adaptation, "_CLEAN", 0.75)
    rng, truth = np.random.default_rng(0), np.arange(600) % 5
    x = X[truth] + rng.integers(8, size=(600, 8, 8, 1), dtype=np.uint8)
    backbone = Backbone.fit(GKDEConfig.create(overrides=settings | {"backbone.image_size": 28}), x)

    def planned(noise):
        y = np.where(rng.random(600) < noise, rng.integers(5, size=600), truth)
        return adaptation.plan(backbone, Batch(x, y, np.ones(600)), 0)

    assert len(planned(0).x) == 600
    kept = planned(0.3)
    assert np.mean(cdist(kept.x.reshape(-1, 64), X[:5].reshape(-1, 64)).argmin(1) == kept.classes) > 0.98
    assert planned(1) is None


@pytest.mark.parametrize("labels", [Y[:400] % 2, np.arange(400) // 5, Y[:100]], ids=["two", "five", "few"])
def test_too_little_data_leaves_the_backbone_alone(settings, labels):
    config = settings | {"backbone.image_size": 28}
    assert (
        "adapters" not in GKDEClassifier(config=config).fit(X[: len(labels)], labels).model_.backbone.record
    )


@pytest.mark.slow
def test_oddl_adapts_on_its_opening_however_the_calls_cut_it(settings):
    cut = ODDLClassifier(config=settings).partial_fit(X[:100], Y[:100]).partial_fit(X[100:300], Y[100:300])
    assert cut.holds_raw_samples_
    assert "adapters" not in cut.model_.backbone.record
    cut.partial_fit(X[300:400], Y[300:400])
    whole = ODDLClassifier(config=settings).fit(X[:400], Y[:400])
    assert "adapters" in whole.model_.backbone.record
    assert saved_digest(cut.model_) == saved_digest(whole.model_)
    short = ODDLClassifier(config=settings).fit(X[:300], Y[:300]).model_
    assert (short.opening, "adapters" in short.backbone.record) == (None, True)


def test_an_interrupted_adaptation_resumes_to_the_same_model(settings, tmp_path):
    config = GKDEConfig.create(overrides=settings | {"stream.num_tasks": 1})
    data, steps = Dataset.from_arrays(X[:320], Y[:320]), []

    def interrupt(done, total):
        if done == 4:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Interrupted):
        experiment.run(GKDE, config, data, tmp_path / "cut", on_progress=interrupt)
    experiment.run(GKDE, config, data, tmp_path / "cut", on_progress=lambda *a: steps.append(a))
    experiment.run(GKDE, config, data, tmp_path / "whole")
    assert steps[0] == (5, 10)
    assert Store(tmp_path / "cut").manifest()["parts"] == Store(tmp_path / "whole").manifest()["parts"]
    assert not (tmp_path / "cut/adaptation").exists()


def test_methods_that_do_not_adapt_refuse_the_setting():
    with pytest.raises(ValueError, match=r"backbone\.adapt is for"):
        GKDEConfig.create("paper", {"backbone.adapt": True})
