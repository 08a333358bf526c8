"""The functional core: purity, tracing, interrupts, threads, and what reaches or leaves the device."""

import concurrent.futures
import contextlib
import glob
import re
import sys
import tempfile
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import VARIANTS, blobs, classifier, configure, saved_digest, trained

from continual_jax.compiling import quick_jit
from continual_jax.nn.layers import MLP
from continual_jax.nn.optimise import init_state, train_step
from continual_jax.numerics.trees import digest
from gkde_jax import GKDE, GKDEClassifier, GKDEConfig
from gkde_jax import bank as banks
from oddl_jax import ODDLClassifier

DATA = blobs(size=200)
X, Y = DATA.x_train, DATA.y_train
OLD, NEW = Y < 3, Y >= 3
ALL = pytest.mark.parametrize("variant", VARIANTS)
DEFAULTS = pytest.mark.parametrize("variant", ["gkde", "oddl"])


def method_of(variant):
    kind, config = configure(variant)
    return kind.for_config(config)(config)


@ALL
def test_update_and_predictor_are_pure(variant):
    method = method_of(variant)
    state = method.update(method.init(12, 6), X[:1024], Y[:1024] % 3)[0]
    before = digest(state)
    first, _, second = method.update(state, X, Y)[0], method.predictor(state), method.update(state, X, Y)[0]
    assert digest(state) == before != digest(first) == digest(second)


@DEFAULTS
def test_update_works_under_jit_and_scan(variant):
    method, order = method_of(variant), np.argsort(Y // 2, kind="stable")
    batches = X[order].reshape(-1, 10, 12), Y[order].reshape(-1, 10)
    scan = jax.jit(
        lambda state, batches: jax.lax.scan(lambda s, batch: method.update(s, *batch), state, batches)
    )
    predictor = method.predictor(scan(method.init(12, 6), batches)[0])
    assert np.mean(predictor.logits(DATA.x_test).argmax(1) == DATA.y_test) > 0.97
    assert len(predictor.components) == 3


def test_a_state_that_ran_out_of_room_gives_no_predictor():
    method = method_of("oddl")
    state = method.update(method.init(12, 6), X, np.arange(len(X)) % 40)[0]
    with pytest.raises(ValueError, match="more than 32 classes"):
        method.predictor(state)


@ALL
def test_the_predictor_is_a_traceable_pytree_in_the_order_of_the_classes(variant):
    names = np.array(list("fbdace"))
    model = classifier(variant).fit(X[OLD], names[Y[OLD]]).partial_fit(X[NEW], names[Y[NEW]])
    predictor, x, expected = model.predictor_, DATA.x_test[:16], model.predict_proba(DATA.x_test[:16])
    model.partial_fit(X[:300], ["g"] * 300)
    assert jax.eval_shape(lambda x: model.predictor_.log_proba(x), x).shape == (16, 7)

    def log_proba_and_slope(predictor, sample):
        return predictor.log_proba(sample), jax.grad(lambda x: predictor.log_proba(x[None])[0, 1])(sample)

    got, slopes = jax.jit(jax.vmap(log_proba_and_slope, (None, 0)))(predictor, x)
    np.testing.assert_allclose(np.exp(got), expected, atol=1e-4)
    np.testing.assert_allclose(predictor.log_proba(x), got, rtol=1e-4, atol=1e-3)
    step = np.float32(0.003 * np.eye(12)[5])
    differences = (predictor.log_proba(x + step) - predictor.log_proba(x - step))[:, 1] / 0.006
    assert np.median(abs(slopes[:, 5] - differences)) < 0.02 * np.median(abs(differences)) + 1e-3


def test_the_predictor_includes_the_backbone():
    pixels = np.random.default_rng(0).integers(256, size=(40, 8, 8), dtype=np.uint8)
    config = {"backbone.filters": 6, "backbone.grid": 1}
    model = GKDEClassifier(config=config).fit(pixels, np.arange(40) % 2)
    log_proba = jax.jit(lambda predictor, x: predictor.log_proba(x))
    for x in (pixels, pixels / np.float32(255)):
        np.testing.assert_allclose(
            np.exp(log_proba(model.predictor_, x)), model.predict_proba(pixels), atol=1e-3
        )
    assert model.predictor_.log_proba(pixels[:1]).shape == (1, 2)
    slope = jax.grad(lambda x: model.predictor_.log_proba(x)[0])(pixels[0] / np.float32(255))
    assert 0 < abs(slope).max() < np.inf


@DEFAULTS
def test_loading_and_predicting_solves_nothing(variant, tmp_path, monkeypatch):
    model = classifier(variant).fit(X, Y)
    model.save(tmp_path)
    monkeypatch.setattr(type(model).method_type, "predictor", None)
    np.testing.assert_array_equal(type(model).load(tmp_path).predict_proba(X), model.predict_proba(X))


@ALL
def test_an_interrupt_leaves_the_old_model_or_the_new(variant):
    """Raises Ctrl-C's exception at evenly spaced lines of the library's own code."""
    model, lines = classifier(variant).fit(X[OLD], Y[OLD]), []

    def learn(stop):
        def trace(frame, event, _):
            if not re.search(r"(continual|gkde|oddl)_jax/", frame.f_code.co_filename):
                return None
            lines.append(event)
            if len(lines) == stop:
                raise KeyboardInterrupt
            return trace

        lines.clear()
        sys.settrace(trace)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                model.partial_fit(X[NEW][:300], Y[NEW][:300])
        finally:
            sys.settrace(None)

    fitted, old = model._fitted, saved_digest(model.model_)
    for _ in range(2):  # The first time also traces.
        model._fitted = fitted
        learn(0)
    new, total = saved_digest(model.model_), len(lines)
    outcomes = []
    for stop in np.linspace(1, total, 12).astype(int):
        model._fitted = fitted
        learn(stop)
        outcomes.append((saved_digest(model.model_), len(model.classes_)))
    assert set(outcomes) == {(old, 3), (new, 6)}


@DEFAULTS
def test_threads_predict_while_one_learns(variant):
    model, done, answers = classifier(variant).fit(X[OLD], Y[OLD]), threading.Event(), []

    def predict():
        while not done.wait(0.001):
            answers.append(model.predict_proba(DATA.x_test[:8]))

    threads = [threading.Thread(target=predict) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for label in range(3, 6):
            model.partial_fit(X[label == Y], Y[label == Y])
            assert np.mean(model.predict(DATA.x_test[DATA.y_test == label]) == label) > 0.9
        assert all(thread.is_alive() for thread in threads)
    finally:
        done.set()
    for thread in threads:
        thread.join()
    np.testing.assert_allclose([answer.sum(1) for answer in answers], 1)


@pytest.mark.parametrize(
    ("kind", "preset", "name"),
    [
        *((GKDEClassifier, "default", name) for name in ("bandwidth", "num_anchors", "loss", "epochs")),
        (GKDEClassifier, "paper", "pool.ridge"),
        (ODDLClassifier, "default", "learning_rate"),
        (ODDLClassifier, "paper-mnist", "buffer_size"),
    ],
)
def test_each_form_refuses_the_others_settings(kind, preset, name):
    with pytest.raises(ValueError, match=f"cannot set {name}: it belongs to preset="):
        kind(preset, config={name: 1}).fit(X, Y)


@DEFAULTS
def test_weights_decide_between_conflicting_labels(variant):
    x, y = np.c_[X, X + 0.01].reshape(-1, 12), np.c_[Y, (Y + 1) % 6].ravel()
    for weights, shift in [((1, 0.05), 0), ((0.05, 1), 1), ((0, 1), 1)]:
        model = classifier(variant).fit(x, y, np.tile(weights, len(X)))
        assert model.score(DATA.x_test, (DATA.y_test + shift) % 6) > 0.95
    for weights in (-1, np.nan):
        with pytest.raises(ValueError, match="sample_weight must be"):
            model.partial_fit(X, Y, sample_weight=np.full(len(X), weights))
    with pytest.raises(ValueError, match="sample_weight is for the defaults"):
        classifier(f"{variant}-paper").fit(X, Y, np.ones(len(X)))


def test_the_training_step_takes_any_optimiser():
    network, key, x = MLP((4,)), jax.random.key(0), np.ones((2, 3), np.float32)
    optimiser = optax.sgd(optax.linear_schedule(0.1, 0, 1))
    states = [init_state(network, optimiser, key, x)]
    for _ in range(2):
        states.append(train_step(network, optimiser, states[-1], key, x, lambda z: z.sum())[0])
    biases = [state.variables["params"]["Dense_0"]["bias"] for state in states]
    np.testing.assert_allclose(biases[1], -0.2 * (network.apply(states[0].variables, x)[0] > 0))
    np.testing.assert_array_equal(biases[2], biases[1])
    assert biases[1].any()


@contextlib.contextmanager
def traffic(monkeypatch):
    """Counts dispatches, values read back, and bytes uploaded. Any implicit upload is an error.

    A CPU's guard lets reads pass, so they are counted where Python gets at an array's value.
    """
    counts, array = types.SimpleNamespace(reads=0, uploaded=0), type(jnp.zeros(()))
    put, get, value = jax.device_put, jax.device_get, array._value

    def counted_put(tree, *arguments, **options):
        counts.uploaded += sum(a.nbytes for a in jax.tree.leaves(tree) if isinstance(a, np.ndarray))
        return put(tree, *arguments, **options)

    def counted_get(tree):
        before = counts.reads
        result, counts.reads = get(tree), before + 1
        return result

    def counted_value(self):
        counts.reads += 1
        return value.fget(self)

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder, monkeypatch.context() as patch:
        patch.setattr(jax, "device_put", counted_put)
        patch.setattr(jax, "device_get", counted_get)
        patch.setattr(array, "_value", property(counted_value))
        with (
            jax.profiler.trace(folder, profiler_options=options),
            jax.transfer_guard_host_to_device("disallow"),
        ):
            yield counts
        profile = jax.profiler.ProfileData.from_file(glob.glob(f"{folder}/**/*.pb", recursive=True)[0])
        events = [event.name for plane in profile.planes for line in plane.lines for event in line.events]
        # JAX logs this event once for each call of a jitted function, or of an eager operation.
        counts.dispatches = sum(name == "ParseArguments" for name in events)


@DEFAULTS
def test_features_stay_on_the_device_and_dispatches_follow_blocks(variant, monkeypatch):
    data = blobs(size=1024)
    x, y = data.x_train, data.y_train
    model = classifier(variant).set_params(
        backbone="mlp", config=VARIANTS[variant][2] | {"backbone.width": 12}
    )
    model.partial_fit(x, y).partial_fit(x, y)
    with traffic(monkeypatch) as counts:
        model.partial_fit(x, y)
    # ODDL makes 192 tests here. Only the inputs go up, with labels, weights and row numbers.
    assert 1 <= counts.reads <= 3
    assert x.nbytes < counts.uploaded < 1.5 * x.nbytes
    assert 6 < counts.dispatches <= 2 * len(x) / 256 + 3 * len(x) / 1024 + 4


def test_the_defaults_predictor_is_fitted_on_the_device(monkeypatch):
    method = GKDE(GKDEConfig())
    state = method.update(method.init(12, 6), X, Y)[0]
    method.predictor(state)
    with traffic(monkeypatch) as counts:
        method.predictor(state)
    assert 0 < counts.dispatches < 40
    assert counts.uploaded < state.anchors.points.nbytes


@pytest.mark.parametrize("accelerator", [False, True])
def test_a_fine_tuned_bank_grows_by_one_task_and_is_not_uploaded_to_score(accelerator, monkeypatch):
    model = trained("gkde-paper", blobs(), [[0, 1], [2, 3]], **{"backbone.name": "mlp", "backbone.width": 16})
    monkeypatch.setattr(banks, "on_cpu", lambda: not accelerator)
    (tasks, original), x = model.state, DATA.x_test[:64]
    bank = banks.ModelBank(original.encoder, original.bandwidth)
    for task in tasks * 4:
        bank = bank.with_task(task)
    with traffic(monkeypatch) as growth:
        bank = bank.with_task(tasks[0])
    routes = bank.scores(x).route
    with traffic(monkeypatch) as scoring:
        bank.scores(x)
    assert growth.uploaded < 2 * sum(leaf.nbytes for leaf in jax.tree.leaves(tasks[0]))
    assert (scoring.uploaded, scoring.dispatches) == (x.nbytes, 2 if accelerator else 9)
    np.testing.assert_allclose(routes, np.tile(original.scores(x).route, 5)[:, :9], rtol=1e-5, atol=1e-4)


def test_quick_jit_works_within_each_transformation_and_in_a_new_thread():
    cube, x = quick_jit(lambda x, power: x**power, static_argnums=1), jnp.arange(3.0)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        found = [cube(x, 3), pool.submit(cube, x, 3).result()]
    # The first has no tracer among its arguments, and is staged all the same.
    found += [jax.jit(lambda: cube(x, 3))(), jax.lax.map(lambda a: cube(a, 3), x)]
    found += [jax.vmap(jax.grad(lambda a: cube(a, 4) / 4))(x)]
    np.testing.assert_array_equal(found, [[0, 1, 8]] * 5)
