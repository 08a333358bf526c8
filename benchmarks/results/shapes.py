"""Small problems that no one kernel suits, and scikit-learn's accuracy on them."""

import functools
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

from continual_jax.data import Dataset, hold_out

_SAMPLES, _TRAIN = 4000, 2000
PEERS = {"kNN": KNeighborsClassifier, "SVM": SVC}


def _halves(x: np.ndarray, y: np.ndarray) -> Dataset:
    return Dataset.from_arrays(x[:_TRAIN], y[:_TRAIN], x[_TRAIN:], y[_TRAIN:])


def _checkerboard(rng: np.random.Generator) -> Dataset:
    x = rng.uniform(0, 8, (_SAMPLES, 2))
    return _halves(x, x.astype(int).sum(1) % 2)


def _spirals(rng: np.random.Generator) -> Dataset:
    y, turns = rng.integers(2, size=_SAMPLES), 3 * np.sqrt(rng.random(_SAMPLES))
    z = turns * np.exp(1j * np.pi * (2 * turns + y))
    return _halves(np.stack([z.real, z.imag], 1) + rng.normal(0, 0.08, (_SAMPLES, 2)), y)


def _spreads(rng: np.random.Generator) -> Dataset:
    y = rng.integers(2, size=_SAMPLES)
    return _halves(rng.standard_normal((_SAMPLES, 20)) * (1 + y[:, None] / 2), y)


def digits(rng: np.random.Generator, noise: float = 0, wild: tuple[Any, float] | None = None) -> Dataset:
    """As vectors. A share `noise` of the training labels is wrong, and `wild` is a place and its value."""
    x, y = load_digits(return_X_y=True)
    data = hold_out(x, y, 0.2, int(rng.integers(2**31)))
    order = rng.permutation(len(data.y_train))
    x, y = data.x_train[order], data.y_train[order]
    if wild:
        x[wild[0]] = wild[1]
    y = np.where(rng.random(len(y)) < noise, (y + rng.integers(1, 10, len(y))) % 10, y)
    return Dataset.from_arrays(x, y, data.x_test, data.y_test)


PROBLEMS = {
    "8 × 8 checkerboard": _checkerboard,
    "Two spirals of three turns": _spirals,
    "Spreads of 1 and 1.5, in 20 dimensions": _spreads,
    "Digits": digits,
    "Digits, 30% wrong labels": functools.partial(digits, noise=0.3),
    "Digits, one cell of 9999": functools.partial(digits, wild=((700, 20), 9999)),
    "Digits, one row of -999": functools.partial(digits, wild=(700, -999)),
    "Digits, a first row of 1e9": functools.partial(digits, wild=(0, 1e9)),
}


def mean_accuracies(problem: str, estimators: dict[str, Any]) -> dict[str, float]:
    """Over three seeds. Each of `estimators` makes an unfitted one."""
    sets = [PROBLEMS[problem](np.random.default_rng(seed)) for seed in range(3)]
    return {
        name: float(np.mean([make().fit(d.x_train, d.y_train).score(d.x_test, d.y_test) for d in sets]))
        for name, make in estimators.items()
    }
