"""The Model Bank: the tasks' models as stacked pytrees, and prediction from them (Eq. 1, 6, 7, 8)."""

import functools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.devices import mesh, on_cpu, parallel, replicate, shard
from continual_jax.nn.layers import infer
from continual_jax.numerics import PyTree
from continual_jax.numerics.batching import map_in_chunks, map_rows, pad_rows
from continual_jax.numerics.stacks import stack_trees
from continual_jax.scores import Scores, class_table
from gkde_jax.density import Kernels, evaluate_kernels, prepare_kernels
from gkde_jax.task import Encoder, TaskModel

# Tasks in a device's part of a stack. Every stack has the same shape, so a new task needs no compilation.
_HEADS_A_STACK = 10
# Queries × anchors that are scored at once, if one task has fewer.
_CPU_PAIRS, _ACCELERATOR_PAIRS = 1 << 22, 1 << 26

#: Encoder variables and kernels, with a leading axis of tasks that is sharded over the devices.
TaskStack = tuple[PyTree, Kernels]
#: The encoder, and the most bandwidths that can lie between an embedding and an anchor.
_Scorer = tuple[Encoder, float]


@jax.jit
def _prepare(anchors: jax.Array, priors: jax.Array, bandwidth: float) -> Kernels:
    mask = jnp.broadcast_to(priors[..., None] > 0, anchors.shape[:3])
    return jax.vmap(prepare_kernels, (0, None, 0))(anchors, bandwidth, mask)


def stack_tasks(tasks: Sequence[TaskModel], slots: int, classes: int, bandwidth: float) -> TaskStack:
    """Stacks tasks, which may differ in class count, with room for `slots` tasks of `classes` classes."""
    padded = [
        (task.variables, pad_rows(task.anchors, classes), pad_rows(task.priors, classes)) for task in tasks
    ]
    variables, anchors, priors = stack_trees(padded, slots)
    return shard((variables, _prepare(anchors, priors, bandwidth)))


@functools.partial(jax.jit, static_argnums=0)
def stack_log_density(scorer: _Scorer, x: jax.Array, stack: TaskStack) -> jax.Array:
    """`[B,T,C]` class log-densities."""
    return _score_tasks(scorer, x, stack).swapaxes(0, 1)


@parallel
def _score_tasks(scorer: _Scorer, x: jax.Array, stack: TaskStack) -> jax.Array:
    (encoder, reach), budget = scorer, _CPU_PAIRS if on_cpu() else _ACCELERATOR_PAIRS

    def one_task(task: TaskStack) -> jax.Array:
        variables, kernels = task
        return evaluate_kernels(kernels, infer(encoder, variables, x), 2 * budget, reach)

    if encoder.trunk is not None:
        # Under `vmap` a convolution would become a grouped one, which is slow.
        return one_task(jax.tree.map(lambda leaf: leaf[0], stack))[None]
    pairs = len(x) * stack[1].groups.bias[0].size
    return map_in_chunks(one_task, stack, budget // pairs)


class ModelBank:
    """The frozen tasks, ready to predict."""

    def __init__(self, encoder: Encoder, tasks: Sequence[TaskModel], bandwidth: float) -> None:
        self.encoder, self.tasks, self.bandwidth = encoder, tasks, bandwidth
        longest = max(np.linalg.norm(task.anchors, axis=2).max() for task in tasks)
        self._reach = math.ceil(float(1 + longest) / bandwidth) if encoder.unit_length else math.inf
        self.classes = class_table([task.classes for task in tasks])
        self.log_priors = np.stack(
            [pad_rows(np.log(task.priors), self.classes.shape[1], -np.inf) for task in tasks]
        )

    def _stacks(self, slots: int) -> Iterator[TaskStack]:
        for start in range(0, len(self.tasks), slots):
            yield stack_tasks(self.tasks[start : start + slots], slots, self.classes.shape[1], self.bandwidth)

    @functools.cached_property
    def _heads(self) -> list[TaskStack]:
        return list(self._stacks(_HEADS_A_STACK * mesh().size))

    def _log_density(self, stacks: Sequence[TaskStack], x: np.ndarray, batch_size: int) -> list[np.ndarray]:
        def score(batch: np.ndarray) -> list[jax.Array]:
            rows = replicate(batch)
            return [stack_log_density((self.encoder, self._reach), rows, stack) for stack in stacks]

        return map_rows(score, x, batch_size)

    def scores(self, x: np.ndarray) -> Scores:
        """The task with the highest class density answers (Eq. 6), with its best prior × density (Eq. 8)."""
        if self.encoder.trunk is None:
            blocks = self._log_density(self._heads, x, 1024)
        else:
            # Networks go to the devices one each at a time, so that the bank is never in memory twice.
            blocks = [self._log_density([stack], x, 64)[0] for stack in self._stacks(mesh().size)]
        log_k = np.concatenate(blocks, axis=1)[:, : len(self.tasks)]
        return Scores.from_components(log_k.max(2), log_k + self.log_priors, self.classes)
