import functools

import jax
import numpy as np
import pytest
from helpers import accuracy, blobs, new_model, scores, teach, trained
from scipy.special import logsumexp, softmax

from gkde_jax.bank import ModelBank, stack_log_density
from gkde_jax.task import draw_anchor_rows

TASKS = [[3], [0, 1, 2], [4, 5]]


def bank_of(encoder, tasks, bandwidth):
    return functools.reduce(ModelBank.with_task, tasks, ModelBank(encoder, bandwidth))


def task_log_densities(task, x, h):
    head = task.variables["params"]["head"]
    z = np.float64(x) @ head["kernel"] + head["bias"]
    z /= np.linalg.norm(z, axis=1, keepdims=True)
    squares = ((z[:, None, None] - task.anchors) ** 2).sum(-1)
    return (
        logsumexp(-squares / (2 * h * h), 2)
        - np.log(squares.shape[2])
        - z.shape[1] / 2 * np.log(2 * np.pi * h * h)
    )


# Most kernels underflow at the narrow bandwidth.
@pytest.mark.parametrize("bandwidth", [0.5, 0.17, 0.05, 0.01])
def test_the_stacked_bank_follows_equations_1_6_7_and_8(bandwidth):
    data = blobs()
    keep = (data.y_train != 0) | (np.arange(len(data.y_train)) % 4 == 0)
    data = type(data)(data.x_train[keep], data.y_train[keep], data.x_test, data.y_test)
    model = new_model("gkde-paper", data.x_train, range(6))
    for classes in TASKS:
        model = teach(model, *(a[np.isin(data.y_train, classes)] for a in (data.x_train, data.y_train)))
    tasks, bank = model.state
    got = bank_of(bank.encoder, tasks, bandwidth).scores(data.x_test)
    log_k = [task_log_densities(task, data.x_test, bandwidth) for task in tasks]
    route = np.stack([k.max(1) for k in log_k], 1)
    posteriors = [softmax(k + np.log(task.priors), 1) for k, task in zip(log_k, tasks, strict=True)]
    expected = np.zeros((len(route), 6))
    for t, task in enumerate(tasks):
        expected[:, task.classes] = softmax(route, 1)[:, [t]] * posteriors[t]
    assert tasks[1].priors.min() < 0.2
    np.testing.assert_allclose(got.route, route, atol=1e-5 / bandwidth**2)
    np.testing.assert_allclose(got.probabilities(), expected, atol=1e-4)
    assert got.predict().tolist() == [
        tasks[t].classes[posteriors[t][i].argmax()] for i, t in enumerate(route.argmax(1))
    ]


@pytest.mark.parametrize(
    "overrides", [{}, {"loss": "posterior", "backbone.name": "mlp", "backbone.width": 16}]
)
def test_training_lowers_the_loss_and_learns_the_task(overrides):
    data = blobs(classes=3)
    model, info = new_model("gkde-paper", data.x_train, range(3), **overrides).learn(
        data.x_train, data.y_train
    )
    assert info["loss"][-1] < info["loss"][0]
    assert accuracy(model, data) > 0.95


def test_each_task_fine_tunes_its_own_copy_of_the_backbone():
    model = trained("gkde-paper", blobs(), TASKS[::2], **{"backbone.name": "mlp", "backbone.width": 16})
    trunks = [
        model.backbone.variables["params"],
        *(t.variables["params"]["trunk"] for t in model.state.models),
    ]
    assert len({np.asarray(jax.tree.leaves(trunk)[1]).tobytes() for trunk in trunks}) == 3


def test_anchors_repeat_only_in_a_class_that_is_too_small():
    labels = np.array([0] * 10 + [1] * 3)
    rows = draw_anchor_rows(np.random.default_rng(0), labels, 2, 8)
    assert (labels[rows] == [[0], [1]]).all()
    assert len(set(rows[0])) == 8


def test_more_tasks_need_no_compilation():
    data = blobs()
    model = trained("gkde-paper", data, TASKS)
    few, before = scores(model, data.x_test), stack_log_density._cache_size()
    many = bank_of(model.state.bank.encoder, model.state.models * 11, model.config.bandwidth).scores(
        data.x_test
    )
    assert stack_log_density._cache_size() == before
    np.testing.assert_allclose(many.route, np.tile(few.route, 11), rtol=1e-6)
