"""A whole model, as one immutable value: a backbone, a method's state, and its classes' labels."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from continual_jax.anytime import Batch, Follower, Refit, through
from continual_jax.backbones import FITTING_SAMPLES, Backbone
from continual_jax.backbones.adapters import Driver, with_progress_bar
from continual_jax.backbones.catalogue import choose_backbone, weights_source
from continual_jax.backbones.extraction import device_features, host_features
from continual_jax.data import Inputs, in_batches
from continual_jax.data.checks import exact_array, label_key
from continual_jax.limits import MAX_ADAPTATION_VALUES, MAX_FEATURES, check_classes, check_limit
from continual_jax.method import Info, Method
from continual_jax.numerics import Array
from continual_jax.numerics.batching import BLOCK, bucket, pad_rows
from continual_jax.predictor import Predictor
from continual_jax.scores import Scores
from continual_jax.settings import Config

# A whole data set of up to this many samples is too small to leave any of them waiting for a refit.
_FEW = 32


def _opening_size(method: Method | type[Method], backbone: str) -> int:
    """The samples that settle a backbone. Only a task-free model must not depend on its first call."""
    return (FITTING_SAMPLES if backbone == "patches" else 64) if method.task_free else 16


class _Notes(NamedTuple):
    """What was worked out for the same state, when fewer samples had been held back. It only saves time."""

    schedule: Any = None
    follower: Follower | None = None
    #: The model that stood for the opening, the samples that its backbone saw, and all that it was taught.
    draft: "tuple[Model, int, int] | None" = None


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """The commands and the estimators both work through this. Inputs have passed `checks.as_inputs`."""

    method: Method
    backbone: Backbone
    state: Any
    #: The label of each class number.
    labels: np.ndarray
    #: The first inputs, kept while there are too few to fit the backbone for good.
    opening: Batch | None = None
    #: The features of the samples since the last update.
    waiting: Batch | None = None
    #: What commands have taught it, in order, as `taught.entries`.
    taught: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, "<u8"))
    #: The predictor, if it was saved with this state.
    fitted: Predictor | None = None
    notes: _Notes = dataclasses.field(default_factory=_Notes)

    @classmethod
    def create(
        cls,
        kind: type[Method],
        config: Config,
        x: np.ndarray,
        labels: np.ndarray,
        custom: Any = None,
        weights: Any = None,
    ) -> "Model":
        """An untrained model.

        Args:
          kind: the method.
          config: its config, or that of its published form.
          x: the start of the stream, which the backbone is fitted on.
          labels: the classes known ahead, in the order of their numbers.
          custom: the backbone, if the config names `custom`, or a fitted one whose settings it has.
          weights: those of `x`.
        """
        backbone = custom if isinstance(custom, Backbone) else Backbone.fit(config, x, custom, weights)
        check_limit(backbone.dimension, MAX_FEATURES, "features", "use a backbone, or reduce the dimension")
        method = kind.for_config(config)(config, backbone)
        return cls(method, backbone, method.init(backbone.dimension, len(labels)), labels)

    @classmethod
    def start(cls, kind: type[Method], config: Config, first: Batch, custom: Any = None) -> "Model":
        """An untrained model to `teach`, beginning with `first`, which may be too few for its backbone."""
        if isinstance(custom, Backbone):
            return cls.create(kind, config, first.x, first.y[:0], custom)
        size = _opening_size(kind, choose_backbone(first.x.shape[1:], config))
        x, y, weights = first.rows(0, size if kind.task_free else None)
        model = cls.create(kind, config, x, y[:0], custom, weights)
        unsettled = model.backbone.learns_from_data or (model.adaptation_size and kind.task_free)
        if unsettled and len(first.y) < model.opening_size:
            return model.but(opening=Batch(np.asarray(x[:0]), np.zeros(0, np.int32), weights[:0]))
        return model.adapted(len(first.y), first.take)

    @property
    def adaptation_size(self) -> int:
        """The most samples that the backbone adapts on, which is 0 if it does not."""
        settings = self.backbone.config
        if not (self.config.ADAPTS and weights_source(settings)) or settings.adapt is False:
            return 0
        return min(settings.adapt_samples, max(1, MAX_ADAPTATION_VALUES // math.prod(self.backbone.shape)))

    def adapted(
        self,
        count: int,
        read: Callable[[np.ndarray], Batch],
        drive: Driver = with_progress_bar,
        shuffled: bool = False,
    ) -> "Model":
        """This untrained model with its backbone adapted, on rows that `read` takes from `count` samples.

        A task-free model takes the first ones. So does another if they are `shuffled`, so that the two share
        their cached features. Otherwise it takes some from all over its first task.
        """
        if not (size := min(count, self.adaptation_size)):
            return self
        rng = np.random.default_rng([self.config.seed, 7])
        rows = np.sort(rng.choice(size if self.method.task_free or shuffled else count, size, replace=False))
        if (adaptation := self.method.adaptation(read(rows))) is None:
            return self
        backbone = adaptation.backbone.revised(adapters=drive(adaptation))
        return self.but(backbone=backbone, method=dataclasses.replace(self.method, backbone=backbone))

    @property
    def config(self) -> Any:
        return self.method.config

    def but(self, **changes: Any) -> "Model":
        outdated: dict[str, Any] = {"fitted": None} | ({"notes": _Notes()} if "state" in changes else {})
        return dataclasses.replace(self, **outdated | changes)

    def class_numbers(self, y: np.ndarray) -> np.ndarray:
        """The class number of each label, or -1 if the model has not met it."""
        if len(self.labels) and len(y) and (self.labels.dtype.kind == "U") != (y.dtype.kind == "U"):
            raise ValueError(
                f"the model's labels are like {self.labels[0].item()!r}, but got {y[0].item()!r}"
            )
        return np.array([self._numbers.get(label_key(label), -1) for label in y.tolist()], np.int32)

    @functools.cached_property
    def _numbers(self) -> dict[Any, int]:
        return {label_key(label): i for i, label in enumerate(self.labels.tolist())}

    def with_labels(self, y: np.ndarray) -> "Model":
        """A model with room for the new labels in `y`, which are numbered in order of arrival."""
        new: dict[Any, Any] = {}
        for label in y[self.class_numbers(y) < 0].tolist():
            new.setdefault(label_key(label), label)
        if not new:
            return self
        check_classes(len(self.labels) + len(new))
        labels, dtype = exact_array([*self.labels.tolist(), *new.values()]), np.result_type(self.labels, y)
        labels = labels.astype(dtype) if dtype.kind == labels.dtype.kind else labels
        state = self.method.grow(self.state, self.backbone.dimension, len(labels))
        return self.but(labels=labels, state=state, notes=self.notes._replace(schedule=None, draft=None))

    def features(self, batches: Iterable[np.ndarray], count: int) -> Array:
        """The features of `count` inputs on the device, with spare rows if the method takes padding."""
        return device_features(self.backbone.for_learning, batches, self._padded(count))

    def _padded(self, count: int) -> int:
        return bucket(count, BLOCK) if self.method.weighted else count

    def learn(
        self, features: Array, y: np.ndarray, weights: np.ndarray | None = None
    ) -> tuple["Model", Info]:
        """One update, from the backbone's features and their class numbers."""
        size, batch = self._padded(len(y)), [features, y]
        if self.method.weighted:
            weights = np.ones(len(y), np.float32) if weights is None else weights
            batch = [a if len(a) == size else pad_rows(a, size) for a in (features, y, weights)]
        state, info = self.method.learn(self.state, *batch)
        return self.but(state=state), info

    def teach(self, x: np.ndarray, y: np.ndarray, weights: np.ndarray, whole: bool = False) -> "Model":
        """The model after some labelled inputs, which may be the `whole` of its data."""
        model = self.noted.with_labels(y)
        if model.opening and x.ndim == 4 and x.dtype != model.opening.x.dtype:
            model = model.caught_up  # The type tells the pixels' scale, so two cannot share an array.
        batch = Batch(x, model.class_numbers(y), weights)
        if not whole:
            return model._taught(batch)
        if not self.method.task_free:  # One task is one update, and its backbone has seen all that it will.
            return model.but(opening=None)._learned(batch).end_task()
        model = model._taught(batch).end_task()
        return model._refitted() if len(y) <= _FEW else model

    def _learned(self, batch: Batch) -> "Model":
        """After one update, whose features stay on the device."""
        return self.learn(self.features(in_batches(batch.x), len(batch.y)), batch.y, batch.weights)[0]

    def _taught(self, batch: Batch) -> "Model":
        if self.opening is not None:
            # Bad input must fail now. A network that adapts is slow, and takes any checked pixels.
            if self.adaptation_size:
                self.backbone.checked(batch.x)
            else:
                host_features(self.backbone, in_batches(batch.x))
            model = self.but(opening=(batch := batch.after(self.opening)))
            return model if len(batch.y) < self.opening_size else model._opened(self.opening_size)
        model, held = self, len(self.waiting.y) if self.waiting else 0
        due = self.method.due(held, batch.y)
        if due - held >= (BLOCK if held else 1):
            model, batch, due = model.caught_up._learned(batch.rows(0, due - held)), batch.rows(due - held), 0
        if len(batch.y):
            model = model.queued(batch).learn_waiting(due)
        # Where updates fall matters unless the method is task-free, so predicting must not move them.
        return model if self.method.task_free else model.on_schedule

    def queued(self, batch: Batch) -> "Model":
        """With more inputs waiting."""
        x = host_features(self.backbone.for_learning, in_batches(batch.x))
        return self.but(waiting=batch._replace(x=x).after(self.waiting))

    def learn_waiting(self, count: int, notes: Any = None) -> "Model":
        if not (self.waiting and count):
            return self
        rest = self.waiting.rows(count).after(None) if count < len(self.waiting.y) else None
        if notes is not None and (state := self.method.learn_noted(self.state, count, notes)) is not None:
            return self.but(waiting=rest, state=state)
        return self.but(waiting=rest).learn(*self.waiting.rows(0, count))[0]

    @property
    def opening_size(self) -> int:
        return max(self.adaptation_size * self.method.task_free, self._fitting_size)

    @property
    def _fitting_size(self) -> int:
        return _opening_size(self.method, self.backbone.config.name)

    def _opened(self, size: int, final: bool = True) -> "Model":
        """The opening learned afresh, with a backbone that is fitted on `size` of its samples or more."""
        assert self.opening
        x, _, weights = self.opening.rows(0, min(size, self._fitting_size) if self.method.task_free else None)
        fresh = Model.create(
            type(self.method), self.config, self.backbone.described(x), self.labels, weights=weights
        )
        if final:
            fresh = fresh.adapted(len(self.opening.y), self._labelled_opening)
        return fresh.but(taught=self.taught)._taught(self.opening)

    def _labelled_opening(self, rows: np.ndarray) -> Batch:
        assert self.opening
        return (batch := self.opening.take(rows))._replace(y=self.labels[batch.y])

    def end_task(self) -> "Model":
        """It also ends an opening that waits for more images to adapt on."""
        model = self._opened(self.opening_size) if self.opening and self.adaptation_size else self
        model = model if self.method.task_free else model.caught_up
        return model.but(state=self.method.end_task(model.state))

    def _refitted(self) -> "Model":
        """With a refit on all its samples, whatever the schedule says. Any opening goes on."""
        if not self.opening:
            return self.caught_up
        whole = self._opened(len(self.opening.y), final=False).caught_up
        return whole.but(opening=self.opening, fitted=whole.predictor[1])

    @property
    def caught_up(self) -> "Model":
        """The model with nothing held back."""
        model = self.on_schedule if self.opening else self
        return model.learn_waiting(len(model.waiting.y)) if model.waiting else model

    @functools.cached_property
    def refits(self) -> tuple[list[Refit], Any]:
        """`Method.schedule` for the samples that are waiting."""
        waiting = self.waiting or Batch(*np.zeros((3, 0)))
        return self.method.schedule(self.state, waiting, self.notes.schedule)

    @functools.cached_property
    def _draft(self) -> tuple["Model", int, int]:
        """A model for the opening so far. Its backbone too is fitted only at a refit."""
        assert self.opening
        count, draft = len(self.opening.y), self.notes.draft
        size = min(through(self.method.refits(0), count)[-2].learned, self._fitting_size)
        if self.fitted is not None:  # It was saved with the opening learned.
            return self.but(opening=None, fitted=self.fitted), 0, count
        if draft and draft[1] == size:
            return draft[0].noted._taught(self.opening.rows(draft[2])), size, count
        return self._opened(size, final=False), size, count

    @functools.cached_property
    def _on_schedule(self) -> "Model":
        refits, notes = self.refits
        if len(refits) > 1:
            return self.learn_waiting(refits[-2].learned, notes)
        return self.but(notes=self.notes._replace(schedule=notes))

    @property
    def on_schedule(self) -> "Model":
        """The model whose state is that of the latest refit. It is what predicts, and what is saved."""
        if self.opening:
            return self._draft[0].on_schedule
        return self._on_schedule if self.waiting and self.fitted is None else self

    @functools.cached_property
    def follower(self) -> Follower:
        """Fitted on first use. It is a function of this model alone, so threads that race here agree."""
        follower = self.notes.follower or self.method.follower(self.state)
        return follower.after(self.waiting) if self.waiting else follower

    @property
    def noted(self) -> "Model":
        """This model, with whatever its predictions have worked out."""
        if self.opening:
            return self.but(notes=_Notes(draft=vars(self).get("_draft", self.notes.draft)))
        model = vars(self).get("_on_schedule", self)
        return model.but(
            notes=model.notes._replace(follower=vars(model).get("follower", model.notes.follower))
        )

    @property
    def predictor(self) -> tuple[Backbone, Predictor]:
        model = self.on_schedule
        return model.backbone, model.follower.predictor if model.fitted is None else model.fitted

    def scores(self, x: Inputs) -> Iterator[Scores]:
        """Scores inputs in batches, because scores hold a value for every component and class."""
        backbone, head = self.predictor
        return (head.scores(host_features(backbone, [batch])) for batch in in_batches(backbone.view(x)))

    def least_familiarity(self, rate: float) -> float | None:
        """`Predictor.least_familiarity`."""
        if not 0 < rate < 1:
            raise ValueError(f"rate must be between 0 and 1, got {rate}")
        return self.predictor[1].least_familiarity(rate)

    @property
    def num_components(self) -> int:
        return len(self.predictor[1].scores(np.zeros((1, self.backbone.dimension), np.float32)).classes)

    @property
    def holds_raw_samples(self) -> bool:
        return bool(self.opening or self.waiting) or self.method.holds_raw_samples(self.state)

    def without_samples(self) -> "Model":
        """The model after a refit, with its raw samples folded in or dropped."""
        model = self.caught_up
        state = self.method.without_samples(model.state)
        fitted = model.predictor[1] if state is model.state else None
        return model.but(state=state, taught=self.taught[:0], fitted=fitted)
