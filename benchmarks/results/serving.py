"""The table about ONNX files, each served by a process that can import only onnxruntime and NumPy."""

import functools
import importlib.metadata
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.results.cells import number, table
from benchmarks.results.lab import Lab, Record
from gkde_jax import GKDEClassifier

#: Each model's data, its number of training samples, and its settings.
_MODELS = {
    "CIFAR-100 features": ("cifar100_dinov2s.npz", 10_000, {}),
    "MNIST, one layer of `patches`": ("mnist.npz", 5000, {}),
    "CIFAR-10, two layers of `patches`": ("cifar10.npz", 3000, {}),
    "CIFAR-10, adapted `dinov2_small`": ("cifar10.npz", 320, {"backbone.name": "dinov2_small"}),
}
_QUERIES = 100
_SERVER = """
import time
started = time.perf_counter()
import numpy, onnxruntime
session, x = onnxruntime.InferenceSession("model.onnx"), numpy.load("inputs.npy")
session.run(None, {"inputs": x[:1]})
first = time.perf_counter()
outputs = session.run(None, {"inputs": x})
numpy.savez("answers.npz", *outputs, first - started, (time.perf_counter() - first) / len(x))
"""


def serve(folder: Path, x: np.ndarray) -> list[np.ndarray]:
    """The outputs of the folder's `model.onnx`, and the seconds to a first answer and for a sample."""
    for package in map(importlib.metadata.distribution, ("numpy", "onnxruntime")):
        for name in {file.parts[0] for file in package.files} - {".."}:
            (folder / name).symlink_to(package.locate_file(name))
    np.save(folder / "inputs.npy", x)
    subprocess.run([sys.executable, "-E", "-S", "-c", _SERVER], cwd=folder, check=True)
    with np.load(folder / "answers.npz") as answers:
        return list(answers.values())


def _served(lab: Lab, dataset: str, count: int, settings: dict) -> Record:
    data, rng = lab.load(dataset), np.random.default_rng(0)
    rows, x = rng.permutation(len(data.y_train))[:count], np.asarray(data.x_test[:_QUERIES])
    x = x if x.dtype == np.uint8 else x.astype(np.float32)
    fitted = GKDEClassifier(config=settings).fit(data.x_train[rows], data.y_train[rows])
    assert ("adapters" in fitted.backbone_.record) == bool(settings)  # Adapting declines too few images.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fitted.export(folder / "export")
        model = GKDEClassifier.load(folder / "export")
        model.export_onnx(folder / "model.onnx")
        probabilities, novelty, first, each = serve(folder, x)
        return {
            "megabytes": (folder / "model.onnx").stat().st_size / 1e6,
            "first": float(first),
            "each": 1e3 * float(each),
            "probability": float(abs(probabilities - model.predict_proba(x)).max()),
            "novelty": float(abs(novelty + model.score_samples(x)).max()),
            "network": bool(settings),
        }


def serving(lab: Lab) -> str:
    columns = {"File (MB)": ("megabytes", ".0f"), "First answer (s)": ("first", ".2f")}
    columns |= {"A sample (ms)": ("each", ".2f"), "Probability": ("probability", ".0e")}
    columns |= {"Novelty": ("novelty", ".0e")}

    def row(title: str, dataset: str, count: int, settings: dict) -> list[str]:
        work = functools.partial(_served, lab, dataset, count, settings)
        records = [lab.measure(f"an ONNX file of {title}", "gkde", dataset, work)]
        return [title, f"{count:,}", *(number(records, *column) for column in columns.values())]

    return table(["Model", "Samples", *columns], (row(title, *model) for title, model in _MODELS.items()))
