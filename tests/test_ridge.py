import tracemalloc

import jax
import numpy as np
import pytest
from helpers import (
    accuracy,
    blobs,
    contains_a_sample,
    features,
    float64_probabilities,
    new_model,
    predict,
    scores,
    teach,
    trained,
)
from scipy.spatial.distance import cdist

from continual_jax.data import Dataset
from continual_jax.numerics.batching import pad_rows
from continual_jax.numerics.moments import Groups, Ranges
from continual_jax.scores import Scores, class_table
from continual_jax.storage.models import model_parts
from gkde_jax import GKDE, GKDEConfig, PoolConfig
from gkde_jax.ridge import summary as summaries
from gkde_jax.ridge.ward import merge_neighbours

TASKS = [[0, 1], [2, 3], [4, 5]]


def summarise(x, y, pieces=1, weights=None, **settings):
    """The method, and its state after the samples."""
    method = GKDE(GKDEConfig(pool=PoolConfig(**settings)))
    state = method.init(x.shape[1], 6)
    for rows in np.array_split(np.arange(len(x)), pieces):
        batch = (pad_rows(a[rows], 1024) for a in (x, y, np.ones(len(y)) if weights is None else weights))
        state = method.update(state, *batch)[0]
    return method, jax.device_get(method.end_task(state))


def anchors_of(summary):
    """The points, weights and labels of the anchors in use."""
    points, mass, _, groups = (np.asarray(column)[summary.anchors.mass > 0] for column in summary.anchors)
    return points, mass, np.asarray(summary.groups.labels)[groups]


def merged(x, limit, groups=0):
    ones = pad_rows(np.ones(len(x), np.float32), 64)
    return jax.device_get(
        jax.jit(merge_neighbours)(pad_rows(x, 64), ones, ones, np.zeros(64, int) + groups, limit)
    )


def within_scatter(x, y):
    offsets = np.concatenate([x[y == c] - x[y == c].mean(0, dtype=np.float64) for c in np.unique(y)])
    return offsets.T @ offsets


@pytest.mark.parametrize(("size", "limit"), [(2, 9), (3, 9), (41, 100), (41, 5), (64, 1)])
def test_merged_anchors_are_means_of_at_least_two_samples(size, limit):
    x = np.random.default_rng(size).standard_normal((size, 4), np.float32)
    mass, peak, homes, _ = merged(x, limit)
    assert 0 < (mass > 0).sum() <= limit
    assert (mass[mass > 0] >= 2).all()
    assert (peak[mass > 0] == 1).all()
    np.testing.assert_array_equal(mass, np.bincount(homes[:size], minlength=64))


def test_merging_finds_separate_modes_and_keeps_groups_apart():
    data = blobs(classes=4, size=16, spread=20)
    assert len(set(zip(merged(data.x_train, 4)[2], data.y_train, strict=True))) == 4
    groups = np.arange(64) % 3
    assert len(set(zip(merged(data.x_train, 1, groups).homes, groups, strict=True))) == 3


def test_merging_takes_many_pairs_and_groups_in_a_round():
    data = blobs(classes=20, size=50)
    state = GKDE(GKDEConfig()).init(12, 20)
    state = jax.jit(summaries.add, static_argnums=1)(
        state, Groups.locate, data.x_train, 0 * data.y_train, data.y_train, np.ones(1000, np.float32)
    )
    state, rounds = jax.jit(summaries.merge, static_argnums=1)(state, PoolConfig(), 1)
    assert 400 < (state.anchors.mass > 0).sum() <= 500
    assert rounds < 40


@pytest.mark.parametrize("pieces", [1, 7])
def test_weighted_running_statistics_match_float64(pieces):
    data = blobs()
    x, y, weights = (
        data.x_train + np.float32(100),
        data.y_train,
        np.random.default_rng(0).integers(4, size=480),
    )
    state = summarise(x, y, pieces, weights, anchors_per_class=10)[1]
    x, y = x.repeat(weights, 0), y.repeat(weights)
    np.testing.assert_allclose(np.tril(state.scatter), np.tril(within_scatter(x, y)), rtol=1e-3, atol=0.02)
    points, mass, labels = anchors_of(state)
    for label, mean in zip(state.groups.labels[:6], state.groups.means, strict=False):
        expected = x[y == label].mean(0, dtype=np.float64)
        assert (mass[labels == label].sum(), (labels == label).sum()) == ((y == label).sum(), 10)
        np.testing.assert_allclose(
            [mean, np.average(points, 0, mass * (labels == label))], [expected] * 2, rtol=1e-6
        )


def test_scores_match_a_float64_kernel_regression():
    data = blobs(spread=0.7)
    x, y = np.float64(data.x_train), data.y_train
    method, state = summarise(
        data.x_train, y, shrinkage=0.3, sharpness=1.5, ridge=0.3, balance=0.0, spheres=0.0
    )
    points, counts, labels = anchors_of(state)

    ranges = np.ptp(x, axis=0)
    covariance = within_scatter(x, y)
    shape = 0.7 * covariance + 0.3 * np.mean(np.diag(covariance) / ranges**2) * np.diag(ranges**2)
    offsets = points - np.stack([x[y == c].mean(0) for c in range(6)])[labels]
    bandwidth = shape * np.mean((offsets @ np.linalg.inv(shape) * offsets).sum(1)) / (2 * 1.5)

    def kernel(a):
        return np.exp(-0.5 * cdist(a, points, "mahalanobis", VI=np.linalg.inv(bandwidth)) ** 2)

    weights = np.linalg.solve(kernel(points) + np.diag(0.3 / counts + 3e-3), np.eye(6)[labels])
    expected = kernel(data.x_test) @ weights
    predictor = method.predictor(state)
    got = predictor.scores(data.x_test)
    near = predictor.replace(confidence=predictor.confidence._replace(reach=np.float32(1e30)))
    np.testing.assert_allclose(
        near.scores(data.x_test).probabilities(), float64_probabilities(expected, near.confidence), atol=2e-3
    )

    root = np.linalg.cholesky(np.linalg.inv(bandwidth))
    means = np.stack([x[y == c].mean(0) for c in range(6)])
    z, centres = ((a - points.mean(0)) @ root for a in (data.x_test, means))
    variance = (((x - means[y]) @ root) ** 2).mean()
    overall = np.linalg.inv(centres.T @ centres / 6 / variance + np.eye(12))
    relative = (z @ overall * z).sum(1) - cdist(z, centres, "sqeuclidean").min(1)
    relative /= (centres**2).sum() / 6 + variance
    np.testing.assert_allclose(got.familiarity, expected.max(1) + relative.clip(-4, 1) / 4, atol=0.02)


def test_memory_is_bounded_and_a_returning_class_is_merged():
    data = blobs(size=300)
    model = new_model("gkde", data.x_train, **{"pool.anchors_per_class": 40, "pool.max_anchors": 150})
    for half in (slice(0, 900), slice(900, None)):
        for classes in TASKS:
            rows = np.isin(data.y_train[half], classes)
            model = teach(model, data.x_train[half][rows], data.y_train[half][rows])
    _, mass, labels = anchors_of(model.state)
    assert model.num_components == 3
    assert np.bincount(labels, mass).tolist() == [300] * 6
    assert 100 < len(mass) <= 150
    assert accuracy(model, data) > 0.97


def test_the_state_holds_no_sample():
    data = blobs()
    model = trained("gkde", data, TASKS)
    assert not model.holds_raw_samples
    assert not contains_a_sample(model_parts(model), features(model.backbone, data.x_train))


@pytest.mark.parametrize("variant", ["gkde", "oddl"])
@pytest.mark.parametrize("size", [13, 17, 18, 21, 41])
def test_an_anchor_and_a_residual_never_add_up_to_a_sample(variant, size):
    data = blobs(size=size)
    model = trained(variant, data, TASKS).without_samples()
    draft, samples = model.method.draft(model.state), features(model.backbone, data.x_train)
    used = draft.residuals.variance > 0
    offsets = draft.residuals.sums[used] / draft.residuals.variance[used][:, None] ** 0.5
    guesses = (draft.anchors.points[:, None] + np.r_[offsets, -offsets]).reshape(-1, samples.shape[1])
    assert used.sum() <= 6 * (size // 4)
    assert cdist(guesses, samples).min() > 0.01 * samples.std()


@pytest.mark.parametrize("variant", ["gkde", "oddl"])
def test_names_units_and_origins_do_not_change_the_result(variant):
    data = blobs(spread=0.7)
    plain = trained(variant, data, TASKS)
    names, units = np.array([40, 7, 99, 3, 12, 5]), 2.0 ** np.linspace(-20, 20, 12).round()
    x_train, x_test = ((x + np.float64(1e6)) * units for x in (data.x_train, data.x_test))
    changed = Dataset(x_train, names[data.y_train], x_test, names[data.y_test])
    model = trained(variant, changed, [names[task] for task in TASKS])
    assert 0.5 < accuracy(plain, data) < 0.99
    np.testing.assert_array_equal(predict(model, x_test), names[predict(plain, data.x_test)])
    assert model.num_components == plain.num_components


@pytest.mark.parametrize("variant", ["gkde", "oddl"])
@pytest.mark.parametrize("value", [-9999, 1e9])
def test_one_wild_sample_does_not_poison_the_model(variant, value):
    data = blobs(size=200)
    data.x_train[data.y_train.argmin()] = value
    assert accuracy(trained(variant, data, TASKS), data) > 0.97


def test_only_rare_and_far_values_are_tamed():
    x = np.tile(np.linspace(0, 1, 100, dtype=np.float32)[:, None], 8)
    x[0, 0], x[1, 1], x[2, 2], x[:30, 3], x[:, 4] = 9999, -999, 5, 9999, np.arange(100) == 7
    x[5, 0] = 1e9
    expected = x.copy()
    expected[[0, 5], 0], expected[1, 1] = 1, 0
    np.testing.assert_array_equal(x.clip(*Ranges.empty(8).fences(x, np.ones(100, np.float32), 100)), expected)


def test_learns_classes_that_no_plane_separates():
    rng = np.random.default_rng(0)
    x = np.c_[rng.uniform(-1, 1, (1000, 2)), np.full(1000, 5.0)]
    y = np.int32(x[:, 0] * x[:, 1] > 0)
    data = Dataset(x[:800], y[:800], x[800:], y[800:])
    assert accuracy(trained("gkde", data, [[0], [1]]), data) > 0.93


def checkerboard(rng, size):
    x = rng.random((size, 2))
    return np.pad(x, [(0, 0), (0, 10)]), (8 * x).astype(int).sum(1) % 2


def spreads(rng, size):
    y = rng.integers(2, size=size)
    return rng.standard_normal((size, 12)) * (1 + 1.5 * y[:, None]), y


@pytest.mark.parametrize(("draw", "least"), [(checkerboard, 0.89), (spreads, 0.96)])
def test_the_kernel_suits_fine_structure_and_spread(draw, least):
    rng = np.random.default_rng(0)
    data = Dataset(*draw(rng, 4000), *draw(rng, 1000))
    assert accuracy(trained("gkde", data, [[0], [1]]), data) > least


def test_few_samples_a_feature_keep_the_covariance_shrunk():
    data = blobs(size=50, dimension=300, spread=0.2)
    assert accuracy(trained("gkde", data, [range(6)]), data) > 0.85


def test_the_bandwidth_adapts_to_correlated_noise():
    data, rng = blobs(spread=1.5), np.random.default_rng(1)
    direction = 100 * rng.standard_normal(12)
    x_train, x_test = (x + rng.standard_normal((len(x), 1)) * direction for x in (data.x_train, data.x_test))
    data = Dataset(x_train, data.y_train, x_test, data.y_test)
    fixed = accuracy(trained("gkde", data, TASKS, **{"pool.shrinkage": 0.6}), data)
    assert accuracy(trained("gkde", data, TASKS), data) > fixed + 0.05


@pytest.mark.parametrize("variant", ["gkde", "oddl"])
@pytest.mark.parametrize(
    ("classes", "size", "dimension"),
    [
        (1, 30, 12),
        (6, 1, 12),
        pytest.param(3, 5, 300, marks=pytest.mark.slow),
        pytest.param(150, 20, 40, marks=pytest.mark.slow),
    ],
)
def test_awkward_shapes(variant, classes, size, dimension):
    data = blobs(classes, size, dimension, spread=3)
    model = trained(variant, data, np.array_split(np.arange(classes), min(classes, 3)))
    assert accuracy(model, data) > 0.9
    np.testing.assert_allclose(scores(model, data.x_test).probabilities().sum(1), 1)


@pytest.mark.parametrize("variant", ["gkde", "oddl"])
def test_duplicates(variant):
    x, y = np.repeat(np.eye(12)[:3], 100, 0), np.repeat(np.arange(3), 100)
    data = Dataset(x, y, x, y)
    assert accuracy(trained(variant, data, [[0], [1, 2]]), data) == 1


def test_uneven_components_take_no_more_memory_than_their_logits():
    logits = np.random.default_rng(0).standard_normal((50, 2000), np.float32)
    classes = class_table([*np.arange(200)[:, None], np.arange(200, 2000)])
    tracemalloc.start()
    predicted = Scores.from_logits(logits, classes).predict()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert predicted.tolist() == logits.argmax(1).tolist()
    assert peak < 10 * logits.nbytes
