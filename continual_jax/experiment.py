"""One run: feeds a stream to a learner, evaluates it, and keeps a checkpoint to resume from."""

import dataclasses
import importlib.metadata
import json
import logging
import os
import platform
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from etils import epath

from continual_jax.arrays import digest
from continual_jax.backbones import FITTING_SAMPLES
from continual_jax.data import Dataset, load_dataset
from continual_jax.evaluation import Evaluation
from continual_jax.interrupts import Interrupted, deferred_signals, stop_if_asked
from continual_jax.learner import Learner
from continual_jax.model import Model
from continual_jax.scalars import ScalarLog
from continual_jax.settings import Config
from continual_jax.store import Store, write_text
from continual_jax.streams import Stream, make_stream

RESULTS = "results.json"
_LOG = logging.getLogger(__name__)
_CHUNK = 2048
_LIBRARIES = ("continual-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


@dataclasses.dataclass
class Position:
    """How far a run has come. It is saved in the manifest, in the same step as the model."""

    data: str
    #: Whether the run began with a saved model.
    continued: bool
    stage: int = 0
    offset: int = 0
    events: int = 0
    seconds: float = 0.0
    matrix: list[list[float | None]] = dataclasses.field(default_factory=list)


def run(
    learner_type: type[Learner],
    config: Config,
    dataset: str | Dataset,
    workdir: epath.PathLike | None = None,
    *,
    start_from: epath.PathLike | None = None,
    cache_dir: str | None = None,
    checkpoint_seconds: float | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    on_note: Callable[[str], None] = _LOG.info,
) -> dict[str, Any]:
    """Trains and evaluates, or continues the same run if `workdir` holds it, and returns the results.

    Args:
      learner_type: `GKDE`, `ODDL` or a baseline.
      config: the method's config.
      dataset: a name or path for `load_dataset`, or the data.
      workdir: gets the model, `results.json` and the logs. The default is a folder under `runs/` that is
        named after the method, the data and the config.
      start_from: a saved model to go on teaching. It may be `workdir` itself.
      cache_dir: keeps the features of a frozen image network, for other runs on the same images.
      checkpoint_seconds: the least time between checkpoints. The default keeps their cost under 5%.
      on_progress: is told how many training samples are done, and how many there are.
      on_note: is told what the user should know, such as the backbone that was chosen.

    Raises:
      ValueError: for bad data or settings, or a `workdir` that holds another run.
      Interrupted: on SIGTERM or Ctrl-C, after saving.
    """
    started = time.monotonic()
    source = None if start_from is None else Store(start_from)
    side = config.stream.image_side
    shape = tuple(source.manifest()["input_shape"]) if source else (side, side) if side else None
    data = (
        load_dataset(dataset, config.seed, config.stream.holdout, shape)
        if isinstance(dataset, str)
        else dataset
    )
    stream = make_stream(data, config.stream, config.seed)
    position = Position(data.fingerprint(), source is not None)
    if workdir is None:
        identity = json.dumps([position.data, config.flat(), source and source.manifest()["parts"]])
        workdir = f"runs/{learner_type.name}-{digest(identity)[:8]}"
    store = Store(workdir)

    with store.locked():
        model, position = _open(learner_type, config, stream, store, source, position)
        results_path = store.folder / RESULTS
        if position.stage == len(stream.stages) and results_path.exists():
            on_note("This run has already finished.")
            return json.loads(results_path.read_text())
        results_path.unlink(missing_ok=True)
        on_note(f"Backbone: {model.backbone.config.name}, with {model.backbone.dimension} features.")
        model.backbone.cache_dir = cache_dir
        evaluation = Evaluation(model, stream)
        trainer = _Trainer(model, stream, store, position, started - position.seconds, checkpoint_seconds)
        trainer.train(evaluation, on_progress)

        results = {"method": learner_type.name, **evaluation.summary(position.matrix)}
        if untrained := results["untrained_test_samples"]:
            on_note(f"{untrained} test samples are of classes that were never trained. They count as wrong.")
        results |= {
            "seconds": trainer.seconds,
            "checkpoint_seconds": trainer.saving_seconds,
            "model_bytes": sum(np.asarray(a).nbytes for a in jax.tree.leaves(model.parts())),
            "dataset": _locate(dataset) if isinstance(dataset, str) else "arrays",
            "stage_sizes": [len(samples) for _, samples in stream.stages],
            "task_classes": [classes.tolist() for classes in stream.classes],
            "workdir": str(store.folder),
            "backbone": model.backbone.config.name,
            "config": config.flat(),
            "versions": {"python": platform.python_version()}
            | {name: importlib.metadata.version(name) for name in _LIBRARIES},
            "hardware": f"{jax.device_count()} × {jax.devices()[0].device_kind}, {os.cpu_count()} cores",
        }
        write_text(results_path, json.dumps(results, indent=1))
    return results


def _locate(dataset: str) -> str:
    """A data set's name, or its path as seen from any folder."""
    return os.path.abspath(dataset) if dataset != "digits" and os.path.exists(dataset) else dataset


def _open(
    learner_type: type[Learner],
    config: Config,
    stream: Stream,
    store: Store,
    source: Store | None,
    fresh: Position,
) -> tuple[Model, Position]:
    """The model to train: the interrupted one, the one to start from, or a new one."""
    if store.exists():
        manifest = store.manifest()
        same_data = manifest.get("run", {}).get("data") == fresh.data
        in_place = source is not None and source.folder == store.folder
        if same_data or not in_place:
            _refuse_other_settings(store, learner_type, config.flat())
            if not same_data:
                raise ValueError(
                    f"{store.folder} holds a model of different data: change the workdir, or give --model"
                )
            if manifest["run"]["continued"] != fresh.continued and not in_place:
                raise ValueError(f"{store.folder} holds a run that differs in whether it was given --model")
            return Model.load(store, [learner_type]), Position(**manifest["run"])
    elif (store.folder / RESULTS).exists():
        raise ValueError(f"{store.folder} has a {RESULTS} that belongs to no model: use another workdir")

    start = stream.stages[0].samples[:FITTING_SAMPLES]
    if source is None:
        labels = np.unique(np.concatenate([samples.y for _, samples in stream.stages]))
        # A task-free model must not depend on where the first task ends.
        x = stream.opening(FITTING_SAMPLES) if learner_type.task_free else start.x
        return Model.create(learner_type, config, x, labels), fresh
    _refuse_other_settings(
        source, learner_type, {k: v for k, v in config.flat().items() if not k.startswith("stream.")}
    )
    model = Model.load(source, [learner_type])
    model.config = config
    # Inputs or labels that do not suit the model must fail before anything is written.
    model.backbone(start[:1].x), model.class_numbers(start.y)
    return model, fresh


def _refuse_other_settings(store: Store, learner_type: type[Learner], settings: dict[str, Any]) -> None:
    manifest = store.manifest()
    if manifest["method"] != learner_type.name:
        raise ValueError(f"{store.folder} holds a model of another method, {manifest['method']}")
    saved = learner_type.config_type.create(overrides=manifest["config"]).flat()
    if changes := [
        f"{name} is {saved[name]!r} there, not {value!r}"
        for name, value in settings.items()
        if saved[name] != value
    ]:
        raise ValueError(f"{store.folder} holds a model with a different config: {'; '.join(changes)}")


class _Trainer:
    """Walks through the stages from `position`, and saves between steps."""

    def __init__(
        self,
        model: Model,
        stream: Stream,
        store: Store,
        position: Position,
        started: float,
        interval: float | None,
    ) -> None:
        self.model, self.stream, self.store, self.position = model, stream, store, position
        self.started, self.interval = started, interval
        self.saving_seconds = 0.0
        self._next_save = time.monotonic() + (30 if interval is None else interval)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def train(self, evaluation: Evaluation, on_progress: Callable[[int, int], None]) -> None:
        position, stages = self.position, self.stream.stages
        ends = np.cumsum([0] + [len(samples) for _, samples in stages]).tolist()
        rows = np.linspace(len(stages) - 1, 0, min(len(stages), self.model.config.stream.evaluations)).round()
        with ScalarLog(self.store.folder, position.events) as self.log, deferred_signals():
            try:
                while position.stage < len(stages):
                    samples, done = stages[position.stage].samples, ends[position.stage] + position.offset
                    on_progress(done, ends[-1])
                    if position.offset < len(samples):
                        step = samples[position.offset :][: _CHUNK if self.model.learner.task_free else None]
                        events = self.model.learn(self.model.features(step.batches()), step.y)
                        self.model.learner.end_task()
                        position.offset += len(step)
                        self.log.write([{"samples": done + len(step)} | event for event in events])
                    else:
                        unmeasured: list[float | None] = [None] * len(self.stream.tests)
                        row = evaluation.row(position.stage) if position.stage in rows else unmeasured
                        position.matrix.append(row)
                        position.stage, position.offset = position.stage + 1, 0
                        if measured := [value for value in row if value is not None]:
                            self.log.write(
                                [{"samples": done, "mean_task_accuracy": float(np.mean(measured))}]
                            )
                    if time.monotonic() >= self._next_save:
                        self._save()
                    stop_if_asked()
            except Interrupted:
                if position.stage or position.offset:
                    self._save()
                raise
            self._save()

    def _save(self) -> None:
        before = time.monotonic()
        self.position.seconds, self.position.events = self.seconds, self.log.flush()
        self.model.save(self.store, {"run": dataclasses.asdict(self.position)})
        cost = time.monotonic() - before
        self.saving_seconds += cost
        self._next_save = time.monotonic() + (max(30, 40 * cost) if self.interval is None else self.interval)
