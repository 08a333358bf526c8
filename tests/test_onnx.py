"""ONNX files, run by onnxruntime."""

import json
import runpy
import sys
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import blobs, classifier, contains_a_sample

from benchmarks.results.serving import serve
from continual_jax import storage
from gkde_jax import GKDEClassifier

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
DATA = blobs()


def served(model, x, folder):
    """Checks the file against the model's export, and returns its metadata."""
    model.export_onnx(folder / "model.onnx")
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    model._fitted = model._fitted._replace(model=model.model_.without_samples())
    expected = {"probabilities": model.predict_proba(x), "novelty": -model.score_samples(x)}
    for (name, values), got in zip(expected.items(), serve(folder, np.asarray(x)), strict=False):
        np.testing.assert_allclose(got, values, atol=1e-3)
        np.testing.assert_allclose(
            session.run([name], {"inputs": np.asarray(x)[:1]})[0], values[:1], atol=1e-3
        )
    return {name: json.loads(value) for name, value in session.get_modelmeta().custom_metadata_map.items()}


def test_vectors_keep_their_labels_and_lose_their_raw_samples(tmp_path, capfd):
    names = np.array(["z", "é", "=a", "b", "0", "M"])
    model = classifier("oddl").partial_fit(DATA.x_train, names[DATA.y_train], classes=["unseen"])
    origin = model.model_.backbone.record["origin"]
    model.partial_fit(DATA.x_test[:7], names[DATA.y_test[:7]])
    samples = np.r_[DATA.x_train, DATA.x_test[:7]] - origin
    assert contains_a_sample(model.predictor_, samples)
    metadata = served(model, DATA.x_test, tmp_path)
    assert np.mean(
        -model.score_samples(DATA.x_test) > metadata.pop("novelty_limits")["0.2"]
    ) == pytest.approx(0.2, abs=0.1)
    assert metadata == {
        "labels": sorted([*names, "unseen"]),
        "holds_raw_samples": False,
    }
    arrays = [onnx.numpy_helper.to_array(a) for a in onnx.load(tmp_path / "model.onnx").graph.initializer]
    assert not contains_a_sample(arrays, samples)
    arrays = [100 * np.float64(a) for a in arrays]  # Whitened samples lie closer together.
    assert contains_a_sample(arrays, 100 * np.asarray(model.predictor_.head.anchors[:1]))
    assert not contains_a_sample(arrays, 100 * model.embed(samples + origin))
    assert not capfd.readouterr().err


def test_a_frame_with_gaps_and_a_small_class(tmp_path):
    frame = pd.DataFrame(DATA.x_train, columns=list("abcdefghijkl"))
    frame.iloc[::5, 2] = np.nan
    model = GKDEClassifier().fit(frame, np.r_[DATA.y_train[:-2], 9, 9])
    metadata = served(model, frame[:20], tmp_path)
    assert (metadata["columns"], metadata["holds_raw_samples"]) == (list(frame), True)


class Pooled(nn.Module):
    """ResNet's padding and pooling, on which the converter needs help."""

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(3, (3, 3), padding="VALID")(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]))
        return nn.max_pool(x, (3, 2), (2, 2), ((1, 1), (0, 0)))


def test_a_network_of_ones_own(tmp_path):
    x = np.uint8(128 + 12 * np.pad(DATA.x_train, [(0, 0), (0, 4)])).reshape(-1, 4, 4, 1)
    assert (
        served(GKDEClassifier(backbone=Pooled()).fit(x, DATA.y_train), x[:20], tmp_path)["resize"] == "crop"
    )


@pytest.mark.slow
def test_two_layers_of_patches_load_without_a_warning(tmp_path, capfd):
    x = np.random.default_rng(0).integers(256, size=(40, 16, 16, 3), dtype=np.uint8)
    served(GKDEClassifier(config={"backbone.filters": 8}).fit(x, np.arange(40) % 2), x[:3], tmp_path)
    assert not capfd.readouterr().err


def test_photos_go_through_to_onnx():
    result = runpy.run_path(str(Path(__file__).parents[1] / "examples/photos_to_onnx.py"))
    assert result["answers"] == ["two", "unknown"]
    np.testing.assert_allclose(
        result["probabilities"], result["model"].predict_proba(result["pixels"]), atol=1e-3
    )


def test_what_cannot_be_exported_says_why_and_leaves_the_old_file(tmp_path, monkeypatch):
    path, x, y = tmp_path / "model.onnx", DATA.x_train, DATA.y_train
    path.write_bytes(b"old")
    for model, message in [
        (GKDEClassifier(backbone=np.tanh).fit(x, y), "backbone=custom.*numpy"),
        (classifier("gkde-paper").fit(x, y), "preset=paper.*novelty"),
        (GKDEClassifier().fit(pd.DataFrame({"town": [f"a{i}" for i in y]}), y), "'town' takes text"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.export_onnx(path)

    model, run = GKDEClassifier().fit(x, y), storage.onnx_graph.run
    monkeypatch.setattr(storage.onnx_graph, "run", lambda *given: [0.99 * a for a in run(*given)])
    with pytest.raises(ValueError, match="answers differ"):
        model.export_onnx(path)
    with pytest.raises(ValueError, match="is a folder"):
        model.export_onnx(tmp_path)
    monkeypatch.delattr(storage, "onnx_graph")
    monkeypatch.setitem(sys.modules, "continual_jax.storage.onnx_graph", None)
    with pytest.raises(ImportError, match="the onnx extra"):
        model.export_onnx(path)
    assert path.read_bytes() == b"old"
