"""Looks runs up in the record, and makes those that are missing."""

import functools
import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from etils import epath

from benchmarks.results.features import as_features
from benchmarks.results.staleness import code_hash
from continual_jax import experiment
from continual_jax.backbones.catalogue import choose_backbone
from continual_jax.backbones.vision import RECIPES
from continual_jax.data import Dataset, load_dataset
from continual_jax.numerics.trees import digest
from continual_jax.run.scalars import read_scalars
from continual_jax.settings import Config
from continual_jax.storage.files import write_text
from continual_launch.methods import METHODS

Record = dict[str, Any]
_FIGURES = ("accuracy", "grouped_accuracy", "within_task_accuracy", "forgetting", "num_components", "seconds")


class Run(NamedTuple):
    """A training command. `dataset` is a name in the data folder. It may take another's `features`."""

    method: str
    dataset: str
    preset: str = "default"
    settings: tuple[tuple[str, Any], ...] = ()
    features: "Run | None" = None

    def but(self, *groups: dict[str, Any], **settings: Any) -> "Run":
        merged = functools.reduce(dict.__or__, [*groups, settings], dict(self.settings))
        return self._replace(settings=tuple(sorted(merged.items())))

    @property
    def config(self) -> Config:
        return METHODS[self.method].config_type.create(self.preset, dict(self.settings))

    @property
    def code(self) -> str:
        return self.method if self.preset == "default" else f"paper {self.method}"

    @property
    def command(self) -> str:
        ours = self.method in ("gkde", "oddl")
        words = [f"{self.method}-train" if ours else f"continual-baseline --method={self.method}"]
        words += [f"--preset={self.preset}"] * (self.preset != "default") + [f"--dataset=data/{self.dataset}"]
        words += [f"--config.{name}={value}" for name, value in self.settings]
        return " ".join(words + ([f"on the features of {self.features.command}"] if self.features else []))


class Lab:
    """The record is a JSON Lines file, with one line a finished run, and a hash of the code that made it.

    A run whose code has changed since is marked `stale`, and is made again when that is possible.

    Attributes:
      active: whether a missing or stale run is made, if its data is there. A missing one is `None`.
      methods: if there are any, only their runs are made.
      full: whether runs that need an accelerator are made too.
    """

    def __init__(self, record: Path, data: Path, workdir: Path, full: bool = False) -> None:
        self.path, self.data, self.workdir, self.full, self.active = record, data, workdir, full, False
        lines = record.read_text(encoding="utf-8").splitlines() if record.exists() else []
        self.records = {entry["key"]: entry for entry in map(json.loads, lines)}
        self.methods: list[str] = []
        self.used: dict[str, Record] = {}

    def measure(
        self, key: str, method: str, dataset: str | None, work: Callable[[], Record], heavy: bool = False
    ) -> Record | None:
        """`method` names the code that the figures depend on. They say if an image `network` was used."""

        def is_current() -> bool:
            record = self.records.get(key, {})
            return record.get("code") == code_hash(method, record.get("network", False))

        wanted = self.active and (self.full or not heavy) and method in (self.methods or [method])
        if not is_current() and wanted and (dataset is None or (self.data / dataset).exists()):
            print(key, flush=True)
            codes = {network: code_hash(method, network) for network in (False, True)}  # Before any edit.
            started, figures = time.monotonic(), work()
            figures.setdefault("seconds", time.monotonic() - started)
            setting = {"hardware": experiment.describe_hardware(), "jax": jax.__version__}
            self.add(key, figures | setting | {"code": codes[figures.get("network", False)]})
        if key in self.records:
            self.used[key] = self.records[key] | {"stale": not is_current()}
        return self.used.get(key)

    def add(self, key: str, figures: Record) -> None:
        rounded = {name: float(f"{v:.5g}") if isinstance(v, float) else v for name, v in figures.items()}
        self.records[key] = {"key": key} | rounded
        lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in self.records.values())
        write_text(epath.Path(self.path), "".join(lines))

    def train(self, run: Run, heavy: bool = False) -> Record | None:
        return self.measure(run.command, run.code, run.dataset, lambda: self._train(run), heavy)

    def seeds(self, run: Run, count: int, heavy: bool = False) -> list[Record]:
        return [record for seed in range(count) if (record := self.train(run.but(seed=seed), heavy))]

    def load(self, dataset: str, side: int | None = None) -> Dataset:
        return _load(str(self.data / dataset), side)

    def _train(self, run: Run) -> Record:
        config, source = run.config, run.features or run
        data = self.load(run.dataset, config.stream.image_side)
        backbone = choose_backbone(data.x_train.shape[1:], config)
        # A subset's images are extracted as they come, and the next run finds them in the cache.
        if not config.backbone.fine_tune and backbone != "identity" and not config.stream.tests_per_task:
            data = as_features(METHODS[source.method], source.config, run.dataset, data, self.workdir)
            config = run.but({"backbone.name": "identity"}).config
        workdir = self.workdir / digest([run.command, code_hash(run.code, backbone in RECIPES)])
        cache_dir = str(self.workdir / "cache")
        results = experiment.run(METHODS[run.method], config, data, workdir, cache_dir=cache_dir)
        risks = [event for event in read_scalars(workdir) if "source_risk" in event]
        shutil.rmtree(workdir)
        network = {"network": True} if backbone in RECIPES else {}
        return {name: results[name] for name in _FIGURES} | (risks[-1] if risks else {}) | network


@functools.lru_cache(maxsize=1)
def _load(path: str, side: int | None) -> Dataset:
    return load_dataset(path, shape=(side, side) if side else None)
