"""Finished runs, as the report reads them."""

import dataclasses
import json
import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from etils import epath

from continual_jax.data import load_for_run
from continual_jax.experiment import RESULTS
from continual_jax.model import Model
from continual_jax.run.evaluation import stream_features
from continual_jax.run.streams import make_stream
from continual_jax.storage.store import Store
from continual_jax.stream_experiment import PROTOCOL

_SEEDS = ("seed", "stream.order_seed")
_EMBEDDED_SAMPLES = 600


@dataclasses.dataclass
class Run:
    folder: epath.Path
    results: dict[str, Any]

    @property
    def streamed(self) -> bool:
        """Whether it is a test-then-train run, which has no tasks and no test split."""
        return self.results.get("protocol") == PROTOCOL

    @property
    def boundaries(self) -> np.ndarray:
        """The number of samples seen at the end of each stage."""
        return np.cumsum(self.results["stage_sizes"])

    @property
    def settings(self) -> dict[str, Any]:
        return {"preset": self.results.get("preset")} | self.results["config"]

    @property
    def matrix(self) -> np.ndarray:
        return np.array(self.results["accuracy_matrix"], float).reshape(-1, len(self.results["test_sizes"]))


def find_runs(folders: Iterable[epath.PathLike]) -> list[Run]:
    """The runs in each folder, or in its subfolders."""
    runs = []
    for folder in map(epath.Path, folders):
        paths = [folder / RESULTS] if (folder / RESULTS).exists() else sorted(folder.glob(f"*/{RESULTS}"))
        if not paths:
            raise ValueError(
                f"{folder} holds no finished run: there is no {RESULTS} in it or in its subfolders"
            )
        for path in paths:
            try:
                run = Run(path.parent, json.loads(path.read_text(encoding="utf-8")))
                needed = ("rolling", "events") if run.streamed else ("accuracy_matrix", "stage_sizes")
                operator.itemgetter("config", *needed)(run.results)
            except (ValueError, KeyError, TypeError, AttributeError):
                raise ValueError(f"{path} is damaged, or is not a run's results") from None
            runs.append(run)
    return runs


def group_runs(runs: list[Run]) -> dict[str, list[Run]]:
    """Runs that differ only in their seeds, under a title that says how they differ from the others."""
    groups = defaultdict(list)
    several_datasets = len({run.results["dataset"] for run in runs}) > 1
    for run in runs:
        method, config = run.results["method"], run.settings
        peers = [other.settings for other in runs if other.results["method"] == method]
        varying = [
            key
            for key in config
            if key not in _SEEDS and any(peer.get(key, config[key]) != config[key] for peer in peers)
        ]
        title = [method, *([run.results["dataset"]] if several_datasets else [])]
        groups[" ".join(title + [f"{key}={config[key]}" for key in varying])].append(run)
    # Where the settings would make too long a title, the folder's name stands for them.
    titles = {
        title: f"{group[0].results['method']}: {group[0].folder.name}" for title, group in groups.items()
    }
    distinct = len(set(titles.values())) == len(titles)
    return {
        titles[title] if distinct and len(title) > 48 else title: group for title, group in groups.items()
    }


def embed_test_samples(run: Run, model: Model) -> tuple[np.ndarray, np.ndarray]:
    """The embeddings and labels of some test samples. The run's data must still be where it was."""
    config = model.config
    data = load_for_run(run.results["dataset"], config, Store(run.folder).manifest())
    if data.fingerprint() != Store(run.folder).manifest().get("run", {}).get("data"):
        raise ValueError(f"{run.results['dataset']} has changed since the run")
    stream = make_stream(data, config.stream, config.seed).for_model(model.backbone.view, model.taught[:0])
    tests = [test for test in stream.tests if len(test)]
    tests = [test[:: -(-len(test) * len(tests) // _EMBEDDED_SAMPLES)] for test in tests]
    if sum(map(len, tests)) < 5:
        raise ValueError("there are too few test samples")
    features = np.concatenate([stream_features(model.backbone, test) for test in tests])
    return model.predictor[1].embed(features), np.concatenate([test.y for test in tests])
