"""The training loop of a run: it walks through the stream's stages, and saves between steps."""

import dataclasses
import time
from collections.abc import Callable

import numpy as np

from continual_jax.devices import failing_together, highest
from continual_jax.model import Model
from continual_jax.run.evaluation import Evaluation
from continual_jax.run.scalars import ScalarLog
from continual_jax.run.signals import Interrupted, deferred_signals, stop_together
from continual_jax.run.streams import Stream
from continual_jax.store import Store

_CHUNK = 2048
_RISK_POINTS = 50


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


class Trainer:
    """Trains from `position` on. `interval` is the least time between checkpoints, if the user has set it."""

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
        self.evaluation = Evaluation(model, stream)
        self.saving_seconds = 0.0
        self._ends = np.cumsum([0] + [len(samples) for _, samples in stream.stages]).tolist()
        self._next_save = time.monotonic() + (30 if interval is None else interval)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def _done(self) -> int:
        return self._ends[self.position.stage] + self.position.offset

    def train(self, on_progress: Callable[[int, int], None]) -> None:
        position, stages = self.position, self.stream.stages
        with failing_together():
            self.log = ScalarLog(self.store.folder, position.events)
        with self.log, deferred_signals():
            try:
                while position.stage < len(stages):
                    on_progress(self._done, self._ends[-1])
                    if position.offset < len(stages[position.stage].samples):
                        self._learn()
                    else:
                        self._end_stage()
                    if highest(time.monotonic() >= self._next_save):
                        self._save()
                    stop_together()
            except Interrupted:
                if position.stage or position.offset:
                    self._save()
                raise
            self._save()

    def _learn(self) -> None:
        learner, position = self.model.learner, self.position
        chunk = -(-self._ends[-1] // _RISK_POINTS) if learner.tracks_risks else _CHUNK
        step = self.stream.stages[position.stage].samples[position.offset :][
            : chunk if learner.task_free else None
        ]
        events = self.model.learn(self.model.stream_features(step), step.y)
        learner.end_task()
        position.offset += len(step)
        self.log.write([{"samples": self._done} | event for event in events])
        if learner.tracks_risks and (risks := learner.risks(*self.evaluation.test_sample)):
            self.log.write([{"samples": self._done} | risks])

    def _end_stage(self) -> None:
        position, count = self.position, len(self.stream.stages)
        rows = np.linspace(count - 1, 0, min(count, self.model.config.stream.evaluations)).round()
        unmeasured: list[float | None] = [None] * len(self.stream.tests)
        row = self.evaluation.row(position.stage) if position.stage in rows else unmeasured
        position.matrix.append(row)
        position.stage, position.offset = position.stage + 1, 0
        if measured := [value for value in row if value is not None]:
            self.log.write([{"samples": self._done, "mean_task_accuracy": float(np.mean(measured))}])

    def _save(self) -> None:
        before = time.monotonic()
        with failing_together():
            self.position.seconds, self.position.events = self.seconds, self.log.flush()
        with failing_together():
            self.model.save(self.store, {"run": dataclasses.asdict(self.position)})
        cost = time.monotonic() - before
        self.saving_seconds += cost
        self._next_save = time.monotonic() + (max(30, 40 * cost) if self.interval is None else self.interval)
