"""The tables about streams: test-then-train, the one-sample loop, drift, and the kernel search."""

import functools

import numpy as np

from benchmarks.results import drift, online, shapes
from benchmarks.results.cells import number, percent, table
from benchmarks.results.defaults import METHODS, NO_SEARCH
from benchmarks.results.lab import Lab, Record
from benchmarks.results.river_learners import LEARNERS, UNSEEN, unseen_stream
from gkde_jax import GKDEClassifier

_STREAMS = ("segment.csv", "elec.csv", "sea_stream.csv")
_FEATURES, _LOOP_ROWS = "cifar10_resnet18.npz", 4000
#: Each drifting stream's file, and how long its labels stay changed.
_DRIFTS = {"Digits": (None, 450), "CIFAR-10 features": (_FEATURES, 2000)}


def streams(lab: Lab) -> dict[str, str]:
    return {
        "accuracy": _accuracy(lab),
        "unseen": _unseen(lab),
        "speed": _speed(lab),
        "steps": _steps(lab),
        "drift": _drift(lab),
        "kernels": _kernels(lab),
        "fixed": ", ".join(f"{name}={value:g}" for name, value in NO_SEARCH.items()),
    }


def _accuracy(lab: Lab) -> str:
    def cell(name: str, dataset: str) -> str:
        record = lab.measure(
            f"test-then-train of {name} on {dataset}",
            name if name in online.OURS else "river",
            dataset,
            lambda: online.accuracies(name, *online.read_stream(lab.data / dataset)),
        )
        return f"{percent([record], 'head')} / {percent([record], 'whole')}"

    rows = [
        [METHODS.get(name, name), *(cell(name, dataset) for dataset in _STREAMS)]
        for name in (*online.OURS, *LEARNERS, online.REPEAT)
    ]
    return table(["Learner", *(f"`{dataset}`" for dataset in _STREAMS)], rows)


def _unseen(lab: Lab) -> str:
    def cell(name: str, stream: str) -> str:
        key, code = f"test-then-train of {name} on {stream}", name if name in online.OURS else "river"
        record = lab.measure(key, code, None, lambda: online.accuracies(name, *unseen_stream(stream)))
        return percent([record], "whole")

    names = "oddl", *LEARNERS[:3]
    return table(["Learner", *UNSEEN], [[METHODS.get(n, n), *(cell(n, s) for s in UNSEEN)] for n in names])


def _speed(lab: Lab) -> str:
    def row(dataset: str) -> list[str]:
        def work() -> Record:
            return online.speeds(*online.read_stream(lab.data / dataset))

        records = [lab.measure(f"rows a second on {dataset}", "oddl", dataset, work)]
        ours = (f"{number(records, m, ',.0f')} ({number(records, f'{m} first')} s)" for m in online.OURS)
        return [f"`{dataset}`", *ours, number(records, online.RIVAL, ",.0f")]

    return table(["Stream", *map(METHODS.get, online.OURS), online.RIVAL], map(row, _STREAMS))


def _steps(lab: Lab) -> str:
    def row(dataset: str, name: str) -> list[str]:
        def work() -> Record:
            in_order = dataset in _STREAMS
            x, y = online.read_stream(lab.data / dataset) if in_order else drift.shuffled(lab.load(dataset))
            return online.step_seconds(name, x[:_LOOP_ROWS], y[:_LOOP_ROWS])

        records = [lab.measure(f"one-sample loop of {name} on {dataset}", name, dataset, work)]
        return [
            f"`{dataset}`",
            METHODS[name],
            *(number(records, k, ".2f", 1000) for k in ("step", "predict")),
        ]

    rows = [row(dataset, name) for dataset in (_STREAMS[0], _FEATURES) for name in online.OURS]
    return table(["Data", "Method", "Step (ms)", "Bare `predict` (ms)"], rows)


def _drift(lab: Lab) -> str:
    def row(title: str, variant: str) -> list[str]:
        dataset, changed_rows = _DRIFTS[title]

        def work() -> Record:
            data = lab.load(dataset) if dataset else shapes.digits(np.random.default_rng(0))
            return drift.drift_study(data, variant, changed_rows)

        record = lab.measure(f"drift of {variant} on {title}", "oddl", dataset, work)
        cells = [title, variant, *(percent([record], key) for key in ("before", "changed", "returned"))]
        if not record or drift.VARIANTS[variant][1]:
            return [*cells, "", "", ""]
        changes, events = f"{record['change']:,} and {record['back']:,}", "; ".join(record["events"])
        return [*cells, changes, events or "none", record["components"]]

    header = ["Data", "Model", "Before", f"{drift.AFTER_CHANGE} after the change"]
    header += [f"{drift.AFTER_RETURN} after the return", "True changes", "Events", "Components"]
    return table(header, [row(title, variant) for title in _DRIFTS for variant in drift.VARIANTS])


def _kernels(lab: Lab) -> str:
    def row(problem: str) -> list[str]:
        def measure(code: str, estimators: dict) -> Record | None:
            key = f"kernels of {code} on {problem}"
            return lab.measure(key, code, None, lambda: shapes.mean_accuracies(problem, estimators))

        kernels = {"searched": GKDEClassifier, "fixed": functools.partial(GKDEClassifier, config=NO_SEARCH)}
        ours, theirs = measure("gkde", kernels), measure("scikit-learn", shapes.PEERS)
        best = max(shapes.PEERS, key=theirs.get) if theirs else ""
        return [problem, *(percent([ours], key) for key in kernels), percent([theirs], best), best]

    return table(["Problem", "GKDE", "Fixed kernel", "scikit-learn", "Which"], map(row, shapes.PROBLEMS))
