"""Our side of each comparison. A function sets the work up, and returns a call that does it once."""

import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.speed import inputs
from continual_jax.anytime import Batch
from continual_jax.backbones import Backbone
from continual_jax.backbones.extraction import host_features
from continual_jax.numerics.linalg import matmul
from continual_jax.settings import Config
from gkde_jax import GKDEClassifier, GKDEConfig, kde_log_density, kde_loss
from gkde_jax.adaptation import KDEAdaptation
from gkde_jax.bank import ModelBank
from gkde_jax.task import Encoder, TaskModel, train_task
from oddl_jax import ODDLConfig, PaperODDL

Work = Callable[[], Any]


def matrix_product(side: int) -> Work:
    a, product = jax.device_put(inputs.normal(0, side, side)), jax.jit(matmul)
    return lambda: product(a, a).block_until_ready().size


def loss_and_gradient(*shape: int) -> Work:
    problem = jax.device_put(inputs.kde_problem(*shape))
    step = jax.jit(jax.value_and_grad(lambda z, y, anchors: kde_loss(z, y, anchors, inputs.BANDWIDTH).mean()))
    return lambda: np.asarray(step(*problem)[1])


def scoring(*shape: int) -> Work:
    z, _, anchors = jax.device_put(inputs.kde_problem(*shape))
    return lambda: np.asarray(kde_log_density(z, anchors, inputs.BANDWIDTH))


def bank_inference(tasks: int, batch: int) -> Work:
    models = [
        TaskModel(
            {"params": {"head": {"kernel": kernel, "bias": bias}}},
            anchors,
            np.full(2, 0.5),
            2 * t + np.arange(2),
        )
        for t, (kernel, bias, anchors) in enumerate(inputs.bank(tasks))
    ]
    bank = functools.reduce(ModelBank.with_task, models, ModelBank(Encoder(None, 64, True), inputs.BANDWIDTH))
    x = inputs.normal(tasks, batch, 512)
    return lambda: bank.scores(x).predict()


def paper_oddl(mnist: str) -> Work:
    *tasks, (x_test, y_test) = inputs.split_mnist(mnist)
    config = ODDLConfig.create("paper")
    backbone = Backbone.fit(config, x_test[:1].reshape(1, 28, 28, 1))

    def work() -> float:
        method = PaperODDL(config, backbone)
        state = method.init(backbone.dimension, 10)
        for x, y in tasks:
            state = method.update(state, x, y)[0]
        return float(np.mean(method.predictor(state).scores(x_test).predict() == y_test))

    return work


def whole_command(mnist: str, method: str) -> Work:
    def work() -> float:
        with tempfile.TemporaryDirectory() as workdir:
            command = [sys.executable, "-m", f"continual_launch.train_{method}", f"--dataset={mnist}"]
            subprocess.run([*command, f"--workdir={workdir}"], check=True, capture_output=True)
            return json.loads(Path(workdir, "results.json").read_text())["accuracy"]

    return work


def learn_features(*shape: int) -> Work:
    *tasks, test = inputs.feature_tasks(*shape)

    def work() -> float:
        model = GKDEClassifier()
        for x, y in tasks:
            model.partial_fit(x, y)
        return model.score(*test)

    return work


def patches(count: int, side: int, channels: int) -> Work:
    x = inputs.images(count, side, channels)
    backbone = Backbone.fit(Config.create(overrides={"backbone.name": "patches", "backbone.layers": 1}), x)
    return lambda: host_features(backbone, [x])


def two_layers(count: int, side: int) -> Work:
    x = inputs.images(count, side, 3)
    backbone = Backbone.fit(Config.create(overrides={"backbone.name": "patches"}), x)
    return lambda: host_features(backbone, [x])


def _network(name: str, side: int) -> dict[str, Any]:
    return {"backbone.name": name, "backbone.image_size": side, "backbone.weights": "random"}


def extraction(name: str, count: int, side: int, precision: str) -> Work:
    x = inputs.images(count, side, 3)
    backbone = Backbone.fit(Config.create(overrides=_network(name, side)), x)
    return lambda: host_features(backbone.for_learning if precision == "mixed" else backbone, [x])


def adaptation(name: str, count: int, side: int) -> Work:
    x, labels = inputs.images(count, side, 3), np.arange(count) % inputs.ADAPTED_CLASSES
    backbone = Backbone.fit(Config.create(overrides=_network(name, side)), x)
    steps = KDEAdaptation(backbone, Batch(x, labels, np.ones(count, np.float32)), 0)
    steps.rates, start = lambda _: 1e-4, steps.init()  # So few steps have no schedule.
    return lambda: len(steps.adapters(functools.reduce(steps.update, range(steps.steps), start)))


def fine_tuning(name: str, count: int, side: int) -> Work:
    settings = _network(name, side) | {"epochs": 1, "backbone.augment": False}
    config, x = GKDEConfig.create("paper", settings), inputs.images(count, side, 3)
    backbone = Backbone.fit(config, x)
    encoder = Encoder(backbone.network, config.embedding_dim, True)
    return lambda: train_task(
        encoder, backbone.variables, config, host_features(backbone, [x]), np.arange(count) % 2, 0
    )[1]
