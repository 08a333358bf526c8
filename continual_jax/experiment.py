"""One run: feeds a stream to a method, evaluates it, and keeps a checkpoint to resume from."""

import contextlib
import dataclasses
import importlib.metadata
import itertools
import json
import logging
import os
import platform
import textwrap
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from etils import epath

from continual_jax.backbones import FITTING_SAMPLES, Backbone
from continual_jax.data import Dataset, load_for_run
from continual_jax.data.cells import CATEGORY
from continual_jax.data.columns import Columns, Rows
from continual_jax.devices import failing_together, is_writer, library_settings, num_hosts, require_same
from continual_jax.method import Method
from continual_jax.model import Model
from continual_jax.numerics.trees import digest
from continual_jax.run import metrics
from continual_jax.run.adapting import Adapting
from continual_jax.run.loop import Loop, Position
from continual_jax.run.scalars import SCALARS
from continual_jax.run.streams import Samples, Stream, make_stream
from continual_jax.settings import Config
from continual_jax.storage.files import write_text
from continual_jax.storage.models import load_model, model_parts, saved_config
from continual_jax.storage.parts import pack
from continual_jax.storage.store import Store

RESULTS = "results.json"
_LOG = logging.getLogger(__name__)
_LIBRARIES = ("continual-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_FORMER_ORDER = (
    "This run keeps the class order that order_seed gave when it began, which is not iCaRL's and PyCIL's. "
    "For theirs, use a new workdir."
)
#: A run's `dataset`, if it was given the data itself.
IN_MEMORY = "arrays"


@library_settings()
def run(
    method: type[Method],
    config: Config,
    dataset: str | Dataset,
    workdir: epath.PathLike | None = None,
    *,
    start_from: epath.PathLike | None = None,
    backbone_from: epath.PathLike | None = None,
    cache_dir: str | None = None,
    checkpoint_seconds: float | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    on_note: Callable[[str], None] = _LOG.info,
) -> dict[str, Any]:
    """Trains and evaluates, or continues the same run if `workdir` holds it, and returns the results.

    Args:
      method: `GKDE`, `ODDL`, a baseline, or your own `Method`.
      config: the method's config, or that of its published form.
      dataset: a name or path for `load_dataset`, or the data.
      workdir: gets the model, `results.json` and the logs. The default is a folder under `runs/` that is
        named after the method, the data and the config.
      start_from: a saved model to go on teaching. It may be `workdir` itself.
      backbone_from: a saved model whose fitted backbone a new model takes, so that the two can be merged.
      cache_dir: keeps the features of a frozen image network, for other runs on the same images.
      checkpoint_seconds: the least time between checkpoints. The default keeps their cost under 5%.
      on_progress: is told how many training samples are done, and how many there are.
      on_note: is told what the user should know, such as the backbone that was chosen.

    Raises:
      ValueError: for bad data or settings, or a `workdir` that holds another run.
      Interrupted: on SIGTERM or Ctrl-C, after saving.
    """
    started = time.monotonic()
    if start_from is not None and backbone_from is not None:
        raise ValueError("give --model or --backbone_from, not both")
    source, donor = (None if folder is None else Store(folder) for folder in (start_from, backbone_from))
    saved = source.manifest() if source else donor.manifest() if donor else None
    backbone = load_model(donor, [method])[0].backbone if donor else None
    if backbone:
        config = config.create(config.preset, config.flat() | backbone.config.flat())
    data = load_for_run(dataset, config, saved) if isinstance(dataset, str) else dataset
    whole = make_stream(data, config.stream, config.seed)
    position = Position(data.fingerprint(), source is not None, standard_order=True)
    if workdir is None:
        identity = json.dumps([position.data, config.flat(), saved and saved["parts"]])
        workdir = f"runs/{method.name}-{digest(identity)[:8]}"
    store = Store(workdir)

    results_path = store.folder / RESULTS
    with contextlib.ExitStack() as stack:
        with failing_together():
            stack.enter_context(store.locked())
            model, position, resumed = _open(method, config, whole, store, source, position, backbone)
            if config.stream.order_seed is not None and not position.standard_order:
                on_note(_FORMER_ORDER)
                whole = make_stream(data, config.stream, config.seed, np.random.default_rng)
            stream = whole.for_model(model.backbone.view, model.taught[: position.known])
            finished = resumed and position.stage == len(stream.stages) and results_path.exists()
        state = json.dumps([config.flat(), position.data, position.stage, position.offset, finished])
        require_same(state, "the hosts differ in their settings, data or checkpoint: give them one workdir")
        if finished:
            on_note("This run has already finished.")
            return completed(json.loads(results_path.read_text()))
        if is_writer() and not resumed and (earlier := _keep_earlier_run(store)):
            on_note(f"The earlier run's results are now in {earlier}.")
        if isinstance(data.x_train, Rows):
            on_note(describe_columns(data.x_train.columns))
        on_note(f"Backbone: {model.backbone.config.name}, with {model.backbone.dimension} features.")
        if stream.ids:
            on_note(f"The data's own ids define {len(stream.ids)} tasks: {listed(stream.ids)}.")
        counts = _count_samples(whole, stream, data.held_out or config.stream.validation > 0, on_note)
        adapting = Adapting(store, checkpoint_seconds, on_progress, on_note)
        if not (resumed or source or donor):
            model = adapting.adapt(model, stream)
        position.seconds += time.monotonic() - started
        loop = Loop(model, stream, store, position, checkpoint_seconds, cache_dir)
        if loop.measured_stages < len(stream.stages):
            on_note(
                f"{loop.measured_stages} of {len(stream.stages)} stages are measured. For the figures over "
                f"the whole stream, set stream.evaluations={len(stream.stages)}."
            )
        loop.train(on_progress)
        adapting.clear()

        results = {"method": method.name, **loop.evaluation.summary(loop.model, position.matrix)}
        if untrained := results["untrained_test_samples"]:
            on_note(f"{untrained} test samples are of classes that were never trained. They count as wrong.")
        results |= counts | {
            "seconds": loop.seconds,
            "checkpoint_seconds": loop.checkpoints.seconds,
            "stage_sizes": [len(samples) for _, samples in stream.stages],
            "task_classes": [classes.tolist() for classes in stream.classes],
            "task_ids": list(stream.ids),
            "preset": config.preset,
        }
        results |= metrics.over_the_stream(results, position.within_stages)
        results |= describe_run(loop.model, dataset, store)
        with failing_together():
            if is_writer():
                write_text(results_path, json.dumps(results, indent=1))
    return results


def completed(results: dict[str, Any]) -> dict[str, Any]:
    """Saved results, with any figures that follow from them but that an earlier version did not write."""
    return metrics.over_the_stream(results) | {"test_samples": sum(results["test_sizes"])} | results


def describe_run(model: Model, dataset: str | Dataset, store: Store) -> dict[str, Any]:
    """What every kind of run says about itself in its results."""
    return {
        "model_bytes": sum(a.nbytes for part in model_parts(model).values() for a in pack(part).values()),
        "dataset": _locate(dataset) if isinstance(dataset, str) else IN_MEMORY,
        "workdir": str(store.folder),
        "backbone": model.backbone.config.name,
        "config": model.config.flat(),
        "versions": {"python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in _LIBRARIES},
        "hardware": describe_hardware(),
    }


def _keep_earlier_run(store: Store) -> epath.Path | None:
    """Moves the results and logs of the run that made this model into a folder of their own."""
    paths = [path for name in (SCALARS, "tensorboard", RESULTS) if (path := store.folder / name).exists()]
    if not paths or not store.exists():
        return None
    earlier = next(
        path for i in itertools.count(1) if not (path := store.folder / "earlier" / str(i)).exists()
    )
    earlier.mkdir(parents=True)
    for path in paths:
        path.rename(earlier / path.name)
    return earlier


def _count_samples(
    whole: Stream, stream: Stream, held_out: bool, on_note: Callable[[str], None]
) -> dict[str, int]:
    """Says what a run learns from and is tested on. `stream` is `whole` less what the model already knows."""
    (train, test), (all_train, all_test) = (
        (sum(len(samples) for _, samples in s.stages), sum(map(len, s.tests))) for s in (stream, whole)
    )
    on_note(f"{train:,} samples to learn, and {test:,}{' held out' * held_out} to test on.")
    if train < all_train:
        on_note(f"Skipping {all_train - train:,} samples that the model has been taught already.")
    if test < all_test:
        on_note(
            f"Leaving {all_test - test:,} samples out of the test, because the model has been taught them."
        )
    return {"train_samples": train, "test_samples": test, "skipped_samples": all_train - train}


def listed(names: Iterable[Any]) -> str:
    return textwrap.shorten(", ".join(map(repr, names)), 200, placeholder=" and more")


def describe_columns(columns: Columns) -> str:
    categories = [name for name, kind in zip(columns.names, columns.kinds, strict=True) if kind == CATEGORY]
    roles = {
        "Label": [columns.label] * bool(columns.label),
        "Categories": categories,
        "Left out": columns.left_out,
    }
    notes = (f"{role}: {listed(names)}." for role, names in roles.items() if names)
    return " ".join([f"{len(columns.names)} columns of inputs.", *notes])


def describe_hardware() -> str:
    hosts = f", on each of {num_hosts()} hosts" if num_hosts() > 1 else ""
    return f"{jax.local_device_count()} × {jax.local_devices()[0].device_kind}, {os.cpu_count()} cores{hosts}"


def _locate(dataset: str) -> str:
    """A data set's name, or its path as seen from any folder."""
    return os.path.abspath(dataset) if dataset != "digits" and os.path.exists(dataset) else dataset


def _open(
    method: type[Method],
    config: Config,
    stream: Stream,
    store: Store,
    source: Store | None,
    fresh: Position,
    backbone: Backbone | None,
) -> tuple[Model, Position, bool]:
    """The workdir's model, which is then resumed, or else the one to start from, or a new one."""
    settings = {"preset": config.preset} | config.flat()
    if store.exists():
        manifest = store.manifest()
        same_data = manifest.get("run", {}).get("data") == fresh.data
        in_place = source is not None and source.folder == store.folder
        if same_data or not in_place:
            refuse_other_settings(store, method, settings)
            if not same_data:
                raise ValueError(
                    f"{store.folder} holds a model of different data: change the workdir, or give --model"
                )
            if manifest["run"]["continued"] != fresh.continued and not in_place:
                raise ValueError(f"{store.folder} holds a run that differs in whether it was given --model")
            model = load_model(store, [method])[0]
            if backbone:
                model.backbone.shift_from(backbone)
            return model, Position(**manifest["run"]), True
    else:
        refuse_stray_results(store)

    start = stream.stages[0].samples[:FITTING_SAMPLES]
    if source is None:
        labels = np.unique(np.concatenate([samples.y for _, samples in stream.stages]))
        # A task-free model must not depend on where the first task ends.
        x = stream.opening(FITTING_SAMPLES) if method.task_free else start.x
        model = Model.create(method, config, start.described(x), labels, backbone)
        return _suited(model, start) if backbone else model, fresh, False
    refuse_other_settings(source, method, {k: v for k, v in settings.items() if not k.startswith("stream.")})
    model = load_model(source, [method])[0].caught_up
    model = model.but(method=dataclasses.replace(model.method, config=config))
    return _suited(model, start), dataclasses.replace(fresh, known=len(model.taught)), False


def _suited(model: Model, start: Samples) -> Model:
    """Inputs or labels that do not suit the model must fail before anything is written."""
    table = isinstance(start.source, Rows)
    model.backbone.prepare(model.backbone.checked(start.source if table else start.x)[:FITTING_SAMPLES])
    model.class_numbers(start.y)
    return model


def refuse_stray_results(store: Store) -> None:
    """For a workdir that has no model."""
    if (store.folder / RESULTS).exists():
        raise ValueError(f"{store.folder} has a {RESULTS} that belongs to no model: use another workdir")


def refuse_other_settings(store: Store, method: type[Method], settings: dict[str, Any]) -> None:
    manifest = store.manifest()
    if manifest["method"] != method.name:
        raise ValueError(f"{store.folder} holds a model of another method, {manifest['method']}")
    config = saved_config(manifest, [method])[1]
    saved = {"preset": config.preset} | config.flat()
    if changes := [
        f"{name} is {saved[name]!r} there, not {value!r}"
        for name, value in settings.items()
        if saved.get(name, value) != value
    ]:
        raise ValueError(f"{store.folder} holds a model with a different config: {'; '.join(changes)}")
