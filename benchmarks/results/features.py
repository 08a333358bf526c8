"""A data set as a frozen backbone's features, which are extracted once for all the runs that share them."""

import dataclasses
from pathlib import Path

import numpy as np

from benchmarks.results.staleness import code_hash
from continual_jax.backbones import FITTING_SAMPLES
from continual_jax.backbones.extraction import host_features
from continual_jax.data import Dataset, in_batches
from continual_jax.method import Method
from continual_jax.model import Model
from continual_jax.numerics.trees import digest
from continual_jax.run.adapting import Adapting
from continual_jax.run.streams import make_stream
from continual_jax.settings import Config
from continual_jax.storage.store import Store


def as_features(method: type[Method], config: Config, name: str, data: Dataset, workdir: Path) -> Dataset:
    """Through the backbone that a training command would end with. `name` stands for the data."""
    stream = make_stream(data, config.stream, config.seed)
    model = Model.create(method, config, stream.opening(FITTING_SAMPLES), data.y_train[:0])
    store = Store(workdir / f"adapters-{code_hash('adaptation', network=True)}")
    adapting = Adapting(store, None, lambda *_: None, print)
    backbone = adapting.adapt(model, stream.for_model(model.backbone.view, model.taught)).backbone
    # A network's features take long enough that its own revision, and not any change of code, outdates them.
    identity = backbone.fingerprint or [repr(backbone.config), backbone.record, code_hash("backbones")]
    path = workdir / f"features-{digest([name, config.backbone.precision, identity])}.npz"
    if not path.exists():
        splits = {
            split: host_features(b, in_batches(b.view(getattr(data, split))), str(workdir / "cache"))
            for split, b in [("x_train", backbone.for_learning), ("x_test", backbone)]
        }
        workdir.mkdir(parents=True, exist_ok=True)
        np.savez(draft := path.with_suffix(".draft.npz"), **splits)
        draft.replace(path)
    with np.load(path) as saved:
        return dataclasses.replace(data, **saved)
