"""Seeded inputs that every side gets. Nothing here imports JAX or PyTorch."""

from typing import NamedTuple

import numpy as np

BANDWIDTH, ADAPTED_CLASSES = 0.3, 8


class Task(NamedTuple):
    """One linear head of a bank, and its anchors `[C,n,d]`."""

    kernel: np.ndarray
    bias: np.ndarray
    anchors: np.ndarray


def normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def unit_vectors(seed: int, *shape: int) -> np.ndarray:
    x = normal(seed, *shape)
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def kde_problem(queries: int, classes: int, anchors: int, d: int) -> tuple[np.ndarray, ...]:
    """Queries, their labels, and anchors."""
    return unit_vectors(0, queries, d), np.arange(queries) % classes, unit_vectors(1, classes, anchors, d)


def bank(tasks: int) -> list[Task]:
    """Models of the size that the GKDE paper uses on TinyImageNet."""
    return [Task(normal(t, 512, 64), normal(t, 64), unit_vectors(t, 2, 1500, 64)) for t in range(tasks)]


def images(count: int, side: int, channels: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(count, side, side, channels), dtype=np.uint8)


def feature_tasks(tasks: int, classes: int, samples: int, d: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each task's features and labels, and last a test set of a fifth the size. Classes overlap."""
    rng = np.random.default_rng(0)
    centres, mixing = normal(1, classes, d) * (3 / d**0.5), normal(2, d, d) / d**0.5 + np.eye(d, dtype="f")
    labels = [rng.choice(own, samples // tasks) for own in np.array_split(np.arange(classes), tasks)]
    labels.append(rng.integers(classes, size=samples // 5))
    return [((centres[y] + normal(3 + i, len(y), d)) @ mixing, y) for i, y in enumerate(labels)]


def split_mnist(path: str, seed: int = 0) -> list[tuple[np.ndarray, np.ndarray]]:
    """The five tasks as flat pixels, in the order that the commands give them, and last the test set."""
    data = np.load(path)
    order = np.random.default_rng([seed, 2]).permutation(len(data["y_train"]))
    x, y = data["x_train"][order], data["y_train"][order]
    splits = [(x[y // 2 == task], y[y // 2 == task]) for task in range(5)] + [
        (data["x_test"], data["y_test"])
    ]
    return [(x.reshape(len(x), -1) / np.float32(255), y.astype(np.int64)) for x, y in splits]


def write_mnist_stand_in(path: str) -> None:
    """Writes data of MNIST's shape and size, from scikit-learn's digits enlarged and shifted."""
    from sklearn.datasets import load_digits  # Slow to import, and the timed processes do not need it.

    digits, rng, arrays = load_digits(), np.random.default_rng(0), {}
    large = np.pad(np.kron(digits.images * 15, np.ones((3, 3))), [(0, 0), (4, 4), (4, 4)]).astype(np.uint8)
    crops = np.lib.stride_tricks.sliding_window_view(large, (28, 28), axis=(1, 2))
    for split, rows in [
        ("train", rng.integers(1400, size=60_000)),
        ("test", rng.integers(1400, 1797, 10_000)),
    ]:
        arrays[f"x_{split}"] = crops[rows, *rng.integers(5, size=(2, len(rows)))]
        arrays[f"y_{split}"] = digits.target[rows]
    np.savez(path, **arrays)
