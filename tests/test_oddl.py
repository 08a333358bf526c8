import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import accuracy, blobs, configure, new_model, predict, saved_digest, scores, teach, trained

from continual_jax.experiment import run
from continual_jax.nn.layers import forward
from oddl_jax import class_distance, discrepancy, diversity_scores, should_expand
from oddl_jax.memory import Memory, append, empty_memory, remove
from oddl_jax.neural import train_steps
from oddl_jax.selection import select_leaving

TASKS = [[0, 1], [2, 3], [4, 5]]
BOTH = pytest.mark.parametrize("variant", ["oddl", "oddl-paper"])


def test_discrepancy_matches_float64_for_stacked_components():
    rng = np.random.default_rng(0)
    (a, b), c, d = rng.integers(9, size=(2, 3, 20)), rng.integers(9, size=(3, 31)), rng.integers(9, size=31)
    used = rng.random(31) < 0.6
    got = discrepancy((a, b), (c, d), loss=class_distance, target_weights=used)
    np.testing.assert_allclose(got, abs(abs(a - b).mean(1) - abs(c - d)[:, used].mean(1)), atol=1e-6)
    np.testing.assert_allclose(
        discrepancy((a, b), (c, d)), abs((a != b).mean(1) - (c != d).mean(1)), atol=1e-6
    )


def test_expansion_needs_every_component_to_be_far():
    assert should_expand(np.array([0.5, 0.25, np.inf]), 0.25)
    assert not should_expand(np.array([0.5, 0.2, np.inf]), 0.25)


def test_diversity_by_hand():
    stored, generated = jnp.array([[0.0, 3, 1], [2, 2, 5], [9, 9, 9]]), jnp.array([[1.0, 1], [2, 0], [0, 0]])
    np.testing.assert_allclose(
        diversity_scores(stored, generated, jnp.array([True, True, False])), [0.5, 2, 1.5]
    )


def test_memory_keeps_order_and_forgets_what_leaves():
    x = np.float32([[1], [2], [3], [4]])
    memory, y = empty_memory(5, 1), np.arange(4, dtype=np.int32)
    memory = append(append(memory, Memory(x, y, 0), y < 3), Memory(x + 10, y, 0), y < 2)
    memory = remove(memory, np.array([False, True, False, True, False]))
    assert (memory.x[:, 0].tolist(), memory.y.tolist(), memory.size) == ([1, 3, 12, 0, 0], [0, 2, 1, 0, 0], 3)


def test_selection_rules():
    memory = Memory(jnp.zeros((8, 1)), jnp.array([1, 0, 0, 0, 0, 0, 1, 0]), jnp.int32(7))
    diversity = jnp.array([0.0, 5, 4, 3, 6, 7, 1, -9])

    def leaving(rule, scores=diversity, seed=0):
        return np.flatnonzero(select_leaving(memory, scores, jax.random.key(seed), 2, rule)).tolist()

    assert leaving("oldest") == [0, 1]
    assert leaving("diverse") == [0, 6]
    assert leaving("balanced") == [2, 3]
    for rule in ("random", "diverse"):
        assert {row for seed in range(30) for row in leaving(rule, jnp.zeros(8), seed)} == set(range(7))


def test_the_elbo_and_routing_match_float64():
    data = blobs(size=200)
    model = trained("oddl-paper", data, TASKS)
    mixture, x = model.predictor[1], np.float64(data.x_test)

    def dense(layer, x):
        return x @ layer["kernel"] + layer["bias"]

    def two_layers(params, x):
        return dense(params["layers_1"], np.maximum(dense(params["layers_0"]["Dense_0"], x), 0))

    got = scores(model, data.x_test)
    assert len(model.state.frozen) >= 3
    for k, (variables, seen) in enumerate(model.state.frozen):
        vae = variables["params"]["vae"]
        mean, log_variance = np.split(two_layers(vae["encoder"], x), 2, 1)
        divergence = 0.5 * (mean**2 + np.exp(log_variance) - 1 - log_variance).sum(1)
        elbo = -((two_layers(vae["decoder"], mean) - x) ** 2).sum(1) - divergence
        np.testing.assert_allclose(got.route[:, k], elbo, rtol=1e-4)
        logits, _ = forward(mixture.network.clone(num_classes=len(seen)), variables, data.x_test)
        np.testing.assert_array_equal(got.predict(k), np.where(seen, logits, -np.inf).argmax(1))
    assert accuracy(model, data) > 0.9


@BOTH
def test_the_result_does_not_depend_on_cuts_or_on_predicting(variant):
    data = blobs(size=101)
    order = np.argsort(data.y_train // 2, kind="stable")
    x, y = data.x_train[order], data.y_train[order]
    whole, cut = new_model(variant, x), new_model(variant, x)
    whole = teach(whole, x, y)
    for rows in np.split(np.arange(len(y)), [1, 2, 77, 78, 300, 451]):
        cut = teach(cut, x[rows], y[rows])
        assert set(predict(cut, x[:5])) <= set(y[: rows[-1] + 1])
    assert saved_digest(whole) == saved_digest(cut)


def test_the_train_step_compiles_once_a_run(tmp_path):
    before = train_steps._cache_size()
    results = run(*configure("oddl-paper", hidden=24, **{"stream.num_tasks": 3}), blobs(size=200), tmp_path)
    assert results["num_components"] >= 3
    assert train_steps._cache_size() == before + 1


def test_the_routed_discrepancy_follows_the_tasks():
    data = blobs(size=300)
    model = trained("oddl-paper", data, TASKS, discrepancy="routed", threshold=0.3, selection="balanced")
    assert 3 <= model.num_components <= 5
    assert accuracy(model, data) > 0.9


@pytest.mark.parametrize(
    ("stream", "classes", "size", "expected"),
    [
        ({"num_tasks": 1}, 10, 200, {1}),
        pytest.param({"num_tasks": 1}, 120, 20, {1, 2}, marks=pytest.mark.slow),
        ({}, 10, 200, {5}),
        pytest.param({}, 120, 20, {5, 6, 7}, marks=pytest.mark.slow),
        ({"scenario": "recurring"}, 10, 200, {5}),
        ({"scenario": "blurry"}, 10, 200, {5, 6, 7}),
        ({"scenario": "permuted", "samples_per_task": 400}, 10, 200, {5, 6, 7}),
    ],
)
def test_one_component_for_each_real_change(stream, classes, size, expected, tmp_path):
    overrides = {f"stream.{name}": value for name, value in (stream | {"evaluations": 1}).items()}
    results = run(*configure("oddl", **overrides), blobs(classes, size, dimension=40), tmp_path)
    assert results["num_components"] in expected
    assert results["accuracy"] > 0.97


def test_brief_and_late_classes_are_kept():
    data = blobs(classes=4, size=400)
    x, y = data.x_train, data.y_train
    common, brief, late = np.flatnonzero(y < 2), np.flatnonzero(y == 2)[:4], np.flatnonzero(y == 3)[:3]
    rows = np.concatenate([common[:300], brief, common[300:], late])
    model = new_model("oddl", x[rows])
    model = teach(model, x[rows], y[rows])
    assert all(np.mean(predict(model, data.x_test[data.y_test == c]) == c) >= 0.9 for c in range(4))


def test_at_the_component_limit_learning_goes_on():
    data = blobs(classes=8, size=100)
    with pytest.warns(UserWarning, match="max_components"):
        model = trained("oddl", data, [[0, 1], [2, 3], [4, 5], [6, 7]], max_components=2)
    assert model.num_components == 2
    assert accuracy(model, data) > 0.97
