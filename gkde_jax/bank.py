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


class ModelBank(NamedTuple):
    """Task models along a leading axis. Unused class slots and spare task slots have a prior of 0."""

    variables: PyTree
    anchors: Array  # [T,C,n,d]
    priors: Array  # [T,C]
    classes: Array  # [size,C], -1 where unused
    size: int


def stack_tasks(tasks: Sequence[TaskModel]) -> ModelBank:
    """Stacks tasks, which may differ in class count. Spare slots spare most new tasks a compilation."""
    classes = class_table([task.classes for task in tasks])
    width = classes.shape[1]
    padded = [(task.variables, pad_rows(task.anchors, width), pad_rows(task.priors, width)) for task in tasks]
    variables, anchors, priors = stack_trees(padded, bucket(len(tasks), 8))
    return ModelBank(variables, anchors, priors, classes, len(tasks))


@functools.partial(jax.jit, static_argnums=(0, 1))
def bank_log_density(
    encoder: Encoder, chunk: int, bank: ModelBank, x: jax.Array, bandwidth: float
) -> jax.Array:
    """`[B,T,C]` class log-densities, vmapped over `chunk` tasks at a time."""
    chex.assert_equal_shape_prefix([bank.anchors, bank.priors], 2)

    def one_task(task: tuple[PyTree, jax.Array, jax.Array]) -> jax.Array:
        variables, anchors, priors = task
        mask = jnp.broadcast_to(priors[:, None] > 0, anchors.shape[:2])
        return kde_log_density(forward(encoder, variables, x), anchors, bandwidth, mask=mask)

    return map_stack(one_task, (bank.variables, bank.anchors, bank.priors), bank.size, chunk).swapaxes(0, 1)


def bank_scores(encoder: Encoder, bank: ModelBank, x: np.ndarray, bandwidth: float) -> Scores:
    """The task with the highest class density answers (Eq. 6), with its highest prior × density (Eq. 8)."""
    # Fine-tuned networks go one at a time, so that their activations do not pile up.
    chunk, batch_size = (4, 512) if encoder.trunk is None else (1, 128)
    arrays = bank._replace(classes=np.zeros(()))
    log_k = map_rows(lambda batch: bank_log_density(encoder, chunk, arrays, batch, bandwidth), x, batch_size)
    log_k, priors = log_k[:, : bank.size], np.asarray(bank.priors)[: bank.size]
    log_priors = np.log(priors, out=np.full_like(priors, -np.inf), where=priors > 0)
    return Scores.from_components(log_k.max(2), log_k + log_priors, np.asarray(bank.classes))
