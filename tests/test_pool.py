import numpy as np
import pytest
from helpers import accuracy, blobs, contains_a_sample, new_model, predict, scores, teach, trained
from scipy.spatial.distance import cdist

from continual_jax.data import Dataset
from gkde_jax import AnchorPool, PoolConfig, kde_log_density
from gkde_jax.anchors import Anchors, merge_anchors

TASKS = [[0, 1], [2, 3], [4, 5]]


def filled_pool(x, y, pieces=1, **settings):
    pool = AnchorPool(PoolConfig(**settings), x.shape[1])
    for rows in np.array_split(np.arange(len(x)), pieces):
        pool.add(x[rows], np.zeros(len(rows), int), y[rows])
        pool.merge()
    return pool


def within_scatter(x, y):
    offsets = np.concatenate([x[y == c] - x[y == c].mean(0, dtype=np.float64) for c in np.unique(y)])
    return offsets.T @ offsets


@pytest.mark.parametrize(("size", "limit"), [(2, 9), (3, 9), (41, 100), (41, 5), (64, 1)])
def test_merged_anchors_are_means_of_at_least_two_samples(size, limit):
    x = np.random.default_rng(size).standard_normal((size, 4), np.float32)
    merged, homes = merge_anchors(Anchors(x, np.ones(size, np.float32)), limit, np.ones(4, np.float32))
    assert len(merged.counts) <= limit
    assert merged.counts.min() >= 2
    np.testing.assert_array_equal(merged.counts, np.bincount(homes))
    np.testing.assert_allclose(
        merged.points, [x[homes == i].mean(0) for i in range(homes.max() + 1)], atol=1e-6
    )


def test_merging_finds_separate_modes():
    data = blobs(classes=4, size=15, spread=20)
    _, homes = merge_anchors(Anchors(data.x_train, np.ones(60, np.float32)), 4, np.ones(12, np.float32))
    assert len(set(zip(homes, data.y_train, strict=True))) == 4


@pytest.mark.parametrize("pieces", [1, 7])
def test_running_statistics_match_float64(pieces):
    data = blobs()
    x, y = data.x_train + np.float32(100), data.y_train
    pool = filled_pool(x, y, pieces, anchors_per_class=10)
    np.testing.assert_allclose(np.tril(pool.scatter), np.tril(within_scatter(x, y)), rtol=1e-3, atol=0.01)
    for (_, label), anchors in pool.groups.items():
        np.testing.assert_allclose(anchors.mean, x[y == label].mean(0, dtype=np.float64), rtol=1e-6)


def test_scores_match_a_float64_kernel_regression():
    data = blobs(spread=0.7)
    x, y = np.float64(data.x_train), data.y_train
    pool = filled_pool(data.x_train, y, shrinkage=0.3, sharpness=1.5, balance=0.0)
    points, counts = (np.concatenate(column) for column in zip(*pool.groups.values(), strict=True))
    labels = np.concatenate([[label] * len(a.counts) for (_, label), a in pool.groups.items()])

    ranges = np.ptp(x, axis=0)
    covariance = within_scatter(x, y)
    shape = 0.7 * covariance + 0.3 * np.mean(np.diag(covariance) / ranges**2) * np.diag(ranges**2)
    offsets = points - np.stack([x[y == c].mean(0) for c in range(6)])[labels]
    bandwidth = shape * np.mean((offsets @ np.linalg.inv(shape) * offsets).sum(1)) / (2 * 1.5)

    def kernel(a):
        return np.exp(-0.5 * cdist(a, points, "mahalanobis", VI=np.linalg.inv(bandwidth)) ** 2)

    weights = np.linalg.solve(kernel(points) + np.diag(0.3 / counts + 3e-3), np.eye(6)[labels])
    expected = kernel(data.x_test) @ weights
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    got = pool.scores(data.x_test)
    temperature = got.logits.max() / expected.max()
    np.testing.assert_allclose(got.logits / temperature, expected, atol=1e-3)

    # The novelty score uses Eq. 2 with that matrix, over anchors repeated by their counts, less a constant.
    equation_2 = kde_log_density(data.x_test, np.repeat(points, np.int32(counts), 0)[None], bandwidth)[:, 0]
    assert np.ptp(2 * (got.familiarity - got.logits.max(1)) - equation_2) < 1e-3


def test_memory_is_bounded_and_a_returning_class_is_merged():
    data = blobs(size=300)
    model = new_model("gkde", data.x_train, **{"pool.anchors_per_class": 40, "pool.max_anchors": 150})
    for half in (slice(0, 900), slice(900, None)):
        for classes in TASKS:
            rows = np.isin(data.y_train[half], classes)
            teach(model, data.x_train[half][rows], data.y_train[half][rows])
    groups = model.learner.pool.groups.values()
    assert model.learner.num_components == 3
    assert [anchors.counts.sum() for anchors in groups] == [300] * 6
    assert 100 < sum(len(anchors.counts) for anchors in groups) <= 150
    assert accuracy(model, data) > 0.97


def test_the_state_holds_no_sample():
    data = blobs()
    model = trained("gkde", data, TASKS)
    assert not model.learner.holds_raw_samples
    assert not contains_a_sample(model.parts(), model.backbone(data.x_train))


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
    assert model.learner.num_components == plain.learner.num_components


@pytest.mark.parametrize("variant", ["gkde", "oddl"])
@pytest.mark.parametrize("value", [-9999, 1e6])
def test_one_wild_sample_does_not_poison_the_model(variant, value):
    data = blobs(size=200)
    data.x_train[5] = value
    assert accuracy(trained(variant, data, TASKS), data) > 0.8


def test_learns_classes_that_no_plane_separates():
    rng = np.random.default_rng(0)
    x = np.c_[rng.uniform(-1, 1, (1000, 2)), np.full(1000, 5.0)]
    y = np.int32(x[:, 0] * x[:, 1] > 0)
    data = Dataset(x[:800], y[:800], x[800:], y[800:])
    assert accuracy(trained("gkde", data, [[0], [1]]), data) > 0.93


def test_the_bandwidth_adapts_to_correlated_noise():
    data, rng = blobs(spread=1.5), np.random.default_rng(1)
    direction = 100 * rng.standard_normal(12)
    x_train, x_test = (x + rng.standard_normal((len(x), 1)) * direction for x in (data.x_train, data.x_test))
    data = Dataset(x_train, data.y_train, x_test, data.y_test)
    fixed = accuracy(trained("gkde", data, TASKS, **{"pool.shrinkage": 0.6}), data)
    assert accuracy(trained("gkde", data, TASKS), data) > fixed + 0.1


@pytest.mark.parametrize("variant", ["gkde", "oddl"])
@pytest.mark.parametrize(
    ("classes", "size", "dimension"), [(1, 30, 12), (6, 1, 12), (3, 5, 300), (150, 20, 40)]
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
