"""Accuracy and speed when each sample is predicted and then learned."""

import contextlib
import functools
from pathlib import Path

import numpy as np

from benchmarks.results.river_learners import LEARNERS, river_answers
from benchmarks.speed.worker import new_process, steady_seconds, timed
from continual_jax.data import load_dataset
from gkde_jax import GKDEClassifier
from oddl_jax import ODDLClassifier

OURS = {"oddl": ODDLClassifier, "gkde": GKDEClassifier}
REPEAT, RIVAL = "Repeat the last label", LEARNERS[0]
HEAD, _TURNS = 10_000, 3


def read_stream(path: Path) -> tuple[np.ndarray, np.ndarray]:
    data = load_dataset(str(path), holdout=0)
    return np.asarray(data.x_train), np.unique(data.y_train, return_inverse=True)[1]


def _answers(name: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if name in OURS:
        return OURS[name]("stream").test_then_train(x, y)
    return np.append(-1, y[:-1]) if name == REPEAT else river_answers(name, x, y)


def accuracies(name: str, x: np.ndarray, y: np.ndarray) -> dict[str, float]:
    right = _answers(name, x, y) == y
    return {"head": float(right[:HEAD].mean()), "whole": float(right.mean())}


def _seconds(name: str, x: np.ndarray, y: np.ndarray) -> float:
    return timed(lambda: _answers(name, x, y))[0]


def speeds(x: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """Each side's rows a second, and the seconds of our first calls."""
    x, y = x[:HEAD], y[:HEAD]
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(new_process()) for name in (*OURS, RIVAL)}

        def turn(name: str) -> float:
            return processes[name].submit(_seconds, name, x, y).result()

        firsts = {f"{name} first": turn(name) for name in OURS}
        best = np.min([list(map(turn, processes)) for _ in range(_TURNS)], axis=0)
    return firsts | dict(zip(processes, (len(y) / best).tolist(), strict=True))


def step_seconds(name: str, x: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """The mean step of the one-sample loop, and a prediction alone at its end."""

    def loop() -> ODDLClassifier | GKDEClassifier:
        model = OURS[name]().partial_fit(x[:1], y[:1])
        for i in range(1, len(y)):
            model.predict(x[i : i + 1])
            model.partial_fit(x[i : i + 1], y[i : i + 1])
        return model

    loop()  # `test_then_train` would leave the loop's own shapes uncompiled.
    seconds, model = timed(loop)
    predict = functools.partial(model.predict, x[:1])
    predict()
    return {"step": seconds / (len(y) - 1), "predict": steady_seconds(predict, 0.3)}
