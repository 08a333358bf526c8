"""Adapts a run's backbone before it learns, with checkpoints to resume from."""

import contextlib
import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from continual_jax.anytime import Batch
from continual_jax.backbones.adapters import Adaptation
from continual_jax.devices import failing_together, from_writer, is_writer, num_hosts
from continual_jax.model import Model
from continual_jax.numerics import PyTree
from continual_jax.numerics.trees import from_dictionaries
from continual_jax.run.checkpoints import Checkpoints
from continual_jax.run.signals import Interrupted, deferred_signals, stop_if_asked
from continual_jax.run.streams import Stream
from continual_jax.storage.store import Store

_FOLDER = "adaptation"


@dataclasses.dataclass(frozen=True)
class Adapting:
    """The fields are as in `experiment.run`."""

    workdir: Store
    checkpoint_seconds: float | None
    on_progress: Callable[[int, int], None]
    on_note: Callable[[str], None]

    def adapt(self, model: Model, stream: Stream) -> Model:
        """The untrained `model`, adapted on the first task, or on a task-free stream's opening."""
        stages = [samples for _, samples in stream.stages[: None if model.method.task_free else 1]]
        starts = np.cumsum([0, *map(len, stages)])

        def read(rows: np.ndarray) -> Batch:
            shares = np.split(rows, np.searchsorted(rows, starts[1:-1]))
            parts = [stages[i][share - starts[i]] for i, share in enumerate(shares) if len(share)]
            x, y = np.concatenate([part.x for part in parts]), np.concatenate([part.y for part in parts])
            return Batch(x, y, np.ones(len(y), np.float32))

        def drive(adaptation: Adaptation) -> PyTree:
            # One host trains, so that all have the very same adapters.
            with failing_together():
                adapters = adaptation.adapters(self._train(adaptation) if is_writer() else None)
            return from_writer(adapters)

        adapted = model.adapted(int(starts[-1]), read, drive, model.config.stream.scenario != "ordered")
        if model.adaptation_size and adapted is model:
            self.on_note(
                "The backbone stays as it is: adapting needs more classes or clearly labelled images."
            )
        return adapted

    def _train(self, adaptation: Adaptation) -> PyTree:
        store = Store(self.workdir.folder / _FOLDER / adaptation.identity)
        checkpoints = Checkpoints(self.checkpoint_seconds)
        state, done = adaptation.init(), 0
        if store.exists():
            manifest, parts = store.load()
            state, done = from_dictionaries(state, parts["state"]), manifest["steps"]
        self.on_note(
            f"Adapting the backbone, in {adaptation.steps} steps{f', of which {done} are done' * bool(done)}."
        )

        def save() -> None:
            with checkpoints.saving():
                store.save({"labels": [], "steps": done}, {"state": jax.device_get(state)})

        # The other hosts are waiting, so a signal must stop this one as it stops them.
        with deferred_signals() if num_hosts() == 1 else contextlib.nullcontext():
            try:
                while done < adaptation.steps:
                    self.on_progress(done, adaptation.steps)
                    state, done = adaptation.update(state, done), done + 1
                    if checkpoints.due or done == adaptation.steps:
                        save()
                    stop_if_asked()
            except Interrupted:
                save()
                raise
        return state

    def clear(self) -> None:
        """Call it once the model is saved, because a checkpoint holds samples' embeddings."""
        if is_writer() and (folder := self.workdir.folder / _FOLDER).exists():
            folder.rmtree()
