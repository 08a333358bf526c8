"""The tables about the defaults' confidence, their novelty score and their corrections."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from sklearn.covariance import ShrunkCovariance
from sklearn.datasets import load_digits, load_wine
from sklearn.metrics import pairwise_distances, roc_auc_score
from sklearn.preprocessing import normalize

from benchmarks.results.cells import number, percent, table
from benchmarks.results.lab import Lab, Record
from continual_jax.data import Dataset
from continual_jax.estimator import ContinualClassifier
from gkde_jax import GKDEClassifier
from oddl_jax import ODDLClassifier

_FILES = {
    "CIFAR-10 features": "cifar10_resnet18.npz",
    "CIFAR-100 features": "cifar100_dinov2s.npz",
    "CLINC150": "clinc150_minilm.npz",
}
_ESTIMATORS = {"gkde": GKDEClassifier, "oddl": ODDLClassifier}
_SIZES, _DRAWS, _BINS = (1, 2, 3, 8, 50, None), 3, 15
_CORRECTIONS = "forget", "rename", "unlearn", "merge, apart", "merge, overlapping"


def _read(lab: Lab, name: str) -> Dataset:
    with np.load(lab.data / name) as arrays:
        return Dataset.from_arrays(*(arrays[f"{a}_{split}"] for split in ("train", "test") for a in "xy"))


def _halved(load: Callable) -> Dataset:
    x, y = load(return_X_y=True)
    return Dataset.from_arrays(x[::2], y[::2], x[1::2], y[1::2])


def _mislabelled(data: Dataset, share: float) -> Dataset:
    """That share of both splits' labels is drawn at random."""
    rng = np.random.default_rng(2)
    y_train, y_test = (
        np.where(rng.random(len(y)) < share, rng.permutation(y), y) for y in (data.y_train, data.y_test)
    )
    return dataclasses.replace(data, y_train=y_train, y_test=y_test)


def _gaussians(classes: int, size: int, spread: float) -> Dataset:
    rng, arrays = np.random.default_rng(1), []
    centres = spread * rng.standard_normal((classes, 64))
    for y in (np.arange(classes * size) % classes, rng.integers(classes, size=4000)):
        arrays += [centres[y] + rng.standard_normal((len(y), 64)), y]
    return Dataset.from_arrays(*arrays)


def _calibration(load: Callable[[], Dataset], size: int | None) -> Record:
    data, figures = load(), []
    for seed in range(_DRAWS if size else 1):
        order = np.random.default_rng(seed).permutation(len(data.y_train))
        by_class = order[np.argsort(data.y_train[order], kind="stable")]
        ranks = np.arange(len(order)) - np.searchsorted(data.y_train[by_class], data.y_train[by_class])
        rows = by_class[ranks < (size or len(order))]
        model = GKDEClassifier().fit(data.x_train[rows], data.y_train[rows])
        p = model.predict_proba(data.x_test)
        gaps = p.max(1) - (model.classes_[p.argmax(1)] == data.y_test)
        error = abs(np.bincount(np.int32(p.max(1) * _BINS), gaps)).sum() / len(p)
        figures.append([gaps.mean(), error, model.is_novel(data.x_test).mean()])
    means = dict(zip(("gap", "error", "flagged"), np.mean(figures, 0).tolist(), strict=True))
    return means | {"worst": float(max((gap for gap, *_ in figures), key=abs))}


def probabilities(lab: Lab) -> dict[str, str]:
    sets = {title: (name, functools.partial(_read, lab, name), _SIZES) for title, name in _FILES.items()} | {
        "Digits": (None, lambda: _halved(load_digits), _SIZES),
        "Digits, 30% random labels": (None, lambda: _mislabelled(_halved(load_digits), 0.3), (8, 50)),
        "Wine": (None, lambda: _halved(load_wine), (1, 2, 3, 8, None)),
        "2 Gaussian classes": (None, lambda: _gaussians(2, 500, 0.2), _SIZES),
        "4,000 Gaussian classes": (None, lambda: _gaussians(4000, 8, 1.0), (2, 8)),
        "10,000 Gaussian classes": (None, lambda: _gaussians(10_000, 3, 0.8), (2,)),
    }

    def cell(title: str, size: int | None, gap: str, share: str) -> str:
        name, load, sizes = sets[title]
        if size not in sizes:
            return ""
        key = f"confidence on {title}, with {size or 'all'} samples a class"
        records = [lab.measure(key, "gkde", name, lambda: _calibration(load, size))]
        return f"{number(records, gap, '+.1f', 100)} / {percent(records, share)}"

    def by_size(*keys: str) -> str:
        rows = ([title, *(cell(title, size, *keys) for size in _SIZES)] for title in sets)
        return table(["Data", *(size or "All" for size in _SIZES)], rows)

    return {"means": by_size("gap", "error"), "extremes": by_size("worst", "flagged")}


def _tasks(data: Dataset) -> list[np.ndarray]:
    """Each one's rows."""
    order = np.random.default_rng(0).permutation(len(data.y_train))
    return [order[np.isin(data.y_train[order], task)] for task in np.array_split(np.unique(data.y_train), 5)]


def _known_and_unknown(lab: Lab, name: str) -> tuple[Dataset, int, np.ndarray, np.ndarray]:
    """The data, the tasks that are learned before the test, its samples, and which of those are known."""
    data = _read(lab, name)
    with np.load(lab.data / name) as arrays:
        if "x_oos_test" in arrays:
            x = np.r_[data.x_test, arrays["x_oos_test"]]
            return data, 5, x, np.arange(len(x)) < len(data.x_test)
    return data, 4, data.x_test, ~np.isin(data.y_test, data.y_train[_tasks(data)[-1]])


def _our_novelty(
    model: ContinualClassifier, data: Dataset, tasks: int, x: np.ndarray, known: np.ndarray
) -> Record:
    flagged = []
    for done, rows in enumerate(_tasks(data), 1):
        model.partial_fit(data.x_train[rows], data.y_train[rows])
        flagged.append(model.is_novel(data.x_test[np.isin(data.y_test, model.classes_)]).mean())
        if done == tasks:
            auroc = roc_auc_score(known, model.score_samples(x))
    return {"auroc": float(auroc), "least": float(min(flagged)), "most": float(max(flagged))}


def _simple_novelty(data: Dataset, tasks: int, x: np.ndarray, known: np.ndarray) -> Record:
    rows = np.concatenate(_tasks(data)[:tasks])
    train, y, x = (
        np.float64(data.x_train[rows]),
        np.unique(data.y_train[rows], return_inverse=True)[1],
        np.float64(x),
    )

    def relative_mahalanobis(train: np.ndarray, x: np.ndarray) -> np.ndarray:
        means = np.stack([train[y == label].mean(0) for label in range(y.max() + 1)])
        whole, within = (ShrunkCovariance(shrinkage=0.05).fit(a) for a in (train, train - means[y]))
        root = np.linalg.cholesky(within.precision_)
        return whole.mahalanobis(x) - pairwise_distances(x @ root, means @ root).min(1) ** 2

    tenth = np.partition(normalize(x) @ normalize(train).T, -10)[:, -10]
    scores = relative_mahalanobis(train, x), relative_mahalanobis(normalize(train), normalize(x)), tenth
    return {"auroc": max(float(roc_auc_score(known, score)) for score in scores)}


def novelty(lab: Lab) -> str:
    def cells(name: str, method: str) -> list[str]:
        def work() -> Record:
            ours = functools.partial(_our_novelty, _ESTIMATORS[method]()) if method in _ESTIMATORS else None
            return (ours or _simple_novelty)(*_known_and_unknown(lab, name))

        records = [lab.measure(f"novelty of {method} on {name}", method, name, work)]
        flagged = (
            [f"{percent(records, 'least')} to {percent(records, 'most')}"] if method in _ESTIMATORS else []
        )
        return [number(records, "auroc", ".3f"), *flagged]

    methods = "simple scores", *_ESTIMATORS
    rows = (
        [title, *(c for method in methods for c in cells(name, method))] for title, name in _FILES.items()
    )
    return table(["Data", "Best simple score's AUROC", "GKDE's", "Flagged", "ODDL's", "Flagged"], rows)


def _corrected(kind: type[ContinualClassifier], data: Dataset) -> Record:
    x, y, tasks = data.x_train, data.y_train, _tasks(data)
    classes, everything, rng = np.unique(y), np.ones(len(y), bool), np.random.default_rng(0)

    def learned(rows: np.ndarray, labels: np.ndarray = y) -> ContinualClassifier:
        model = kind()
        for task in (kept for task in tasks if len(kept := task[rows[task]])):
            model.partial_fit(x[task], labels[task])
        return model

    dropped, wrong, half = classes[::5], rng.random(len(y)) < 0.1, rng.random(len(y)) < 0.5
    guesses, first, whole = (
        rng.choice(classes, wrong.sum()),
        np.isin(y, classes[: len(classes) // 2]),
        learned(everything),
    )
    pairs = [
        (learned(everything).forget(dropped), learned(~np.isin(y, dropped))),
        (learned(everything).rename({label: label // 2 for label in classes}), learned(everything, y // 2)),
        (learned(~wrong).partial_fit(x[wrong], guesses).unlearn(x[wrong], guesses), learned(~wrong)),
        *((learned(rows).merge(learned(~rows)), whole) for rows in (first, half)),
    ]
    figures = {}
    for name, models in zip(_CORRECTIONS, pairs, strict=True):
        truth = data.y_test // 2 if name == "rename" else data.y_test
        rows = np.isin(truth, models[0].classes_)
        figures[name], figures[f"{name}, afresh"] = (m.score(data.x_test[rows], truth[rows]) for m in models)
    return figures


def corrections(lab: Lab) -> str:
    def row(title: str, method: str) -> list[str]:
        name, kind = _FILES[title], _ESTIMATORS[method]
        records = [
            lab.measure(
                f"corrections of {method} on {name}", method, name, lambda: _corrected(kind, _read(lab, name))
            )
        ]
        cells = (f"{percent(records, key)} / {percent(records, f'{key}, afresh')}" for key in _CORRECTIONS)
        return [title, method.upper(), *cells]

    return table(
        ["Data", "Method", *_CORRECTIONS], (row(t, m) for t in list(_FILES)[:2] for m in _ESTIMATORS)
    )
