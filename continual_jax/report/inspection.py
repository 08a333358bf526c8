"""What only a run's model can show: its embeddings of test samples, and samples from its VAEs."""

from typing import NamedTuple

import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from threadpoolctl import threadpool_limits

from continual_jax.baselines.base import Baseline
from continual_jax.data import load_for_run
from continual_jax.experiment import IN_MEMORY
from continual_jax.method import Method
from continual_jax.model import Model
from continual_jax.predictor import Predictor
from continual_jax.report.runs import Run
from continual_jax.run.evaluation import stream_features
from continual_jax.run.streams import make_stream
from continual_jax.storage.models import load_model
from continual_jax.storage.store import Store

# A legend of more classes cannot be read.
_MAX_CLASSES = 20
_SAMPLES = 300


class Inspection(NamedTuple):
    """`generated` and `embedded` are the arguments of the figures. Without the second, `problem` says why."""

    generated: tuple[np.ndarray, tuple[int, ...] | None] | None = None
    embedded: tuple[np.ndarray, np.ndarray] | None = None
    problem: str = ""


def inspect_model(run: Run, methods: list[type[Method]]) -> Inspection:
    generated = None
    try:
        model = load_model(Store(run.folder), methods)[0]
        # A baseline compares plain features, so solving for its predictor would be wasted.
        head = Predictor() if isinstance(model.method, Baseline) else model.predictor[1]
        if (samples := head.generate(10)) is not None:
            generated = samples, model.backbone.shape if model.backbone.gives_pixels else None
        features, labels = _sample_features(run, model)
        return Inspection(generated, (_tsne(head.embed(features)), labels))
    except (ValueError, OSError) as error:
        return Inspection(generated, problem=str(error))


def _sample_features(run: Run, model: Model) -> tuple[np.ndarray, np.ndarray]:
    """The features and labels of some test samples. The run's data must still be where it was."""
    config, name, manifest = model.config, run.results["dataset"], Store(run.folder).manifest()
    if name == IN_MEMORY:
        raise ValueError("the run was given its data in memory")
    data = load_for_run(name, config, manifest)
    if data.fingerprint() != manifest.get("run", {}).get("data"):
        raise ValueError(f"{name} has changed since the run")
    stream = make_stream(data, config.stream, config.seed).for_model(model.backbone.view, model.taught[:0])
    classes = np.unique(np.concatenate([test.y for test in stream.tests]))
    shown = classes[_spaced(len(classes), _MAX_CLASSES)]
    tests = [kept for test in stream.tests if len(kept := test[np.isin(test.y, shown)])]
    total = sum(map(len, tests))
    if total < 5:
        raise ValueError("there are too few test samples")
    tests = [test[_spaced(len(test), -(-_SAMPLES * len(test) // total))] for test in tests]
    features = np.concatenate([stream_features(model.backbone, test) for test in tests])
    return features, np.concatenate([test.y for test in tests])


def _spaced(length: int, most: int) -> np.ndarray:
    return np.linspace(0, length, min(length, most), endpoint=False).astype(int)


def _tsne(points: np.ndarray) -> np.ndarray:
    start = np.random.default_rng(0).normal(0, 1e-4, (len(points), 2))
    tsne = TSNE(perplexity=min(20, len(points) / 4), init=start, max_iter=400, angle=0.8, random_state=0)
    with threadpool_limits(1):  # On so few points, threads would spend their time waiting for each other.
        return tsne.fit_transform(PCA(min(50, *points.shape), random_state=0).fit_transform(points))
