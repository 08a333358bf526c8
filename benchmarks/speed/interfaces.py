"""Times of the library alone: each interface, and the growth with the number of tasks."""

import copy
import importlib.metadata
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
from PIL import Image

from benchmarks.speed import inputs
from benchmarks.speed.worker import peak_megabytes, steady_seconds, timed
from continual_jax.data import load_dataset
from continual_jax.devices import has_bfloat16
from continual_jax.experiment import describe_hardware
from gkde_jax import GKDEClassifier
from oddl_jax import ODDLClassifier

ESTIMATORS = {"gkde": GKDEClassifier, "oddl": ODDLClassifier}
_FILES = 5000


def machine() -> dict[str, str]:
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    names = "jax", "torch", "scikit-learn", "avalanche-lib"
    versions = ", ".join(f"{name} {installed[name]}" for name in names if name in installed)
    hardware = describe_hardware() + ("" if has_bfloat16() else " without bfloat16 instructions")
    return {"backend": jax.default_backend(), "hardware": hardware, "versions": versions}


def cold_start(method: str) -> dict[str, float]:
    """Call it in a new process."""
    (x, y), (queries, _) = inputs.feature_tasks(1, 10, 2000, 64)
    seconds = [timed(lambda: ESTIMATORS[method]().fit(x, y).predict(queries))[0] for _ in range(2)]
    return dict(zip(["The first `fit` and `predict`, 2,000 × 64", "The same again"], seconds, strict=True))


def scaling(method: str, samples: int, classes: int, features: int) -> dict[str, float]:
    """A warm `fit` and `predict`."""
    (x, y), (queries, _) = inputs.feature_tasks(1, classes, samples, features)
    seconds = [timed(lambda: ESTIMATORS[method]().fit(x, y).predict(queries))[0] for _ in range(2)]
    return {"seconds": seconds[1], "megabytes": peak_megabytes()}


def estimator(method: str) -> dict[str, float]:
    """Seconds for each call on a model of 10,000 samples of 512 features."""
    *tasks, (x, y) = inputs.feature_tasks(5, 10, 10_000, 512)
    model, seconds = ESTIMATORS[method](), {}
    for task in tasks:
        model.partial_fit(*task)
    for size in (1, 10, 1000):
        model.predict(x[:size])
        seconds[f"`predict`, batch {size:,}"] = steady_seconds(lambda size=size: model.predict(x[:size]), 0.3)
    with tempfile.TemporaryDirectory() as folder:
        folders = (Path(folder, str(i)) for i in itertools.count())
        seconds["`save`"] = steady_seconds(lambda: model.save(next(folders)), 0.5)
        load = lambda: type(model).load(Path(folder, "0"))  # noqa: E731
        seconds["`load`"] = steady_seconds(load, 0.5)
        seconds["`load`, then the first `predict`"] = steady_seconds(lambda: load().predict(x[:1]), 0.5)
    for size in (1000, 10, 1):
        starts = range(0, len(x), size)
        for _ in range(2):  # The first pass compiles. Merges are rare and dear, so this takes the mean.
            total = sum(
                timed(lambda i=i, n=size: model.partial_fit(x[i : i + n], y[i : i + n]))[0] for i in starts
            )
            total += timed(lambda: jax.block_until_ready(model.model_.state))[0]
        seconds[f"`partial_fit`, batch {size:,}"] = total / len(starts)
    calls = {
        "`test_then_train`, 2,000 samples": lambda m: m.test_then_train(x, y),
        "`is_novel`, batch 1,000": lambda m: m.is_novel(x[:1000]),
        "`embed`, batch 1,000": lambda m: m.embed(x[:1000]),
        "`forget`, then `predict`": lambda m: m.forget(0).predict(x[:1]),
        "`unlearn` 100, then `predict`": lambda m: m.unlearn(x[:100], y[:100]).predict(x[:1]),
        "`merge`, then `predict`": lambda m: m.merge(model).predict(x[:1]),
    }
    for name, call in calls.items():
        seconds[name] = [timed(lambda call=call: call(copy.copy(model)))[0] for _ in range(2)][1]
    return seconds


def plumbing() -> dict[str, float]:
    """Seconds to start, and to read a folder."""

    def python(*arguments: str) -> float:
        return steady_seconds(
            lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        )

    with tempfile.TemporaryDirectory() as folder:
        for i, image in enumerate(inputs.images(_FILES, 32, 3)):
            os.makedirs(f"{folder}/train/{i % 10}", exist_ok=True)
            Image.fromarray(image).save(f"{folder}/train/{i % 10}/{i}.png")
        x = load_dataset(folder).x_train
        return {
            "`import jax`, for scale": python("-c", "import jax"),
            "`import gkde_jax`": python("-c", "import gkde_jax"),
            "`gkde-train --help`": python("-m", "continual_launch.train_gkde", "--help"),
            f"Listing, checking and hashing {_FILES:,} PNG files of 32 × 32": timed(
                lambda: load_dataset(folder)
            )[0],
            "Decoding them": timed(lambda: list(x.batches()))[0],
        }


def growth(method: str, preset: str, tasks: int) -> dict[str, float]:
    """Learns tasks of 400 samples and 2 classes, and predicts after each tenth of them."""
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: (
            compilations.append(seconds) if event.endswith("backend_compile_duration") else None
        )
    )
    small = {"memory_size": 200, "evict": 100, "hidden": 64, "latent": 8, "steps": 5, "discrepancy": "routed"}
    model = ESTIMATORS[method](preset, config=small if (method, preset) == ("oddl", "paper") else None)
    *stream, (x, _) = inputs.feature_tasks(tasks, 2 * tasks, 400 * tasks, 128)

    def work() -> None:
        for count, task in enumerate(stream, 1):
            model.partial_fit(*task)
            if count % (tasks // 10) == 0:
                model.predict(x[:256])

    seconds = timed(work)[0]
    return {
        "components": model.model_.num_components,
        "compilations": len(compilations),
        "compiling": sum(compilations),
        "running": seconds - sum(compilations),
        "megabytes": peak_megabytes(),
    }
