"""GKDE as two methods: the paper's, and the default."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.anytime import Batch, Refit, through
from continual_jax.compiling import quick_jit
from continual_jax.method import Info, Method, Parts, numbered, numbered_parts
from continual_jax.numerics import Array
from continual_jax.numerics.batching import copied, in_blocks
from continual_jax.numerics.moments import ENOUGH_TO_TAME, Groups, first_match
from gkde_jax.bank import ModelBank
from gkde_jax.config import GKDEConfig, PaperGKDEConfig
from gkde_jax.ridge import format_1
from gkde_jax.ridge.editing import Draft
from gkde_jax.ridge.fitting import Fit, fit
from gkde_jax.ridge.method import RidgeMethod
from gkde_jax.ridge.summary import (
    LEAST_TO_MERGE,
    Summary,
    add,
    compiled_merge,
    empty_summary,
    reveals_samples,
)
from gkde_jax.ridge.ward import is_lone
from gkde_jax.task import Encoder, TaskModel, train_task

# A call of this many samples is a task, however few each class has. Smaller ones gather.
_LEAST_TASK = 256


class Tasks(NamedTuple):
    """The paper's state: each task's model as it is saved, and all of them on the device."""

    models: tuple[TaskModel, ...]
    bank: ModelBank

    def with_task(self, task: TaskModel) -> "Tasks":
        return Tasks((*self.models, task), self.bank.with_task(task))


class PaperGKDE(Method[Tasks]):
    """Each update trains a model of its own, with the KDE loss."""

    name = "gkde"
    config_type = PaperGKDEConfig

    def init(self, dimension: int, num_classes: int) -> Tasks:
        encoder = Encoder(self.trunk, self.config.embedding_dim, self.config.unit_embeddings)
        return Tasks((), ModelBank(encoder, self.config.bandwidth))

    def update(self, state: Tasks, x: Array, y: Array) -> tuple[Tasks, Info]:
        batch = np.asarray(x), np.asarray(y)
        task, losses = train_task(
            state.bank.encoder, self.trunk_variables, self.config, *batch, len(state.models)
        )
        return state.with_task(task), {"loss": losses}

    def predictor(self, state: Tasks) -> ModelBank:
        return state.bank

    def grow(self, state: Tasks, dimension: int, num_classes: int) -> Tasks:
        return state

    def holds_raw_samples(self, state: Tasks) -> bool:
        return False

    def parts(self, state: Tasks) -> Parts:
        return numbered_parts("task", state.models)

    def restore(self, parts: Parts, dimension: int) -> Tasks:
        tasks = (TaskModel(**part) for part in numbered("task", parts))
        return functools.reduce(Tasks.with_task, tasks, self.init(dimension, 0))


class GKDE(RidgeMethod[Summary]):
    """An update's new classes are one task. A class that returns is merged into the task that first had it.

    `update` works under `jit` and `scan`, for as many classes as `init` was told.
    """

    name = "gkde"
    config_type = GKDEConfig
    paper = PaperGKDE

    def init(self, dimension: int, num_classes: int) -> Summary:
        return empty_summary(self.config.pool, dimension, num_classes)

    def update(
        self, state: Summary, x: Array, y: Array, weights: Array | None = None
    ) -> tuple[Summary, Info]:
        state = copied(state)
        task = _next_task(state.groups)
        for block in in_blocks(x, y, weights, by_class=True):
            state = self._merge(_add_block(state, task, *block), LEAST_TO_MERGE)
        return state, {}

    def _merge(self, state: Summary, least: int) -> Summary:
        return compiled_merge(state, self.config.pool, jax.device_put(np.int32(least)))[0]

    def fit(self, state: Summary) -> Fit:
        return fit(self.end_task(state), self.config.pool)

    def due(self, waiting: int, y: np.ndarray) -> int:
        is_task = len(y) >= LEAST_TO_MERGE and (
            len(y) >= _LEAST_TASK or np.bincount(y).max() >= LEAST_TO_MERGE
        )
        return (waiting + len(y)) * bool(is_task)

    def schedule(self, state: Summary, waiting: Batch, notes: Any) -> tuple[list[Refit], Any]:
        learned, count = int(state.samples_seen) if notes is None else notes, len(waiting.y)
        if not learned and count >= ENOUGH_TO_TAME:  # In a smaller first block, a wild value would pass.
            return [Refit(count, count), Refit(count + 1, count + 1)], learned
        return through(self.refits(learned), count), learned

    def end_task(self, state: Summary) -> Summary:
        waiting = is_lone(*jax.device_get(state.anchors[1:3])).any()
        return self._merge(copied(state), 1) if waiting else state

    def merged(self, state: Summary) -> Summary:
        return self.end_task(state)

    def draft(self, state: Summary) -> Draft:
        return Draft.of(state)

    def from_draft(self, draft: Draft, state: Summary) -> Summary:
        draft = draft.joined(draft.labels)
        return draft.packed(self.init(len(draft.scatter), len(draft.mass)), self.config.pool)

    def holds_raw_samples(self, state: Summary) -> bool:
        return reveals_samples(state)

    def from_format_1(self, parts: Parts) -> Parts:
        summary, predictor = format_1.migrate(parts, "task", self.config.pool)
        return self.parts(summary) | {"predictor": predictor}


def _locate_class(groups: Groups, _: jax.Array, labels: jax.Array, real: jax.Array) -> jax.Array:
    return first_match(labels, jnp.append(groups.labels, labels), jnp.append(groups.mass > 0, real))


@functools.partial(quick_jit, donate_argnums=0)
def _add_block(summary: Summary, task: jax.Array, x: jax.Array, y: jax.Array, weights: jax.Array) -> Summary:
    return add(summary, _locate_class, x, jnp.full_like(y, task), y, weights)


_next_task = quick_jit(lambda groups: groups.num_owners)
