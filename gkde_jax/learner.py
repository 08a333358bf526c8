"""GKDE as a continual learner."""

import copy
import functools

import numpy as np

from continual_jax.backbones import Backbone
from continual_jax.learner import Event, Learner, Parts
from continual_jax.nn.layers import forward
from continual_jax.numerics.batching import map_rows, rows_by_value
from continual_jax.scores import Scores
from gkde_jax.bank import ModelBank
from gkde_jax.config import GKDEConfig
from gkde_jax.pool import AnchorPool
from gkde_jax.task import Encoder, TaskModel, train_task

_PREFIX = "task-"
# Merging a class's samples a few at a time would leave it few anchors.
_LEAST_TO_MERGE = 16


class GKDE(Learner):
    """Each call to `learn` is a task.

    With heads, it trains a model of its own. Without them, its new classes join the pool as one task, and
    classes that come back are merged into the task that first had them.
    """

    name = "gkde"
    config_type = GKDEConfig

    def __init__(self, config: GKDEConfig, backbone: Backbone, num_classes: int) -> None:
        self.config, self.backbone = config, backbone
        self.pool = None if config.embedding_dim else AnchorPool(config.pool, backbone.dimension)
        self.encoder = Encoder(backbone.trunk, config.embedding_dim, config.unit_embeddings)
        self.tasks: list[TaskModel] = []
        self._bank: ModelBank | None = None

    @property
    def num_components(self) -> int:
        return len(self.tasks) if self.pool is None else self.pool.num_owners

    @property
    def holds_raw_samples(self) -> bool:
        return self.pool is not None and self.pool.holds_raw_samples

    def learn(self, x: np.ndarray, y: np.ndarray) -> list[Event]:
        if self.pool is None:
            task, losses = train_task(self.encoder, self.backbone, self.config, x, y, len(self.tasks))
            self.tasks.append(task)
            self._bank = None
            return [{"loss": loss} for loss in losses]
        owners = {label: owner for owner, label in [*self.pool.groups, *self.pool.waiting]}
        new_owner = self.pool.num_owners
        self.pool.add(x, np.array([owners.get(label, new_owner) for label in y.tolist()]), y)
        self.pool.merge(_LEAST_TO_MERGE)
        return []

    def end_task(self) -> None:
        if self.pool is not None:
            self.pool.merge()

    def scores(self, x: np.ndarray) -> Scores:
        if self.pool is not None:
            return self.pool.scores(x)
        self._bank = self._bank or ModelBank(self.encoder, self.tasks, self.config.bandwidth)
        return self._bank.scores(x)

    def embed(self, x: np.ndarray) -> np.ndarray:
        if self.pool is not None:
            return self.pool.whiten(x)
        routes, z = self.scores(x).route.argmax(1), np.zeros((len(x), self.config.embedding_dim), np.float32)
        for task, rows in rows_by_value(routes).items():
            z[rows] = map_rows(
                functools.partial(forward, self.encoder, self.tasks[task].variables), x[rows], 128
            )
        return z

    def without_samples(self) -> "GKDE":
        twin = copy.copy(self)
        twin.pool = self.pool and self.pool.copy()
        twin.end_task()
        return twin

    def parts(self) -> Parts:
        if self.pool is not None:
            return self.pool.parts(_PREFIX) | self.pool.tuned()
        return {f"{_PREFIX}{i}": task for i, task in enumerate(self.tasks)}

    def restore(self, parts: Parts) -> None:
        if self.pool is not None:
            self.pool.restore(parts, _PREFIX)
            self.pool.restore_tuned(parts)
        else:
            self.tasks = [TaskModel(**parts[f"{_PREFIX}{i}"]) for i in range(len(parts))]
