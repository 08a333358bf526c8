"""One test-then-train run: reads data in its own order, scores it, and keeps a checkpoint to resume from."""

import dataclasses
import json
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from etils import epath

from continual_jax import experiment, prequential
from continual_jax.anytime import Batch
from continual_jax.data import read_in_order
from continual_jax.data.checks import label_key
from continual_jax.data.columns import Rows
from continual_jax.devices import library_settings
from continual_jax.method import Method
from continual_jax.model import Model
from continual_jax.numerics.trees import digest
from continual_jax.run.checkpoints import Checkpoints
from continual_jax.run.signals import Interrupted, deferred_signals, stop_if_asked
from continual_jax.run.tally import Tally
from continual_jax.settings import Config, StreamConfig
from continual_jax.storage.files import write_text
from continual_jax.storage.models import load_model, save_model
from continual_jax.storage.store import Store

PROTOCOL = "test_then_train"
#: The settings that say how the protocol takes its data.
IN_ORDER = {"stream.scenario": "ordered", "stream.holdout": 0.0}
_READING = ("stream.label", "stream.categories", "stream.ignore", "stream.image_side", "stream.task_ids")
# The most samples between chances to save.
_CHUNK = 4096

_Chunks = Iterable[tuple[Any, np.ndarray]]


@library_settings()
def run(
    method: type[Method],
    config: Config,
    dataset: str,
    workdir: epath.PathLike | None = None,
    *,
    checkpoint_seconds: float | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    on_note: Callable[[str], None] = lambda note: None,
) -> dict[str, Any]:
    """Predicts each sample and then learns it, or continues that in `workdir`, and returns the results.

    `config` must include `IN_ORDER`. The arguments and exceptions are those of `experiment.run`.
    """
    _refuse_unused_settings(method, config)
    tally = _survey(read_in_order(dataset, config))
    if workdir is None:
        workdir = f"runs/{method.name}-stream-{digest(json.dumps([tally.data, config.flat()]))[:8]}"
    store = Store(workdir)
    path = store.folder / experiment.RESULTS
    with store.locked():
        model, tally = _open(method, config, store, tally)
        if tally.done == tally.samples and path.exists():
            on_note("This run has already finished.")
            return json.loads(path.read_text())
        if tally.done:
            on_note(f"Resuming after {tally.done:,} of {tally.samples:,} samples.")
        checkpoints = Checkpoints(checkpoint_seconds)

        def save() -> None:
            if model:
                with checkpoints.saving():
                    save_model(model, store, {PROTOCOL: dataclasses.asdict(tally)})

        x, y = next(_after(0, read_in_order(dataset, config)))
        if isinstance(x, Rows) and not model:
            on_note(experiment.describe_columns(x.columns))
        start = model or Model.start(method, config, Batch(x[:1], y[:1], np.ones(1, np.float32)))
        with deferred_signals():
            try:
                for x, y in _after(tally.done, read_in_order(dataset, config, view=start.backbone.view)):
                    on_progress(tally.done, tally.samples)
                    started, fresh, before = time.monotonic(), model is None, model or start
                    answers, model = prequential.test_then_train(before, x, y, fresh)
                    tally.add(answers == model.class_numbers(y), time.monotonic() - started)
                    if checkpoints.due:
                        save()
                    stop_if_asked()
            except Interrupted:
                save()
                raise
            save()

        assert model
        results = {"method": method.name, "protocol": PROTOCOL, **tally.summary()}
        results["events"] = [event._asdict() for event in model.method.events(model.caught_up.state)]
        results["num_components"] = model.num_components
        results |= experiment.describe_run(model, dataset, store)
        write_text(path, json.dumps(results, indent=1))
    return results


def _refuse_unused_settings(method: type[Method], config: Config) -> None:
    if method.for_config(config) is not method:
        raise ValueError("test-then-train is for the presets stream and default, not for the papers' methods")
    usual = {f"stream.{name}": value for name, value in vars(StreamConfig()).items()} | IN_ORDER
    for name, value in config.flat().items():
        if name not in _READING and usual.get(name, value) != value:
            raise ValueError(f"cannot set {name} to {value}: test-then-train takes every sample, in order")


def _survey(chunks: _Chunks) -> Tally:
    """Reads the data through, so that a bad row fails before anything is written."""
    data, samples, repeats, last = "", 0, 0, None
    for x, y in chunks:
        data = digest([data, np.asarray(x), y, *(x.columns.names if isinstance(x, Rows) else ())])
        for label in map(label_key, y.tolist()):
            samples, repeats, last = samples + 1, repeats + (label == last), label
    if not samples:
        raise ValueError("the data has no training samples")
    return Tally(data, samples, repeats)


def _after(done: int, chunks: _Chunks) -> Iterator[tuple[Any, np.ndarray]]:
    for x, y in chunks:
        for start in range(done, len(y), _CHUNK):
            yield x[start : start + _CHUNK], y[start : start + _CHUNK]
        done = max(0, done - len(y))


def _open(method: type[Method], config: Config, store: Store, fresh: Tally) -> tuple[Model | None, Tally]:
    """The workdir's model and tally, if it holds this very run."""
    if not store.exists():
        experiment.refuse_stray_results(store)
        return None, fresh
    saved = store.manifest().get(PROTOCOL)
    if not saved:
        raise ValueError(f"{store.folder} holds a model that is not a stream's: use another workdir")
    experiment.refuse_other_settings(store, method, config.flat())
    if saved["data"] != fresh.data:
        raise ValueError(f"{store.folder} holds a model of different data: use another workdir")
    return load_model(store, [method])[0], Tally(**saved)
