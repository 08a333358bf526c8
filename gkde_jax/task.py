"""One task's model, and its training with the KDE loss."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

from continual_jax.devices import replicate
from continual_jax.nn.layers import forward
from continual_jax.nn.optimise import TrainState, adam, check_finite, init_state, shuffled_batches, train_step
from continual_jax.numerics import PyTree
from continual_jax.numerics.batching import map_rows
from continual_jax.run.signals import stop_if_asked
from gkde_jax.config import PaperGKDEConfig
from gkde_jax.loss import kde_loss


class Encoder(nn.Module):
    """The task's own copy of the backbone, if it is fine-tuned, and the linear projection head."""

    trunk: nn.Module | None
    dimension: int
    unit_length: bool

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        # A GPU would otherwise round to TF32, and a narrow kernel magnifies that.
        head = nn.Dense(self.dimension, precision="highest", name="head")
        z = head(x if self.trunk is None else self.trunk(x, train))
        return z * jax.lax.rsqrt((z * z).sum(1, keepdims=True) + 1e-24) if self.unit_length else z


class TaskModel(NamedTuple):
    """A frozen task: encoder variables, anchors `[C,n,d]`, class priors `[C]` and class numbers `[C]`."""

    variables: PyTree
    anchors: np.ndarray
    priors: np.ndarray
    classes: np.ndarray


def draw_anchor_rows(rng: np.random.Generator, labels: np.ndarray, num_classes: int, n: int) -> np.ndarray:
    """`[C,n]` rows of each class, drawn with replacement only from a class smaller than `n`."""
    members = (np.flatnonzero(labels == c) for c in range(num_classes))
    return np.stack([rng.choice(rows, n, replace=len(rows) < n) for rows in members])


def train_task(
    encoder: Encoder, trunk: PyTree, config: PaperGKDEConfig, x: np.ndarray, y: np.ndarray, index: int
) -> tuple[TaskModel, list[float]]:
    """Trains the `index`-th task's model from the `trunk` variables. Also returns each epoch's loss."""
    rng = np.random.default_rng([config.seed, 4, index])
    key = jax.random.fold_in(jax.random.key(config.seed), index)
    classes, labels, counts = np.unique(y, return_inverse=True, return_counts=True)
    priors = np.asarray(counts / len(y), np.float32)
    optimiser = adam(config.learning_rate, config.weight_decay)
    state = replicate(init_state(encoder, optimiser, key, x[:1], trunk))

    def fresh_anchors() -> np.ndarray:
        drawn = draw_anchor_rows(rng, labels, len(classes), config.num_anchors)
        rows, places = np.unique(drawn, return_inverse=True)
        z = map_rows(functools.partial(forward, encoder, state.variables), x[rows], config.batch_size)[places]
        return z + config.anchor_noise * config.bandwidth * rng.standard_normal(z.shape, np.float32)

    losses = []
    for _ in range(config.epochs):
        kde, epoch = replicate((fresh_anchors(), priors, np.float32(config.bandwidth))), []
        for rows, real in shuffled_batches(rng, len(x), config.batch_size):
            stop_if_asked()
            batch = replicate((x[rows], labels[rows], real))
            state, loss = _train_step(encoder, optimiser, config.loss, state, key, batch, kde)
            epoch.append(loss)
        losses.append(float(np.mean(jax.device_get(epoch))))
        # Scaling to unit length can hide weights that have blown up.
        check_finite([losses[-1], optax.tree.norm(state.variables["params"])])
    model = TaskModel(jax.device_get(state.variables), fresh_anchors(), priors, classes)
    check_finite(model.anchors)
    return model, losses


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def _train_step(
    encoder: Encoder, optimiser: Any, form: str, state: TrainState, key: jax.Array, batch: tuple, kde: tuple
) -> tuple[TrainState, jax.Array]:
    (x, labels, real), (anchors, priors, bandwidth) = batch, kde

    def loss(z: jax.Array) -> jax.Array:
        losses = kde_loss(z, labels, jax.lax.stop_gradient(anchors), bandwidth, priors=priors, form=form)
        return losses.mean(where=real)

    return train_step(encoder, optimiser, state, key, x, loss)
