import jax
import numpy as np
import pytest
from forked import command
from helpers import blobs, contains_a_sample, saved_digest
from PIL import Image
from sklearn.base import clone
from sklearn.datasets import load_digits

from continual_jax import experiment
from continual_jax.data import Dataset
from continual_jax.storage.models import model_parts
from gkde_jax import GKDE, GKDEClassifier, GKDEConfig
from oddl_jax import ODDLClassifier

DIGITS = load_digits()
X, Y, X_TEST, Y_TEST = DIGITS.data[::2], DIGITS.target[::2], DIGITS.data[1::2], DIGITS.target[1::2]
both = pytest.mark.parametrize("kind", [GKDEClassifier, ODDLClassifier])


def in_tasks(kind, x, y):
    model = kind()
    for rows in (y < 5, y >= 5):
        model.partial_fit(x[rows], y[rows])
    return model


def assert_moments(model, x, y, weights=None):
    """Each class's count and mean, and the scatter about those, against float64."""
    weights, inner = np.ones(len(y)) if weights is None else weights, model.model_
    draft = inner.method.draft(inner.state)
    draft = draft.joined(draft.labels)
    scatter = 0
    for number, mass, mean in zip(draft.labels, draft.mass, draft.means, strict=True):
        rows = y == inner.labels[number]
        centre = np.average(x[rows], 0, weights[rows])
        scatter += (x[rows] - centre).T * weights[rows] @ (x[rows] - centre)
        assert mass == pytest.approx(weights[rows].sum(), rel=1e-6)
        np.testing.assert_allclose(mean + inner.backbone.record["origin"], centre, atol=1e-4)
    assert sorted(inner.labels[draft.labels]) == np.unique(y).tolist() == model.classes_.tolist()
    np.testing.assert_allclose(draft.scatter, scatter, atol=2e-5 * abs(scatter).max())


def assert_as_good(model, fresh, x=X_TEST, y=Y_TEST):
    assert model.score(x, y) >= fresh.score(x, y) - 0.01


@both
def test_unlearning_a_mislabelled_batch_is_exact(kind):
    x, wrong = X_TEST[:200], (Y_TEST[:200] + 1) % 11
    wrong[wrong == 5] = 77
    weights = np.random.default_rng(0).uniform(0.5, 3, 200)
    model = in_tasks(kind, X, Y).partial_fit(x, wrong, sample_weight=weights)
    assert model.unlearn(x, wrong, weights) is model
    assert_moments(model, X, Y)
    assert_as_good(model, in_tasks(kind, X, Y), X_TEST[200:], Y_TEST[200:])
    # The partners that are left behind are merged again.
    origin = model.model_.backbone.record["origin"]
    assert not contains_a_sample(model_parts(model.model_)["state"], X - origin) or kind is ODDLClassifier


@both
def test_forgetting_leaves_the_rest_and_lets_a_class_come_back(kind):
    junk = np.random.default_rng(0).normal(0, 30, (300, 64)) * (np.arange(64) % 3 == 0)
    model = in_tasks(kind, np.r_[X, junk], np.r_[Y, np.full(300, 10)]).forget([3, 10]).forget(7)
    kept, tested = ~np.isin(Y, [3, 7]), ~np.isin(Y_TEST, [3, 7])
    assert model.classes_.tolist() == [0, 1, 2, 4, 5, 6, 8, 9]
    assert_as_good(model, in_tasks(kind, X[kept], Y[kept]), X_TEST[tested], Y_TEST[tested])
    assert model.is_novel(X_TEST[~tested]).mean() > 0.5 > 0.12 > model.is_novel(X_TEST[tested]).mean()
    assert_as_good(model.partial_fit(X[~kept], Y[~kept]), in_tasks(kind, X, Y))


@both
def test_renaming_swaps_or_joins(kind):
    model = in_tasks(kind, X, Y)
    before = model.predict_proba(X_TEST)
    model.rename({0: 1, 1: 0})
    np.testing.assert_array_equal(model.predict_proba(X_TEST)[:, [1, 0, *range(2, 10)]], before)
    names = np.array(["even", "odd"])
    model.rename({0: 1, 1: 0}).rename({label: names[label % 2] for label in range(10)})
    assert_moments(model, X, names[Y % 2])
    assert_as_good(model, kind().fit(X, names[Y % 2]), X_TEST, names[Y_TEST % 2])


@both
@pytest.mark.parametrize(
    "first", [Y < 5, (Y < 3) | ((Y < 7) & (np.arange(len(Y)) % 2 == 0))], ids=["apart", "overlapping"]
)
def test_merging_is_exact_and_survives_saving(kind, first, tmp_path):
    model, other = kind().fit(X[first], Y[first]), kind().fit(X[~first], Y[~first])
    untouched = saved_digest(other.model_)
    model.merge(other).save(tmp_path)
    assert saved_digest(other.model_) == untouched
    assert_moments(kind.load(tmp_path), X, Y)
    assert_as_good(kind.load(tmp_path), in_tasks(kind, X, Y))


def test_merging_keeps_within_the_anchor_budget():
    data, config = blobs(classes=6, size=700), {"pool.max_anchors": 1100}
    model, other = (GKDEClassifier(config=config).fit(data.x_train[i::2], data.y_train[i::2]) for i in (0, 1))
    shapes = jax.tree.map(np.shape, model.model_.state)
    state = model.merge(other).model_.state
    assert jax.tree.map(np.shape, state) == shapes
    assert 700 < np.count_nonzero(state.anchors.mass) <= 1100
    assert_moments(model, data.x_train, data.y_train)


def test_a_correction_keeps_what_oddl_has_set_aside():
    model = ODDLClassifier().fit(np.r_[X, X[:450]], np.r_[Y, (Y[:450] + 1) % 10]).forget(0)
    assert model.score(X_TEST[Y_TEST < 9], Y_TEST[Y_TEST < 9] + 1) > 0.9
    model.partial_fit(X[Y > 0][:300], Y[Y > 0][:300])
    assert model.events_[-1].kind == "returned"
    assert model.score(X_TEST[Y_TEST > 0], Y_TEST[Y_TEST > 0]) > 0.95


def test_sites_can_start_from_one_backbone(tmp_path):
    images, config = np.uint8(X.reshape(-1, 8, 8) * 15), {"backbone.filters": 8}
    model, stranger = (GKDEClassifier(config=config).fit(images[rows], Y[rows]) for rows in (Y < 5, Y >= 5))
    with pytest.raises(ValueError, match=r"differ in their weights.*backbone_"):
        model.merge(stranger)
    site = clone(GKDEClassifier(backbone=model.backbone_))
    site.partial_fit(images[Y == 5][:3], Y[Y == 5][:3]).partial_fit(images[Y > 5], Y[Y > 5]).save(tmp_path)
    model.merge(GKDEClassifier.load(tmp_path).partial_fit(images[Y == 5][3:], Y[Y == 5][3:]))
    assert model.score(np.uint8(X_TEST.reshape(-1, 8, 8) * 15), Y_TEST) > 0.95


@pytest.mark.parametrize(
    ("correct", "message"),
    [
        (lambda m: m.forget([1, 11]), "no class 11"),
        (lambda m: m.forget("1"), "labels are like 0"),
        (lambda m: m.forget(m.classes_), "no samples"),
        (lambda m: m.rename({1: "one"}), "mixes numbers and text"),
        (lambda m: m.rename({1: None}), "missing labels"),
        (
            lambda m: m.unlearn(X, np.zeros_like(Y)),
            "cannot take back 899 samples of 0: the model has only 90",
        ),
        (lambda m: m.unlearn(X, Y), "no samples"),
        (lambda m: m.unlearn(X[:, :5], Y), "features"),
        (lambda m: m.merge(m), "another fitted"),
        (lambda m: m.merge(GKDEClassifier()), "not fitted"),
        (lambda m: m.merge(ODDLClassifier().fit(X, Y)), "cannot merge"),
        (lambda m: m.merge(GKDEClassifier().fit(X, Y.astype(str))), "labels are like"),
        (lambda m: m.merge(GKDEClassifier().fit(X[:, :12], Y)), "inputs' shape"),
    ],
)
def test_a_bad_correction_changes_nothing(correct, message):
    model = GKDEClassifier().fit(X, Y)
    before = model.model_
    with pytest.raises(ValueError, match=message):
        correct(model)
    assert model.model_ is before


def test_a_dropped_class_can_be_taught_again_and_a_renamed_one_is_still_known(tmp_path):
    data, config = blobs(), GKDEConfig.create(overrides={"stream.evaluations": 1})
    experiment.run(GKDE, config, data, tmp_path / "first")
    model = GKDEClassifier.load(tmp_path / "first").forget(0).rename({1: 9})
    model.unlearn(data.x_train[data.y_train == 2][:7], [2] * 7).save(tmp_path / "corrected")
    renamed = Dataset.from_arrays(
        data.x_train, np.where(data.y_train == 1, 9, data.y_train), data.x_test, data.y_test
    )
    results = experiment.run(GKDE, config, renamed, tmp_path / "second", start_from=tmp_path / "corrected")
    assert results["train_samples"] == 80 + 7


def test_the_command(tmp_path):
    names = np.array(["zero", "one, a=b", "two", "three", "four"])
    for site, rows in {"a": np.flatnonzero(Y < 3), "b": np.flatnonzero((Y == 3) | (Y == 4))}.items():
        for i in rows:
            (folder := tmp_path / site / names[Y[i]]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.uint8(X[i].reshape(8, 8) * 15)).save(folder / f"{i}.png")
    config = GKDEConfig.create(overrides={"stream.evaluations": 1, "backbone.filters": 8})
    experiment.run(GKDE, config, str(tmp_path / "a"), tmp_path / "model-a")
    experiment.run(
        GKDE, config, str(tmp_path / "b"), tmp_path / "model-b", backbone_from=tmp_path / "model-a"
    )
    (tmp_path / "wrong").mkdir()
    (tmp_path / "a/two").rename(tmp_path / "wrong/two")

    corrections = ["--unlearn=wrong", "--forget=zero", "--rename=one, a=b=three", "--merge=model-b"]
    done = command("continual-correct", "--model=model-a", "--output=both", *corrections, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert GKDEClassifier.load(tmp_path / "both").classes_.tolist() == ["four", "three"]
    with pytest.raises(ValueError, match="count twice"):
        GKDEClassifier.load(tmp_path / "both").merge(GKDEClassifier.load(tmp_path / "model-b"))
    done = command("continual-correct", "--model=both", "--output=both", "--unlearn=wrong", cwd=tmp_path)
    assert done.returncode == 1
    assert "none of the samples" in done.stderr
