"""Predicting after every sample, and following changes of meaning."""

import itertools

import numpy as np
import pytest
import threadpoolctl
from helpers import blobs, classifier, contains_a_sample, features, float64_probabilities, saved_digest
from scipy.spatial.distance import cdist

from continual_jax.numerics.blas import one_blas_thread
from continual_jax.storage.store import Store
from gkde_jax import GKDEClassifier, PoolConfig
from gkde_jax.ridge import correctors, schedule
from oddl_jax import ODDLClassifier

DATA = blobs(size=400, test_size=50)
X, Y = DATA.x_train, DATA.y_train
HARD = blobs(size=100, spread=0.6)
#: With this there is no refit from 490 samples to 590.
NO_REFIT = {"pool.refit_each_until": 32, "pool.refit_growth": 0.25}
DEFAULTS = pytest.mark.parametrize("variant", ["gkde", "oddl"])


def loop(model, x, y):
    answers = []
    for i in range(len(y)):
        answers.append(model.predict(x[i : i + 1])[0])
        model.partial_fit(x[i : i + 1], y[i : i + 1])
    return answers


def test_refits_come_by_count_and_stay_within_reach():
    for config in (PoolConfig(), PoolConfig(correctors=True, refit_each_until=0, refit_growth=2.0)):
        plan = list(itertools.islice(schedule.refits(config, 0), 100))
        for earlier, (arrived, learned) in itertools.pairwise(plan):
            assert learned <= arrived <= earlier.learned + schedule.most_waiting(config)
            for start in (earlier.learned, learned - 1):
                assert next(schedule.refits(config, start)) == (arrived - start, learned - start)


def test_appended_samples_match_a_float64_regression():
    x, y = HARD.x_train, HARD.y_train
    model = GKDEClassifier(config=NO_REFIT | {"pool.balance": 0.0, "pool.spheres": 0.0}).fit(x[:490], y[:490])
    fit = model.model_.follower.fit
    for start in range(490, 554, 8):
        model.partial_fit(x[start : start + 8], y[start : start + 8])
    assert len(model.model_.waiting.y) == 64

    base, real = fit.predictor, np.asarray(fit.predictor.shares) > 0
    new, queries = (
        np.float64(base.whiten(features(model.model_.backbone, a))) for a in (x[490:554], HARD.x_test)
    )
    points, count = np.r_[np.float64(base.anchors)[real], new], real.sum()
    gram, across = (
        np.exp(-float(base.sharpness) * cdist(a, points, "sqeuclidean")) for a in (points, queries)
    )
    ridge, old = float(fit.ridge), np.float64(base.weights)[real]
    gram += np.diag(np.r_[3e-3 + ridge / (490 * np.float64(base.shares)[real]), np.full(64, 0.02 + ridge)])
    targets = gram[:, :count] @ old
    targets[count:] = np.eye(16)[base.columns[model.model_.class_numbers(y[490:554])]]
    expected = (across @ np.linalg.solve(gram, targets))[
        :, base.columns[model.model_.class_numbers(np.arange(6))]
    ]
    np.testing.assert_allclose(
        model.predict_proba(HARD.x_test), float64_probabilities(expected, base.confidence), atol=2e-3
    )


def test_correctors_match_the_recursion_in_float64():
    rng = np.random.default_rng(0)
    z, errors = rng.standard_normal((64, 2), np.float32), rng.standard_normal((64, 3), np.float32)
    state = correctors.Correctors.empty(2, 3, np.float32(9))
    state = state.step(np.full((32, 3), 1 / 3, np.float32), z[:32], errors[:32], errors[:32])[1]
    got, expected = state._residuals(z[32:], errors[32:]), np.float64(errors)
    bumps = np.exp(-correctors._SHARPNESSES[1] * cdist(z, z, "sqeuclidean") / 9)
    for i in range(64):
        expected[i] -= 0.5 * (bumps[i, :i] * correctors._DECAYS[1] ** np.arange(i)[::-1]) @ expected[:i]
    np.testing.assert_allclose(got[1, :, 1], expected[32:], atol=1e-4)


@DEFAULTS
def test_a_sample_counts_at_once_and_refits_are_rare(variant, monkeypatch):
    model, x = classifier(variant).fit(X[Y < 5], Y[Y < 5]), DATA.x_test[DATA.y_test == 5]
    model.predict(x)
    fits, fit = [], model.method_type.fit
    monkeypatch.setattr(model.method_type, "fit", lambda *a: fits.append(1) or fit(*a))
    assert np.mean(model.partial_fit(X[Y == 5][:1], [5]).predict(x) == 5) > 0.5
    rises = []
    for i in np.flatnonzero(Y < 5)[:40]:
        before, label = model.predict_proba(X[i : i + 1])[0], (Y[i] + 1) % 5
        rises.append(
            model.partial_fit(X[i : i + 1], [label]).predict_proba(X[i : i + 1])[0, label] > before[label]
        )
    assert sum(rises) >= 38  # Where a step ends, its other samples count anew too.
    for i in range(4):
        model.test_then_train(X[i : i + 1], Y[i : i + 1])
    assert len(fits) <= 1


@DEFAULTS
def test_the_latest_class_is_not_favoured(variant):
    order, model = np.argsort(HARD.y_train, kind="stable"), classifier(variant)
    model.set_params(config=model.config | NO_REFIT)
    for rows in np.split(order[:590], 59):  # Just short of a refit.
        model.partial_fit(HARD.x_train[rows], HARD.y_train[rows])
    assert (model.model_.on_schedule.waiting.y == 5).sum() >= (90 if variant == "gkde" else 10)
    queries = blobs(size=100, spread=0.6, test_size=200).x_test
    # Its true share is a sixth. Until the refit it gets less, but must not be lost.
    assert 1 / 12 < np.mean(model.predict(queries) == 5) < 1 / 6 + 0.02


@pytest.mark.parametrize(
    "make", [lambda: classifier("gkde"), lambda: ODDLClassifier("stream")], ids=["gkde", "oddl-stream"]
)
def test_test_then_train_equals_the_loop(make, tmp_path):
    x, y = X[:330] + 2 * HARD.x_train[:330], np.array(list("abcdef"))[np.r_[Y[:220], 5 - Y[220:330]]]
    whole, single = make(), make().partial_fit(x[:1], y[:1])
    answers = np.r_[whole.test_then_train(x[:150], y[:150]), whole.test_then_train(x[150:], y[150:])]
    assert answers.tolist() == ["", *loop(single, x[1:], y[1:])]
    assert 0.3 < np.mean(answers == y) < 0.9
    whole.save(tmp_path)
    for model in (whole, type(whole).load(tmp_path)):
        np.testing.assert_allclose(model.predict_proba(X[:16]), single.predict_proba(X[:16]), atol=1e-3)


def test_a_whole_block_answers_as_its_steps_do():
    x, y = HARD.x_train, HARD.y_train
    whole, steps = (GKDEClassifier(config={"pool.correctors": True}).fit(x[:400], y[:400]) for _ in range(2))
    later = blobs(size=100, spread=0.6, test_size=54)
    x, y = later.x_test * np.where(np.arange(324) % 50, 1, 30)[:, None], later.y_test
    parts = [steps.test_then_train(x[i : i + 81], y[i : i + 81]) for i in range(0, 324, 81)]
    assert whole.test_then_train(x, y).tolist() == np.concatenate(parts).tolist()
    np.testing.assert_allclose(whole.predict_proba(x), steps.predict_proba(x), atol=1e-3)


def test_the_stream_preset_follows_runs_and_exports_no_sample(tmp_path):
    y, model = np.arange(600) // 40 % 2, ODDLClassifier("stream")
    assert np.mean(model.test_then_train(X[:600], y) == y) > 0.85
    model.export(tmp_path)
    manifest, parts = Store(tmp_path).load()
    assert not manifest["holds_raw_samples"]
    assert not contains_a_sample(parts, features(model.model_.backbone, X[:600]))


@pytest.mark.parametrize("meaning", [[1, 2, 3, 4, 5, 0], [1, 0, 2, 3, 4, 5]], ids=["all", "two"])
def test_a_changed_meaning_replaces_the_old_one_which_can_return(meaning, tmp_path):
    new, model = np.array(meaning), classifier("oddl").fit(X[:1000], Y[:1000])
    model.partial_fit(X[1000:1300], new[Y[1000:1300]])
    assert model.score(DATA.x_test, new[DATA.y_test]) > 0.97
    model.export(tmp_path)
    for each in (model, ODDLClassifier.load(tmp_path)):
        each.partial_fit(X[1300:1450], Y[1300:1450])
        assert each.score(DATA.x_test, DATA.y_test) > 0.97
        assert ([event.kind for event in each.events_], each.n_components_) == (["changed", "returned"], 2)
    assert 1000 < model.events_[0].position < 1150 < 1300 < model.events_[1].position
    whole = classifier("oddl").fit(X[:1450], np.r_[Y[:1000], new[Y[1000:1300]], Y[1300:1450]])
    assert saved_digest(whole.model_) == saved_digest(model.model_)


def test_a_change_leaves_the_classes_of_earlier_tasks():
    first, later = np.flatnonzero(Y < 3), np.flatnonzero(Y >= 3)
    new = np.array([0, 1, 2, 4, 5, 3])
    model = classifier("oddl").fit(
        X[np.r_[first, later]], np.r_[Y[first], Y[later[:800]], new[Y[later[800:]]]]
    )
    assert [event.kind for event in model.events_] == ["new", "changed"]
    assert model.score(DATA.x_test, new[DATA.y_test]) > 0.97


@pytest.mark.parametrize("seed", range(3))
def test_noise_and_task_orders_change_no_meaning(seed):
    rng, steps = np.random.default_rng(seed), np.arange(len(Y))
    noisy = np.where((rng.random(len(Y)) < 0.3) & (steps > 300 * seed), rng.integers(6, size=len(Y)), Y)
    assert classifier("oddl").fit(X, noisy).events_ == []
    for key in (Y // 2, Y // 2 + 3 * (steps % 3), Y // 2 + 0.3 * rng.standard_normal(len(Y)), X[:, seed]):
        order = np.argsort(key, kind="stable")
        for labels in (Y, noisy):
            assert {event.kind for event in classifier("oddl").fit(X[order], labels[order]).events_} <= {
                "new"
            }


@pytest.mark.parametrize(
    ("kind", "preset", "first"),
    [(GKDEClassifier, "default", 1), (GKDEClassifier, "stream", 17), (ODDLClassifier, "stream", 1)],
)
def test_a_wild_first_row_does_no_harm_one_sample_at_a_time(kind, preset, first):
    model = kind(preset).partial_fit(np.r_[np.full((1, 12), 1e9), X[1:first]], Y[:first])
    for i in range(first, 200):
        model.partial_fit(X[i : i + 1] + 9999 * (i == 190), Y[i : i + 1])
    assert model.score(DATA.x_test, DATA.y_test) > 0.97


def test_blas_gets_its_threads_back_whichever_fit_ends_first():
    def threads():
        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}

    with threadpoolctl.threadpool_limits(2, "blas"):
        first, second = one_blas_thread(), one_blas_thread()
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert threads() == {1}
        second.__exit__(None, None, None)
        assert threads() == {2}
