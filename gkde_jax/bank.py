"""The Model Bank: the tasks' models as stacked pytrees, and prediction from them (Eq. 1, 6, 7, 8)."""

import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from continual_jax.devices import mesh, on_cpu, parallel, replicate, shard
from continual_jax.nn.layers import forward, infer
from continual_jax.numerics import Array, PyTree
from continual_jax.numerics.batching import map_in_chunks, map_rows, pad_rows
from continual_jax.numerics.stacks import set_slot
from continual_jax.predictor import Predictor
from continual_jax.scores import Scores, class_table
from gkde_jax.density import PRODUCT_REACH, Kernels, evaluate_kernels, prepare_kernels
from gkde_jax.task import Encoder, TaskModel

# Tasks in a device's part of a stack. Stacks have one shape, so a new task needs no compilation.
_HEADS_A_STACK = 10
# An accelerator runs this many fine-tuned networks at once. On a CPU, `vmap` would make their convolutions
# grouped ones, which are slow there.
_NETWORKS_A_STACK = 5
# Queries × anchors that are scored at once: what fits a CPU's cache, and what fills an accelerator.
_CPU_PAIRS, _ACCELERATOR_PAIRS = 1 << 22, 1 << 26
# A CPU gains from `vmap` over tasks only while each has this few.
_CPU_BATCHED_PAIRS = 1 << 14

#: The encoder, and the most bandwidths that can lie between an embedding and an anchor.
_Scorer = tuple[Encoder, float]


class TaskStack(NamedTuple):
    """Encoder variables and kernels, with a leading axis of tasks that is sharded over the devices."""

    variables: PyTree
    kernels: Kernels


class ModelBank(Predictor):
    """The frozen tasks. It lives on the device, and `with_task` uploads only the task that it adds."""

    encoder: Encoder = struct.field(pytree_node=False)
    bandwidth: float = struct.field(pytree_node=False)
    reach: float = struct.field(pytree_node=False, default=0)
    #: Each task's class numbers, and their log-priors.
    classes: tuple[tuple[int, ...], ...] = struct.field(pytree_node=False, default=())
    log_priors: tuple[tuple[float, ...], ...] = struct.field(pytree_node=False, default=())
    stacks: tuple[TaskStack, ...] = ()

    @property
    def _slots(self) -> int:
        networks = 1 if on_cpu() else _NETWORKS_A_STACK
        return mesh().size * (_HEADS_A_STACK if self.encoder.trunk is None else networks)

    def with_task(self, task: TaskModel) -> "ModelBank":
        slot, stacks = len(self.classes) % self._slots, list(self.stacks)
        width = max(len(task.priors), stacks[-1].kernels.present.shape[1] if slot else 0)
        padded = pad_rows(task.anchors, width), pad_rows(task.priors, width), np.float32(self.bandwidth)
        nearby = self.encoder.unit_length and 2 / self.bandwidth <= PRODUCT_REACH
        new = TaskStack(task.variables, _prepare(nearby, *jax.device_put(padded)))
        if slot:
            stacks[-1] = shard(_insert(stacks[-1], *replicate((np.int32(slot), new))))
        else:
            # Spare slots hold copies, because zeros would give NaN gradients.
            stacks.append(shard(jax.tree.map(lambda a: np.broadcast_to(a, (self._slots, *a.shape)), new)))
        longest = float(np.linalg.norm(task.anchors, axis=2).max())
        return self.replace(
            reach=max(
                self.reach,
                math.ceil((1 + longest) / self.bandwidth) if self.encoder.unit_length else math.inf,
            ),
            classes=(*self.classes, tuple(task.classes.tolist())),
            log_priors=(*self.log_priors, tuple(np.log(task.priors).tolist())),
            stacks=tuple(stacks),
        )

    def logits(self, x: Array) -> jax.Array:
        return jnp.asarray(self._combine(jnp, self._log_densities(x)).logits)

    def scores(self, x: np.ndarray) -> Scores:
        """The task with the highest class density answers (Eq. 6), with its best prior × density (Eq. 8)."""
        size = 1024 if self.encoder.trunk is None else 64
        return self._combine(np, map_rows(lambda batch: self._log_densities(replicate(batch)), x, size))

    def _log_densities(self, x: Array) -> list[jax.Array]:
        return [stack_log_density((self.encoder, self.reach), x, stack) for stack in self.stacks]

    @functools.cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        classes = class_table(self.classes)
        return classes, np.stack(
            [pad_rows(np.array(row, np.float32), classes.shape[1], -np.inf) for row in self.log_priors]
        )

    def _combine(self, xp: Any, blocks: list) -> Scores:
        classes, log_priors = self._tables
        # A narrower stack repeats its last column, which has a log-prior of -inf there.
        columns = np.arange(classes.shape[1])
        blocks = [block[..., np.minimum(columns, block.shape[2] - 1)] for block in blocks]
        log_k = xp.concatenate(blocks, 1)[:, : len(classes)]
        return Scores.from_components(log_k.max(2), log_k + log_priors, classes)

    def embed(self, x: np.ndarray) -> np.ndarray:
        routes, z = self.scores(x).route.argmax(1), np.zeros((len(x), self.encoder.dimension), np.float32)
        for task in np.unique(routes).tolist():
            stack, slot = divmod(task, self._slots)
            variables = jax.tree.map(operator.itemgetter(slot), self.stacks[stack].variables)
            z[routes == task] = map_rows(
                functools.partial(forward, self.encoder, variables), x[routes == task], 128
            )
        return z


@functools.partial(jax.jit, static_argnums=0)
def _prepare(nearby: bool, anchors: jax.Array, priors: jax.Array, bandwidth: float) -> Kernels:
    kernels = prepare_kernels(anchors, bandwidth, jnp.broadcast_to(priors[:, None] > 0, anchors.shape[:2]))
    return kernels.whitened() if nearby else kernels


@jax.jit
def _insert(stack: TaskStack, slot: int, new: TaskStack) -> TaskStack:
    """A task with more classes than the others widens the stack, with classes that are not `present`."""

    def widen(old: jax.Array, leaf: jax.Array) -> jax.Array:
        return jnp.pad(old, [(0, 0), *((0, b - a) for a, b in zip(old.shape[1:], leaf.shape, strict=True))])

    return set_slot(jax.tree.map(widen, stack, new), slot, new)


@functools.partial(jax.jit, static_argnums=0)
def stack_log_density(scorer: _Scorer, x: jax.Array, stack: TaskStack) -> jax.Array:
    """`[B,T,C]` class log-densities."""
    return _score_tasks(scorer, x, stack).swapaxes(0, 1)


@parallel
def _score_tasks(scorer: _Scorer, x: jax.Array, stack: TaskStack) -> jax.Array:
    (encoder, reach), budget = scorer, _CPU_PAIRS if on_cpu() else _ACCELERATOR_PAIRS

    def one_task(task: TaskStack, x: jax.Array = x) -> jax.Array:
        return evaluate_kernels(task.kernels, infer(encoder, task.variables, x), 2 * budget, reach)

    tasks, pairs = len(stack.kernels.present), len(x) * math.prod(stack.kernels.groups.anchors.shape[1:3])
    if tasks == 1:
        return one_task(jax.tree.map(lambda leaf: leaf[0], stack))[None]
    if not on_cpu():
        return map_in_chunks(one_task, stack, budget // pairs)
    if pairs > _CPU_BATCHED_PAIRS:
        return jax.lax.map(one_task, stack)
    # Given one `x` for all, XLA would transpose every head's weights at each call.
    return jax.vmap(one_task)(stack, jax.lax.optimization_barrier(jnp.broadcast_to(x, (tasks, *x.shape))))
