"""Small data sets and models for the tests."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from scipy.spatial.distance import cdist

from continual_jax.backbones.extraction import host_features
from continual_jax.data import Dataset
from continual_jax.model import Model
from continual_jax.numerics.trees import as_dictionaries, digest
from continual_jax.storage.models import model_parts
from gkde_jax import GKDE, GKDEClassifier
from oddl_jax import ODDL, ODDLClassifier

SMALL_NEURAL = {"memory_size": 100, "round_size": 20, "evict": 20, "hidden": 32, "latent": 4, "generated": 64}
SMALL_NEURAL |= {"learning_rate": 0.01, "batch_size": 32}
SMALL_HEADS = {"embedding_dim": 8, "num_anchors": 20, "epochs": 4, "batch_size": 32, "learning_rate": 0.02}

#: A method, preset and overrides for each way that a model can be built.
VARIANTS = {
    "gkde": (GKDE, "default", {}),
    "gkde-paper": (GKDE, "paper", SMALL_HEADS),
    "oddl": (ODDL, "default", {"buffer_size": 256}),
    "oddl-paper": (ODDL, "paper", SMALL_NEURAL),
}


def blobs(classes=6, size=80, dimension=12, spread=2.0, seed=0, test_size=20):
    """Gaussian classes with unit noise, in random order."""
    rng = np.random.default_rng(seed)
    centres = spread * rng.standard_normal((classes, dimension))

    def split(n):
        y = rng.permutation(np.repeat(np.arange(classes), n))
        return np.float32(centres[y] + rng.standard_normal((len(y), dimension))), y

    return Dataset.from_arrays(*split(size), *split(test_size))


def configure(variant, **overrides):
    kind, preset, base = VARIANTS[variant]
    return kind, kind.config_type.create(preset, base | overrides)


def classifier(variant):
    kind, preset, overrides = VARIANTS[variant]
    return (GKDEClassifier if kind is GKDE else ODDLClassifier)(preset, config=overrides)


def contains_a_sample(parts, x):
    rows = [
        np.reshape(a, (-1, x.shape[1])) for a in jax.tree.leaves(parts) if np.shape(a)[-1:] == x.shape[1:]
    ]
    return bool(rows) and cdist(x, np.concatenate(rows)).min() < 0.1


def float64_probabilities(sums, confidence):
    """What a default makes of its kernel sums, near the data."""
    scores = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    sure, unsure = np.log1p(np.exp(10 * scores)) ** float(confidence.temperature), np.exp(scores / 10)
    doubt = float(confidence.doubt)
    return (1 - doubt) * sure / sure.sum(1, keepdims=True) + doubt * unsure / unsure.sum(1, keepdims=True)


def new_model(variant, x, labels=(), **overrides):
    return Model.create(*configure(variant, **overrides), x, np.array(labels, int))


def features(backbone, x):
    return host_features(backbone, [x])


def teach(model, x, y):
    """The model after one task, as a command teaches it."""
    model = model.with_labels(y)
    return model.learn(model.features([x], len(y)), model.class_numbers(y))[0].end_task()


def trained(variant, data, tasks, **overrides):
    """A model that has learned the given lists of classes in turn."""
    model = new_model(variant, data.x_train[np.isin(data.y_train, tasks[0])], **overrides)
    for classes in tasks:
        rows = np.isin(data.y_train, classes)
        model = teach(model, data.x_train[rows], data.y_train[rows])
    return model


def scores(model, x):
    return model.predictor[1].scores(features(model.backbone, x))


def saved_digest(model):
    return digest(as_dictionaries(model_parts(model)))


def predict(model, x):
    return model.labels[scores(model, x).predict()]


def accuracy(model, data):
    return np.mean(predict(model, data.x_test) == data.y_test)


def lowered_products(function, *arguments):
    """The lines of a function's StableHLO that multiply matrices or convolve."""
    text = jax.jit(function).lower(*arguments).as_text()
    return re.findall(r".*stablehlo\.(?:dot_general|convolution).*", text)


def save_npz(path, data):
    np.savez(path, **vars(data))
    return path


def command_line(name, *arguments):
    return [str(Path(sys.executable).with_name(name)), *map(str, arguments)]


def installed_command(name, *arguments, **options):
    return subprocess.run(command_line(name, *arguments), capture_output=True, text=True, **options)
