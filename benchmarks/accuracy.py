"""Accuracy of the defaults, the baselines and the ablations, all on the same features.

  python benchmarks/accuracy.py --data=data --output=runs/accuracy

The data folder holds the `.npz` files that `BENCHMARKS` names. Finished runs are skipped.
"""

import dataclasses
import functools
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

from continual_jax import experiment
from continual_jax.backbones import FITTING_SAMPLES, Backbone
from continual_jax.data import Dataset, load_dataset
from continual_jax.settings import Config
from continual_jax.streams import make_stream
from continual_launch.command import run_command
from continual_launch.methods import METHODS
from gkde_jax import GKDE
from oddl_jax import ODDL

PHOTOS = {"backbone.filters": 512, "backbone.mirror": True}
PERMUTED = {"stream.scenario": "permuted", "stream.num_tasks": 10, "stream.samples_per_task": 1000}
#: Each benchmark's file, settings and number of seeds.
BENCHMARKS = {
    "cifar10-features": ("cifar10_resnet18.npz", {}, 3),
    "cifar100-features": ("cifar100_dinov2s.npz", {"stream.num_tasks": 10}, 3),
    "permuted-mnist": ("mnist.npz", PERMUTED, 3),
    "split-mnist": ("mnist.npz", {}, 3),
    "split-cifar10": ("cifar10.npz", PHOTOS, 1),
    "split-cifar100": ("cifar100.npz", PHOTOS | {"stream.num_tasks": 10}, 1),
}
RATES = "learning_rate", (1e-4, 3e-4, 1e-3)
#: What each baseline may tune for each benchmark. GKDE and ODDL tune nothing.
GRIDS = {"finetune": RATES, "replay": RATES, "joint": RATES}
GRIDS |= {"slda": ("ridge", (1e-3, 0.01, 0.1, 1.0)), "ranpac": ("ridge", (0.01, 0.1, 0.3, 1.0))}
TUNING_SAMPLES = 15_000
#: Each is a method, a preset and overrides, run on validation data.
ABLATIONS = {
    "GKDE, default": (GKDE, "default", {}),
    "plain KDE weights": (GKDE, "default", {"pool.ridge": 1e4}),
    "diagonal bandwidth": (GKDE, "default", {"pool.shrinkage": 1.0}),
    "fixed bandwidth": (GKDE, "default", {"pool.shrinkage": 0.3, "pool.sharpness": 1.0}),
    "one anchor a class": (GKDE, "default", {"pool.anchors_per_class": 1}),
    "imbalanced stream": (GKDE, "default", {"stream.scenario": "imbalanced"}),
    "imbalanced stream, no balance": (GKDE, "default", {"stream.scenario": "imbalanced", "pool.balance": 0}),
    "per-task heads, posterior loss": (GKDE, "paper", {"loss": "posterior"}),
    "per-task heads (paper)": (GKDE, "paper", {}),
    "ODDL, default": (ODDL, "default", {}),
    "random selection": (ODDL, "default", {"selection": "random"}),
    "diverse selection": (ODDL, "default", {"selection": "diverse"}),
    "balanced selection": (ODDL, "default", {"selection": "balanced"}),
    "neural components (paper)": (ODDL, "paper", {}),
}

FLAGS = flags.FLAGS
flags.DEFINE_string("data", "data", "The folder of data files.")
flags.DEFINE_string("output", "runs/accuracy", "Gets one results file a run.")
flags.DEFINE_list("benchmarks", list(BENCHMARKS), "Which benchmarks to run.")
flags.DEFINE_list("methods", list(METHODS), "Which methods to run.")
flags.DEFINE_bool("ablation", False, "Runs the ablations in place of the methods.")


def stream_settings(benchmark: str, seed: int) -> dict[str, Any]:
    return BENCHMARKS[benchmark][1] | {"seed": seed, "stream.order_seed": seed, "stream.evaluations": 1}


@functools.lru_cache(maxsize=1)
def features(benchmark: str, seed: int) -> Dataset:
    """Extracts the features once for all methods, from a backbone fitted on the start of the stream."""
    data = load_dataset(f"{FLAGS.data}/{BENCHMARKS[benchmark][0]}")
    config = Config.create(overrides=stream_settings(benchmark, seed))
    if data.x_train.ndim == 2 or config.stream.scenario == "permuted":
        return data
    opening = make_stream(data, config.stream, seed).opening(FITTING_SAMPLES)
    backbone = Backbone.fit(config, opening)
    return dataclasses.replace(data, x_train=backbone(data.x_train), x_test=backbone(data.x_test))


def result(benchmark: str, seed: int, name: str, recipe: tuple) -> dict[str, Any]:
    path = Path(FLAGS.output, benchmark, f"{name}-{seed}.json")
    if not path.exists():
        kind, preset, overrides = recipe
        overrides = stream_settings(benchmark, seed) | {"backbone.name": "identity"} | overrides
        with tempfile.TemporaryDirectory() as workdir:
            results = experiment.run(
                kind, kind.config_type.create(preset, overrides), features(benchmark, seed), workdir
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(results))
    return json.loads(path.read_text())


def tuned(benchmark: str, method: str) -> tuple:
    """The method's recipe, with the grid's best value on a fifth of the training data."""
    if method not in GRIDS:
        return METHODS[method], "default", {}
    (name, values), settings = GRIDS[method], BENCHMARKS[benchmark][1]
    share = settings.get("stream.samples_per_task", TUNING_SAMPLES // settings.get("stream.num_tasks", 5))
    split = {"stream.validation": 0.02 if settings is PERMUTED else 0.2, "stream.samples_per_task": share}

    if method == "slda" and settings is not PERMUTED:  # It is cheap enough to tune at full size.
        del split["stream.samples_per_task"]

    def accuracy(value: float) -> float:
        return result(
            benchmark, 0, f"tune-{method}-{value}", (METHODS[method], "default", split | {name: value})
        )["accuracy"]

    return METHODS[method], "default", {name: max(values, key=accuracy)}


def main() -> None:
    for benchmark in FLAGS.benchmarks:
        if FLAGS.ablation:
            split = {"stream.validation": 0.02 if BENCHMARKS[benchmark][1] is PERMUTED else 0.2}
            recipes = {
                name: (kind, preset, overrides | split)
                for name, (kind, preset, overrides) in ABLATIONS.items()
                if not overrides.keys() & BENCHMARKS[benchmark][1].keys()
            }
        else:
            recipes = {method: tuned(benchmark, method) for method in FLAGS.methods}
        seeds = range(1 if FLAGS.ablation else BENCHMARKS[benchmark][2])
        rows = [[result(benchmark, seed, name, recipe) for name, recipe in recipes.items()] for seed in seeds]
        for name, runs in zip(recipes, zip(*rows, strict=True), strict=True):
            percent, components = [100 * r["accuracy"] for r in runs], [r["num_components"] for r in runs]
            print(
                f"{benchmark:18} {name:32} {np.mean(percent):6.2f} ± {np.std(percent):.2f}  {components}",
                flush=True,
            )


if __name__ == "__main__":
    run_command(main, __doc__)
