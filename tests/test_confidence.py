import jax
import numpy as np
import pytest
from helpers import blobs, classifier, features
from sklearn.datasets import load_digits

from gkde_jax import GKDEClassifier, PoolConfig
from gkde_jax.ridge import leave_one_out
from gkde_jax.ridge.regression import select_all
from gkde_jax.ridge.search import choose
from oddl_jax import ODDLClassifier

DIGITS = load_digits()
X_TEST, Y_TEST = DIGITS.data[1::2], DIGITS.target[1::2]


def digits(size, seed=0):
    x, y, rng = DIGITS.data[::2], DIGITS.target[::2], np.random.default_rng(seed)
    rows = np.concatenate([rng.permutation(np.flatnonzero(y == c))[:size] for c in range(10)])
    return x[rows], y[rows]


def all_anchors(state, classes):
    return select_all(
        *jax.device_get((state.anchors.mass, state.anchors.groups, state.groups.labels[:classes]))
    )


def gaps(model, x, y):
    """Each sample's confidence, and that less 1 if it is right."""
    confidence = model.predict_proba(x).max(1)
    return confidence, confidence - (model.predict(x) == y)


@pytest.mark.parametrize(
    ("size", "least", "most"), [(1, -0.35, 0), *((n, -0.08, 0.08) for n in (2, 3, 5, 12))]
)
def test_confidence_is_honest_with_few_samples(size, least, most):
    found = [gaps(GKDEClassifier().fit(*digits(size, seed)), X_TEST, Y_TEST)[1].mean() for seed in range(3)]
    assert least < np.mean(found) < most


@pytest.mark.parametrize(
    ("classes", "size", "spread"),
    [(2, 300, 0.4), (6, 400, 0.5), pytest.param(500, 8, 1.5, marks=pytest.mark.slow)],
)
def test_confidence_is_honest_with_any_number_of_classes(classes, size, spread):
    errors = []
    for seed in range(3):  # One draw of 600 samples gives the accuracy only to 1.5 points.
        data = blobs(classes, size, spread=spread, seed=seed, test_size=4000 // classes)
        confidence, gap = gaps(GKDEClassifier().fit(data.x_train, data.y_train), data.x_test, data.y_test)
        assert 0.55 < np.mean(confidence - gap) < 0.95
        assert abs(gap.mean()) < 0.08
        errors.append(abs(np.bincount(np.int32(15 * confidence), gap)).sum() / len(gap))
    assert size < 50 or np.mean(errors) < 0.03


def test_three_samples_in_each_of_many_classes_do_not_look_like_two():
    data = blobs(100, 3, spread=1.3, test_size=40)
    confidence, gap = gaps(GKDEClassifier().fit(data.x_train, data.y_train), data.x_test, data.y_test)
    assert 0.4 < np.mean(confidence - gap) < 0.9
    assert abs(gap.mean()) < 0.08


def test_stand_ins_vary_as_much_as_samples_after_anchors_have_merged_again():
    data = blobs(size=400)
    model = GKDEClassifier(config={"pool.anchors_per_class": 16})
    for rows in np.split(np.random.default_rng(0).permutation(2400), 4):
        model.partial_fit(data.x_train[rows], data.y_train[rows])
    model = model.model_.caught_up
    state, fit = model.state, model.method.fit(model.state)
    anchors = all_anchors(state, 6)
    draws = leave_one_out.draw(anchors, 400 + 0 * anchors.mass, np.asarray(state.residuals.mass))
    shares = 1 / anchors.mass[draws.places, None]
    whitened = leave_one_out._residuals(state, fit.predictor, fit.noise, draws, shares)[1]
    centres = np.float64(fit.predictor.anchors[: len(anchors.rows)])
    samples = np.float64(fit.predictor.whiten(features(model.backbone, data.x_train)))
    within = ((samples**2).sum() - anchors.mass @ (centres**2).sum(1)) / len(samples)
    assert (whitened**2).sum(1).mean() == pytest.approx(within, rel=0.05)


def test_random_labels_and_a_share_of_them_give_doubt():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (6000, 12)) * (np.arange(12) < 2)
    for share in (1, 0.3):
        y = np.where(rng.random(6000) < share, rng.integers(2, size=6000), x[:, 0] > 0)
        confidence, gap = gaps(GKDEClassifier().fit(x[:3000], y[:3000]), x[3000:], y[3000:])
        assert abs(gap.mean()) < 0.04
        assert np.quantile(confidence, 0.9) < 1.1 - share / 2


@pytest.mark.parametrize("kind", [GKDEClassifier, pytest.param(ODDLClassifier, marks=pytest.mark.slow)])
def test_far_from_the_data_probabilities_are_the_priors(kind):
    x, y = digits(80)
    kept = (y < 3) | (np.arange(len(y)) % 4 == 0)
    model, noise = kind().fit(x[kept], y[kept]), np.random.default_rng(0).normal(size=(20, 64))
    for scale in (100, 1e6, 1e12):
        np.testing.assert_allclose(
            model.predict_proba(scale * noise), [np.bincount(y[kept]) / kept.sum()] * 20, atol=0.015
        )
        assert model.is_novel(scale * noise, rate=0.001).all()
    assert np.isfinite(jax.grad(lambda x: model.predictor_.log_proba(x)[0, 0])(np.float32(1e6 * noise))).all()


@pytest.mark.parametrize("kind", [GKDEClassifier, ODDLClassifier])
def test_is_novel_keeps_its_rate_as_classes_are_added(kind, tmp_path):
    (x, y), model = digits(80), kind()
    for last in (3, 6, 9):
        model.partial_fit(
            x[(y > last - 3 - (last == 3)) & (y <= last)], y[(y > last - 3 - (last == 3)) & (y <= last)]
        )
        known = X_TEST[last >= Y_TEST]
        assert 0.015 < model.is_novel(known).mean() < 0.09
        assert 0.12 < model.is_novel(known, rate=0.2).mean() < 0.28
        assert last == 9 or model.is_novel(X_TEST[last < Y_TEST]).mean() > 0.6
    model.save(tmp_path)
    np.testing.assert_array_equal(kind.load(tmp_path).is_novel(X_TEST), model.is_novel(X_TEST))
    with pytest.raises(ValueError, match="between 0 and 1"):
        model.is_novel(X_TEST, rate=5)


def test_the_papers_method_has_no_rate_to_keep():
    data = blobs()
    with pytest.raises(ValueError, match="score_samples"):
        classifier("gkde-paper").fit(data.x_train, data.y_train).is_novel(data.x_test)


def test_a_class_stops_being_novel_before_the_next_refit():
    x, y = digits(80)
    model = GKDEClassifier().fit(x[y > 0], y[y > 0])
    assert model.is_novel(X_TEST[Y_TEST == 0]).mean() > 0.6
    assert model.partial_fit(x[y == 0][:12], y[y == 0][:12]).model_.waiting
    assert model.is_novel(X_TEST[Y_TEST == 0]).mean() < 0.15


def test_a_left_out_sample_gets_what_a_float64_refit_without_it_gives(monkeypatch):
    """With a bandwidth that no sample moves, and residuals that are known."""
    data, settings = (
        blobs(spread=0.7),
        {"shrinkage": 1.0, "sharpness": 1.0, "ridge": 0.3, "balance": 0.0, "spheres": 0.0},
    )
    model = (
        GKDEClassifier(config={f"pool.{k}": v for k, v in settings.items()})
        .fit(data.x_train, data.y_train)
        .model_
    )
    state, fit = model.state, model.method.fit(model.state)
    anchors = all_anchors(state, 6)
    count, base, places = len(anchors.rows), fit.predictor, np.arange(0, len(anchors.rows), 20)
    residuals = np.random.default_rng(0).normal(0, 0.5, (len(places), 12)).astype(np.float32)
    monkeypatch.setattr(leave_one_out, "_OUTWARD", 0)
    monkeypatch.setattr(leave_one_out, "_residuals", lambda *_: (residuals, residuals @ base.whitening.T))
    draws = leave_one_out.Draws(places, places, np.ones((len(places), 1), np.float32), places < 0)
    got = jax.jit(leave_one_out.left_out)(
        state, anchors.take(np.arange(count)), base, fit.factor, fit.ridge, fit.noise, draws
    )

    def sums(points, mass, rows, z):
        kernel = np.exp(
            -float(base.sharpness) * ((np.r_[points[rows], [z]][:, None] - points[rows]) ** 2).sum(2)
        )
        gram = kernel[:-1] + np.diag(3e-3 + 0.3 / mass[rows])
        return kernel[-1] @ np.linalg.solve(gram, np.eye(6)[anchors.columns[rows]])

    for place, offset, scores in zip(
        places, residuals @ np.float64(base.whitening).T, got.scores, strict=True
    ):
        points, mass, rows = np.float64(base.anchors[:count]), np.float64(anchors.mass), np.arange(count)
        z, share = points[place] + offset, 1 / mass[place]
        mass[place] -= 1
        points[place] -= offset / mass[place]
        expected = share * sums(points, mass, rows != place, z) + (1 - share) * sums(points, mass, rows, z)
        np.testing.assert_allclose(scores[:6], expected / np.linalg.norm(expected), atol=2e-3)


@pytest.mark.parametrize("seed", range(4))
def test_far_fewer_samples_than_features_do_not_look_separable(seed):
    """Whitening by their own scatter would, and the search must not take that for a gain."""
    rng = np.random.default_rng(seed)
    y, mixing = np.arange(80) % 10, rng.standard_normal((300, 300)) * np.arange(1, 301)[:, None] ** -0.5
    x = (0.17 * rng.standard_normal((10, 300))[y] + rng.standard_normal((len(y), 300))) @ mixing
    state = GKDEClassifier().fit(x, y).model_.state
    anchors = all_anchors(state, 10)
    assert choose(state, anchors, PoolConfig()).shrinkage >= 0.8
