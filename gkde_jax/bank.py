"""The Model Bank: every task's model in one stacked pytree, and prediction from it (Eq. 1, 6, 7, 8)."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.arrays import Array, PyTree, bucket, map_rows, pad_rows
from continual_jax.networks import forward
from continual_jax.scores import Scores, class_table
from continual_jax.stacks import map_stack, stack_trees
from gkde_jax.density import kde_log_density
from gkde_jax.task import Encoder, TaskModel

# Fine-tuned networks are stacked this many at a time, so that the bank is never in memory twice.
_NETWORKS_A_STACK = 4


class TaskStack(NamedTuple):
    """Task models along a leading axis. Unused class slots and spare task slots have a prior of 0."""

    variables: PyTree
    anchors: Array  # [T,C,n,d]
    priors: Array  # [T,C]
    size: int


def stack_tasks(tasks: Sequence[TaskModel], slots: int, classes: int) -> TaskStack:
    """Stacks tasks, which may differ in class count, with room for `slots` tasks of `classes` classes."""
    padded = [
        (task.variables, pad_rows(task.anchors, classes), pad_rows(task.priors, classes)) for task in tasks
    ]
    variables, anchors, priors = stack_trees(padded, slots)
    return TaskStack(variables, anchors, priors, len(tasks))


@functools.partial(jax.jit, static_argnums=(0, 1))
def bank_log_density(
    encoder: Encoder, chunk: int, bank: TaskStack, x: jax.Array, bandwidth: float
) -> jax.Array:
    """`[B,T,C]` class log-densities, vmapped over `chunk` tasks at a time."""
    chex.assert_equal_shape_prefix([bank.anchors, bank.priors], 2)

    def one_task(task: tuple[PyTree, jax.Array, jax.Array]) -> jax.Array:
        variables, anchors, priors = task
        mask = jnp.broadcast_to(priors[:, None] > 0, anchors.shape[:2])
        return kde_log_density(forward(encoder, variables, x), anchors, bandwidth, mask=mask)

    return map_stack(one_task, (bank.variables, bank.anchors, bank.priors), bank.size, chunk).swapaxes(0, 1)


class ModelBank:
    """The frozen tasks, ready to predict."""

    def __init__(self, encoder: Encoder, tasks: Sequence[TaskModel], bandwidth: float) -> None:
        self.encoder, self.tasks, self.bandwidth = encoder, tasks, bandwidth
        self.classes = class_table([task.classes for task in tasks])
        self.log_priors = np.stack(
            [pad_rows(np.log(task.priors), self.classes.shape[1], -np.inf) for task in tasks]
        )

    @functools.cached_property
    def _whole(self) -> TaskStack:
        # Spare slots save most new tasks a compilation.
        return stack_tasks(self.tasks, bucket(len(self.tasks), 8), self.classes.shape[1])

    def _log_density(self, stack: TaskStack, x: np.ndarray, chunk: int, batch_size: int) -> np.ndarray:
        score = functools.partial(bank_log_density, self.encoder, chunk, stack, bandwidth=self.bandwidth)
        return map_rows(score, x, batch_size)[:, : stack.size]

    def scores(self, x: np.ndarray) -> Scores:
        """The task with the highest class density answers (Eq. 6), with its best prior × density (Eq. 8)."""
        if self.encoder.trunk is None:
            log_k = self._log_density(self._whole, x, chunk=4, batch_size=512)
        else:
            size, width = _NETWORKS_A_STACK, self.classes.shape[1]
            stacks = (
                stack_tasks(self.tasks[i : i + size], size, width) for i in range(0, len(self.tasks), size)
            )
            log_k = np.concatenate([self._log_density(s, x, chunk=1, batch_size=64) for s in stacks], axis=1)
        return Scores.from_components(log_k.max(2), log_k + self.log_priors, self.classes)
