"""The training loop of a run: it walks through the stream's stages, and saves between steps."""

import dataclasses
import time
from collections.abc import Callable

import numpy as np

from continual_jax.devices import failing_together, highest, num_hosts
from continual_jax.method import Info
from continual_jax.model import Model
from continual_jax.run.checkpoints import Checkpoints
from continual_jax.run.evaluation import Evaluation, stream_features
from continual_jax.run.scalars import ScalarLog
from continual_jax.run.sharing import can_share, learn_in_shares
from continual_jax.run.signals import Interrupted, deferred_signals, stop_together
from continual_jax.run.streams import Stream
from continual_jax.run.taught import entries
from continual_jax.storage.models import save_model
from continual_jax.storage.store import Store

# A task-free method gets this many samples between chances to save. Risks are tracked at 50 points.
_CHUNK, _RISK_POINTS = 4096, 50


@dataclasses.dataclass
class Position:
    """How far a run has come. It is saved in the manifest, in the same step as the model."""

    data: str
    #: Whether the run began with a saved model.
    continued: bool
    #: How many samples the model had been taught before. The stream leaves those out.
    known: int = 0
    stage: int = 0
    offset: int = 0
    events: int = 0
    seconds: float = 0.0
    matrix: list[list[float | None]] = dataclasses.field(default_factory=list)
    #: The samples seen and the accuracy so far, at each test between the stages' ends.
    within_stages: list[list[float]] = dataclasses.field(default_factory=list)
    #: Whether `order_seed` gives PyCIL's order. Runs that were saved without this field had another.
    standard_order: bool = False


class Loop:
    """Trains from `position` on. `interval` is the least time between checkpoints, if the user has set it."""

    def __init__(
        self,
        model: Model,
        stream: Stream,
        store: Store,
        position: Position,
        interval: float | None,
        cache_dir: str | None,
    ) -> None:
        self.model, self.stream, self.store, self.position = model, stream, store, position
        self.started, self.checkpoints = time.monotonic() - position.seconds, Checkpoints(interval)
        self.cache_dir = cache_dir if cache_dir and model.backbone.fingerprint else None
        self.evaluation = Evaluation(model.backbone, stream, self.cache_dir)
        self._ends = np.cumsum([0] + [len(samples) for _, samples in stream.stages]).tolist()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def measured_stages(self) -> int:
        config, count = self.model.config.stream, len(self.stream.stages)
        return count if config.evaluate_every else min(count, config.evaluations)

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
                    if highest(self.checkpoints.due):
                        self._save()
                    stop_together()
            except Interrupted:
                if position.stage or position.offset:
                    self._save()
                raise
            self._save()

    def _learn(self) -> None:
        position, tracking = self.position, getattr(self.model.config, "track_risks", False)
        chunk = -(-self._ends[-1] // _RISK_POINTS) if tracking else _CHUNK
        step = self.stream.stages[position.stage].samples[position.offset :]
        if every := self.model.config.stream.evaluate_every:
            chunk = min(chunk, every - self._done % every)
        step = step[:chunk] if self.model.method.task_free else step
        tests = self._tests_before(len(step), every) if every else []
        model = self.model.with_labels(step.y)
        numbers = model.class_numbers(step.y)
        info: Info = {}
        if can_share(model, len(step)):
            model = learn_in_shares(model, step, self.cache_dir)
        elif self.cache_dir or num_hosts() > 1:
            model, info = model.learn(
                stream_features(model.backbone.for_learning, step, self.cache_dir), numbers
            )
        else:
            model, info = model.learn(model.features(step.batches(), len(step)), numbers)
        model = model.end_task().but(taught=np.concatenate([model.taught, entries(step.ids, numbers)]))
        risks = self.evaluation.risks(model) if tracking else {}
        self.model, position.offset = model, position.offset + len(step)
        position.within_stages += tests
        for figures in (info, risks):
            self.log.write(self._done, figures)

    def _tests_before(self, count: int, every: int) -> list[list[float]]:
        """The tests that are due before `count` more samples are learned. The present model takes them."""
        position = self.position
        first = self._done + (position.offset == 0)  # The last stage's end has had its test.
        if not (due := range(first + -first % every, self._done + count, every)):
            return []
        knows_nothing = not (self._done or position.continued)
        accuracy = 0.0 if knows_nothing else self.evaluation.so_far(self.model, position.stage)
        return [[samples, accuracy] for samples in due if np.isfinite(accuracy)]

    def _end_stage(self) -> None:
        position, count = self.position, len(self.stream.stages)
        rows = np.linspace(count - 1, 0, self.measured_stages).round()
        unmeasured: list[float | None] = [None] * len(self.stream.tests)
        row = self.evaluation.row(self.model, position.stage) if position.stage in rows else unmeasured
        position.matrix.append(row)
        position.stage, position.offset = position.stage + 1, 0
        if measured := [value for value in row if value is not None]:
            self.log.write(self._done, {"mean_task_accuracy": np.mean(measured)})

    def _save(self) -> None:
        with self.checkpoints.saving():
            with failing_together():
                self.position.seconds, self.position.events = self.seconds, self.log.flush()
            with failing_together():
                save_model(self.model, self.store, {"run": dataclasses.asdict(self.position)})
