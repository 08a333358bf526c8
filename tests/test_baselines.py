import jax
import numpy as np
import pytest
from helpers import accuracy, blobs, features, predict, scores, teach
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import NearestCentroid

from continual_jax.baselines import BASELINES
from continual_jax.model import Model
from continual_jax.storage.models import load_model, save_model
from continual_jax.storage.store import Store

NETWORK = {"hidden": 32, "learning_rate": 0.01}
SMALL = {
    "finetune": NETWORK,
    "replay": NETWORK | {"memory_size": 200},
    "joint": NETWORK,
    "ranpac": {"width": 200},
}


def baseline(name, data, **overrides):
    kind = BASELINES[name]
    config = kind.config_type.create(overrides=SMALL.get(name, {}) | overrides)
    model = Model.create(kind, config, data.x_train, np.arange(6))
    for task in range(3):
        model = teach(model, data.x_train[data.y_train // 2 == task], data.y_train[data.y_train // 2 == task])
    return model


@pytest.mark.parametrize("name", BASELINES)
def test_only_fine_tuning_forgets_and_all_reload(name, tmp_path):
    data = blobs(size=155)
    model = baseline(name, data)
    assert accuracy(model, data) < 0.7 if name == "finetune" else accuracy(model, data) > 0.93
    save_model(model, Store(tmp_path))
    loaded = load_model(Store(tmp_path), BASELINES.values())[0]
    np.testing.assert_array_equal(scores(loaded, data.x_test).logits, scores(model, data.x_test).logits)


def test_streaming_methods_equal_their_batch_forms():
    data = blobs(spread=0.5)
    x, y = np.float64(data.x_train), data.y_train
    np.testing.assert_array_equal(
        predict(baseline("ncm", data), data.x_test), NearestCentroid().fit(x, y).predict(data.x_test)
    )
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(x, y).predict_proba(data.x_test)
    np.testing.assert_allclose(
        scores(baseline("slda", data, ridge=1e-7), data.x_test).probabilities(), expected, atol=1e-4
    )

    model = baseline("ranpac", data, ridge=0.5)
    state = jax.device_get(model.state)
    train, test = (
        np.maximum((np.float64(features(model.backbone, a)) - state["centre"]) @ state["projection"], 0)
        for a in (x, data.x_test)
    )
    gram = train.T @ train
    weights = np.linalg.solve(gram + 0.5 * np.diag(gram).mean() * np.eye(200), train.T @ np.eye(6)[y])
    np.testing.assert_allclose(scores(model, data.x_test).logits, test @ weights, atol=1e-3)
