import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import VARIANTS, blobs, classifier, contains_a_sample, features, saved_digest
from scipy import sparse
from sklearn.metrics import get_scorer, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from continual_jax.storage.store import Store
from gkde_jax import GKDEClassifier
from oddl_jax import ODDLClassifier

DATA = blobs(size=101)
X, Y = DATA.x_train, DATA.y_train
ALL = pytest.mark.parametrize("variant", VARIANTS)
DEFAULTS = pytest.mark.parametrize("variant", ["gkde", "oddl"])


@pytest.mark.parametrize("kind", [GKDEClassifier, pytest.param(ODDLClassifier, marks=pytest.mark.slow)])
def test_scikit_learns_checks(kind):
    results = check_estimator(kind(), on_fail=None, on_skip=None)
    assert len(results) > 50
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}


@DEFAULTS
def test_data_frames_string_labels_and_pipelines(variant, tmp_path):
    names = np.array(["007", "é", "=1+1", "b", "a", ""])
    train, test = (pd.DataFrame(x, columns=list("abcdefghijkl")) for x in (X, DATA.x_test))
    classifier(variant).fit(train, pd.Series(names[Y])).save(tmp_path)
    model = type(classifier(variant)).load(tmp_path)
    assert model.classes_.tolist() == sorted(names)
    assert model.score(test, names[DATA.y_test]) > 0.97
    np.testing.assert_array_equal(model.classes_[model.predict_proba(test).argmax(1)], model.predict(test))
    with pytest.raises(ValueError, match="feature names"):
        model.predict(test[test.columns[::-1]])
    pipeline = make_pipeline(StandardScaler(), classifier(variant)).fit(jnp.asarray(X), Y * 10**15 - 7)
    assert pipeline.score(DATA.x_test, DATA.y_test * 10**15 - 7) > 0.97


@DEFAULTS
def test_one_sample_at_a_time(variant):
    model = classifier(variant).partial_fit(X[:1], Y[:1])
    assert model.predict(X[:3]).tolist() == [Y[0]] * 3
    for i in range(1, len(Y)):
        model.partial_fit(X[i : i + 1], Y[i : i + 1])
    assert model.score(DATA.x_test, DATA.y_test) > 0.97


@pytest.mark.parametrize("variant", ["oddl", "oddl-paper"])
def test_oddl_does_not_depend_on_the_cuts(variant):
    cut = classifier(variant)
    for rows in np.split(np.arange(len(Y)), [1, 3, 250, 499, 503]):
        cut.partial_fit(X[rows], Y[rows]).predict(X[:1])
    assert saved_digest(cut.model_) == saved_digest(classifier(variant).fit(X, Y).model_)


@ALL
def test_a_prediction_ignores_the_rest_of_its_batch(variant):
    model = classifier(variant).fit(X, Y)
    crowded = model.predict_proba(np.r_[DATA.x_test[:1], 1e4 * X])[:1]
    np.testing.assert_allclose(model.predict_proba(DATA.x_test[:1]), crowded, atol=1e-4)


@DEFAULTS
def test_new_batch_sizes_stop_compiling(variant, caplog):
    model = classifier(variant).fit(X, Y)
    for size in (1, 2, 4, 8, 16, 32, 64):
        model.predict(X[:size])
    with jax.log_compiles():
        for size in range(1, 65):
            model.predict(X[:size])
        assert "Compiling" not in caplog.text
        for size in range(1, 65):
            model.partial_fit(X[:size], Y[:size])
    assert caplog.text.count("Compiling") <= 10


@ALL
@pytest.mark.parametrize("first", [7, 530])
def test_a_loaded_model_goes_on_exactly_as_before(variant, first, tmp_path):
    y = np.where(np.arange(len(Y)) < first, Y % 3, Y)
    kept = classifier(variant).partial_fit(X[:first], y[:first])
    kept.save(tmp_path)
    loaded = type(kept).load(tmp_path)
    for model in (kept, loaded):
        model.partial_fit(X[first:], y[first:])
    assert saved_digest(loaded.model_) == saved_digest(kept.model_)
    np.testing.assert_array_equal(loaded.predict_proba(X), kept.predict_proba(X))


@ALL
def test_the_export_holds_no_sample_and_predicts_the_same(variant, tmp_path):
    model = classifier(variant).fit(X[:600], Y[:600]).partial_fit(X[600:], Y[600:])
    model.save(tmp_path / "whole")
    model.export(tmp_path / "export")
    samples = features(model.model_.backbone, X)
    for folder, raw in [("whole", variant != "gkde-paper"), ("export", False)]:
        manifest, parts = Store(tmp_path / folder).load()
        assert manifest["holds_raw_samples"] == contains_a_sample(parts, samples) == raw
    # The defaults refit, because their predictors lean on the latest samples.
    exported, live = (m.predict_proba(X) for m in (type(model).load(tmp_path / "export"), model))
    np.testing.assert_array_equal(*((p if "paper" in variant else p.argmax(1)) for p in (exported, live)))


@DEFAULTS
def test_probabilities_are_calibrated_and_novelty_ranks_new_classes(variant):
    data = blobs(classes=12, size=200, dimension=20, spread=0.6, test_size=150)
    known, familiar = data.y_train < 9, data.y_test < 9
    model = classifier(variant).fit(data.x_train[known], data.y_train[known])
    accuracy = model.score(data.x_test[familiar], data.y_test[familiar])
    assert accuracy < 0.9
    assert model.predict_proba(data.x_test[familiar]).max(1).mean() == pytest.approx(accuracy, abs=0.08)
    assert roc_auc_score(familiar, model.score_samples(data.x_test)) > 0.6
    assert model.score_samples(100 * data.x_test).max() < model.score_samples(data.x_test).min()


@ALL
def test_bad_input_changes_nothing(variant):
    model = classifier(variant).fit(X, Y)
    before, last = saved_digest(model.model_), np.arange(len(X))[:, None] == len(X) - 1
    for x, y, message in [
        (np.where(last, np.nan, X), Y + 9, "NaN or infinite values, first in sample 605"),
        (np.where(last, np.inf, X), Y + 9, "NaN or infinite"),
        (np.where(last, 1e300, np.float64(X)), Y + 9, "scale the inputs down"),
        (X[:, :5], Y + 9, "5 features"),
        (X.reshape(-1, 3, 4), Y + 9, "shape"),
        (X, Y[1:], "606 samples but 605 labels"),
        (X[:0], Y[:0], "0 sample"),
        (X, None, "y is None"),
        (X[:2], [1, None], "missing labels"),
        (X[:2], [1, np.nan], "missing labels"),
        (X[:2], ["a", np.nan], "missing labels"),
        (X[:2], ["a", "b"], "labels are like"),
        (X[:2], np.eye(2), "one-hot"),
        (np.zeros((10_001, 12)), np.arange(10_001), "10,001 classes"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.partial_fit(x, y)
    with pytest.raises(ValueError, match="NaN"):
        model.fit(X * np.nan, Y)
    assert saved_digest(model.model_) == before
    assert model.classes_.tolist() == list(range(6))


@ALL
@pytest.mark.parametrize("scale", [1e6, 1e-6])
def test_extreme_units_stay_finite(variant, scale):
    model = classifier(variant).fit(scale * X, Y)
    assert np.isfinite(model.predict_proba(scale * X)).all()
    assert "paper" in variant or model.score(scale * DATA.x_test, DATA.y_test) > 0.97


def test_too_many_features_are_refused():
    with pytest.raises(ValueError, match="200,000 features are past the limit of 16,384"):
        GKDEClassifier().fit(np.eye(2, 200_000), [0, 1])


def test_a_function_as_the_backbone(tmp_path):
    GKDEClassifier(backbone=jnp.tanh).fit(X, Y).save(tmp_path)
    assert GKDEClassifier.load(tmp_path, jnp.tanh).score(DATA.x_test, DATA.y_test) > 0.95
    with pytest.raises(ValueError, match="custom backbone"):
        GKDEClassifier.load(tmp_path)
    with pytest.raises(ValueError, match="not the one"):
        GKDEClassifier.load(tmp_path, jnp.exp)


@pytest.mark.parametrize("variant", ["gkde", "gkde-paper", "oddl-paper"])
def test_a_module_as_the_backbone(variant, tmp_path):
    module = nn.Dense(20)
    variables = module.init(jax.random.key(5), X)
    model = classifier(variant).set_params(backbone=(module, variables)).fit(X, Y)
    model.save(tmp_path)
    assert type(model).load(tmp_path, module).score(DATA.x_test, DATA.y_test) > 0.9
    if variant == "gkde":
        np.testing.assert_allclose(features(model.model_.backbone, X), module.apply(variables, X), atol=1e-5)


def test_an_export_has_no_two_sums_that_differ_by_a_sample(tmp_path):
    # One sample of class 0 comes late, and alone in a new component.
    order = np.argsort(Y, kind="stable")
    x, y = np.r_[X[order], DATA.x_test[:1] + 30], np.r_[Y[order], 0]
    model = classifier("oddl").fit(x, y)
    model.export(tmp_path)
    manifest, parts = Store(tmp_path).load()
    prototypes, groups = (
        parts["state"]["state"]["router"]["prototypes"],
        parts["state"]["state"]["summary"]["groups"],
    )
    assert not manifest["holds_raw_samples"]
    assert model.model_.on_schedule.state.router.prototypes.size > 0
    assert groups["mass"].sum() == len(y)
    for name in ("mass", "means"):
        np.testing.assert_array_equal(prototypes[name], groups[name][: len(prototypes[name])])


@DEFAULTS
@pytest.mark.parametrize(
    ("size", "copies", "weight", "raw"),
    [(2, 1, 1, True), (9, 1, 1, True), (10, 1, 1, False), (1, 40, 1, True), (30, 1, 99, True)],
)
def test_an_export_says_when_it_cannot_hide_a_sample(variant, size, copies, weight, raw, tmp_path):
    rows = np.r_[np.flatnonzero(Y > 0), np.flatnonzero(Y == 0)[:size].repeat(copies)]
    classifier(variant).fit(X[rows], Y[rows], np.r_[np.ones(len(rows) - 1), weight]).export(tmp_path)
    assert Store(tmp_path).manifest()["holds_raw_samples"] == raw


def test_sparse_input_is_refused_before_it_is_made_dense(monkeypatch):
    model = GKDEClassifier().fit(X, Y)
    monkeypatch.setattr(
        sparse.csr_array, "toarray", lambda x: np.zeros(x.shape) if x.shape[0] == 1 else pytest.fail("dense")
    )
    for learn, shape, message in [
        (GKDEClassifier().fit, (2000, 2**20), "1,048,576 features are past"),
        (GKDEClassifier().fit, (2000, 2**18), "262,144 features are past"),
        (GKDEClassifier().fit, (10**6, 2**11), "cells of a sparse matrix"),
        (model.partial_fit, (2000, 2**20), "expecting 12 features"),
    ]:
        with pytest.raises(ValueError, match=message):
            learn(sparse.csr_array(shape), np.arange(shape[0]) % 2)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (np.uint64([2**62, 2**62 + 1]), np.int64([2**62 + 1, -1]), [-1, 2**62, 2**62 + 1]),
        (np.uint64([2**63, 2**63 + 1]), np.int64([5, 7]), [5, 7, 2**63, 2**63 + 1]),
        (np.int64([2**62, 2**62 + 1]), np.float32([1, 2]), [1, 2, 2**62, 2**62 + 1]),
        (np.array(["e\u0301", "b"]), np.array(["\xe9", "c"]), ["b", "c", "e\u0301"]),
        (np.array(["a", "b"], np.dtypes.StringDType()), np.array(["b", "long"], object), ["a", "b", "long"]),
    ],
)
def test_labels_keep_their_identity(first, second, expected, tmp_path):
    model = GKDEClassifier().fit(X[Y < 2], first[Y[Y < 2]]).partial_fit(X[Y > 3], second[Y[Y > 3] - 4])
    model.save(tmp_path)
    assert GKDEClassifier.load(tmp_path).classes_.tolist() == expected
    assert model.score(X[Y > 3], second[Y[Y > 3] - 4]) > 0.97


def test_labels_that_no_type_holds_are_refused():
    with pytest.raises(ValueError, match="no integer type"):
        GKDEClassifier().fit(X[:2], np.uint64([2**63, 1])).partial_fit(X[:1], [-1])


@ALL
def test_declared_classes_have_columns_before_they_have_samples(variant):
    model = classifier(variant).partial_fit(X[Y % 3 == 1], Y[Y % 3 == 1], classes=np.arange(6))
    assert model.classes_.tolist() == list(range(6))
    assert model.predict_proba(X).any(0).tolist() == [False, True, False] * 2
    assert np.isfinite(model.predictor_.log_proba(X[:2])[0]).tolist() == [False, True, False] * 2
    assert np.isfinite(get_scorer("neg_log_loss")(model, X, Y))


def test_settings_cannot_change_while_a_model_learns():
    model = GKDEClassifier().partial_fit(X, Y).set_params(config={"pool.max_anchors": 6144}).partial_fit(X, Y)
    for change, name in [
        ({"config": {"pool.ridge": 1}}, "pool.ridge"),
        ({"preset": "paper", "config": None}, "preset"),
    ]:
        with pytest.raises(ValueError, match=f"{name} has changed"):
            model.set_params(**change).partial_fit(X, Y)


@ALL
def test_a_callers_jax_settings_have_no_effect(variant, tmp_path):
    expected = classifier(variant).fit(X, Y).predict_proba(X[:16])
    with jax.numpy_rank_promotion("raise"), jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",))):
        classifier(variant).fit(X, Y).save(tmp_path)
        model = type(classifier(variant)).load(tmp_path)
        np.testing.assert_array_equal(model.predict_proba(X[:16]), expected)
        log_proba = jax.jit(lambda predictor, x: predictor.log_proba(x))(model.predictor_, X[:16])
    np.testing.assert_allclose(np.exp(log_proba), expected, atol=1e-4)


def test_a_small_fit_leaves_no_sample_waiting():
    data = blobs(size=12)
    assert not GKDEClassifier().fit(data.x_train, data.y_train).holds_raw_samples_
