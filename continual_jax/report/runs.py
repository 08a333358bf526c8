"""Finished runs, as the report reads them."""

import dataclasses
import functools
import json
import operator
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from etils import epath

from continual_jax.experiment import RESULTS, completed
from continual_jax.settings import Config
from continual_jax.storage.store import Store
from continual_jax.stream_experiment import PROTOCOL
from continual_jax.text import printable

SEEDS = ("seed", "stream.order_seed")
# A run that was saved before a setting of the stream existed ran as its default does.
_STREAM_DEFAULTS = {name: value for name, value in Config().flat().items() if name.startswith("stream.")}
# A run's own folders. `earlier` has results that its present ones replaced.
_WITHIN_A_RUN = ("earlier", "parts", "tensorboard")
_LONGEST_TITLE = 60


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

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return _STREAM_DEFAULTS | self.results["config"]

    @property
    def seeds(self) -> list[int | None]:
        return [self.settings[name] for name in SEEDS]

    @property
    def matrix(self) -> np.ndarray:
        return np.array(self.results["accuracy_matrix"], float).reshape(-1, len(self.results["test_sizes"]))


#: Runs that differ only in their seeds, by their title.
Groups = dict[str, list[Run]]


def find_runs(folders: Iterable[epath.PathLike]) -> list[Run]:
    """The finished runs in the folders, at any depth. Each comes once."""
    runs: dict[str, Run] = {}
    for folder in map(epath.Path, folders):
        found = [run for inner in _folders(folder, set()) if (run := _read(inner))] if folder.is_dir() else []
        if not found:
            raise ValueError(f"{folder} holds no finished run: there is no run's {RESULTS} in it or below it")
        runs |= {os.path.realpath(run.folder): run for run in found}
    return list(runs.values())


def _folders(folder: epath.Path, seen: set[str]) -> Iterator[epath.Path]:
    if (real := os.path.realpath(folder)) in seen:  # A link has led back.
        return
    seen.add(real)
    yield folder
    own = _WITHIN_A_RUN if Store(folder).exists() or (folder / RESULTS).exists() else ()
    for path in sorted(folder.iterdir()):
        if path.name not in own and not path.name.startswith(".") and path.is_dir():
            yield from _folders(path, seen)


def _read(folder: epath.Path) -> Run | None:
    if not (path := folder / RESULTS).exists():
        return None
    try:
        run = Run(folder, json.loads(path.read_text(encoding="utf-8")))
        needed = ("rolling", "events") if run.streamed else ("accuracy_matrix", "stage_sizes")
        operator.itemgetter("config", "method", "dataset", "accuracy", "num_components", *needed)(run.results)
        run.results = run.results if run.streamed else completed(run.results)
    except (ValueError, KeyError, TypeError, AttributeError):
        if Store(folder).exists():
            raise ValueError(f"{path} is damaged") from None
        warnings.warn(f"{path} is damaged, or is not a run's results, so it is left out.", stacklevel=2)
        return None
    return run


def dataset_names(runs: Iterable[Run]) -> dict[str, str]:
    """Each data set's name: that of its file, unless two share it."""
    names = {run.results["dataset"]: os.path.basename(run.results["dataset"]) for run in runs}
    return names if len(set(names.values())) == len(names) else {path: path for path in names}


def group_runs(runs: list[Run]) -> Groups:
    """A title has the method and its preset, and whatever else tells its runs from the others."""
    groups, datasets, names = defaultdict(list), dataset_names(runs), [_name(run, runs) for run in runs]
    for run, name in zip(runs, names, strict=True):
        # A method's settings matter beside its other runs, and the stream's beside all runs on the same data.
        peers = [other for other, other_name in zip(runs, names, strict=True) if other_name == name]
        rivals = [other for other in runs if other.results["dataset"] == run.results["dataset"]]
        differences = [
            f"{key.removeprefix('stream.')}={value}"
            for key, value in run.settings.items()
            if key not in SEEDS
            and (key, value) not in _STREAM_DEFAULTS.items()
            and any(
                o.settings.get(key, value) != value for o in (rivals if key in _STREAM_DEFAULTS else peers)
            )
        ]
        dataset = [datasets[run.results["dataset"]]] if len(datasets) > 1 else []
        groups[" ".join([name, *dataset, *differences])].append(run)
    short = [_shortened(title, group, runs) for title, group in groups.items()]
    return {
        printable(title if short.count(brief) > 1 else brief): group
        for brief, (title, group) in zip(short, groups.items(), strict=True)
    }


def _name(run: Run, runs: list[Run]) -> str:
    method, preset = run.results["method"], run.results.get("preset")
    if preset is None and any(o.results["method"] == method and "preset" in o.results for o in runs):
        return f"{method} (earlier version)"
    return method if preset in (None, "default") else f"{method} {preset}"


def _shortened(title: str, group: list[Run], runs: list[Run]) -> str:
    """Where the settings would make too long a title, the group's folder stands for them."""
    if len(title) <= _LONGEST_TITLE:
        return title
    own, shared = (os.path.commonpath([os.path.abspath(r.folder) for r in some]) for some in (group, runs))
    brief = f"{_name(group[0], runs)}: {os.path.relpath(own, shared)}"
    return title if own == shared else min(title, brief, key=len)
