"""The default's predictor: fitting it from a summary, and scoring with it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.devices import replicate, shard
from continual_jax.numerics import Array
from continual_jax.numerics.batching import map_rows
from continual_jax.numerics.linalg import matmul, squared_distances
from continual_jax.predictor import Predictor
from continual_jax.scores import Scores, class_table
from gkde_jax.config import PoolConfig
from gkde_jax.ridge.metric import Metric, fit_metric
from gkde_jax.ridge.regression import anchor_norms, class_scores, fit_weights, select_all, unit_rows
from gkde_jax.ridge.search import Choice, choose
from gkde_jax.ridge.summary import Summary


class RidgePredictor(Predictor):
    """Its kernel is `exp(-sharpness × squared distance)`, once samples are whitened."""

    centre: Array  # [D]
    whitening: Array  # [D,D]
    anchors: Array  # [M,D], whitened.
    norms: Array  # [M], the anchors' squared lengths.
    shares: Array  # [M], of all the samples.
    weights: Array  # [M,c]
    sharpness: Array
    temperature: Array
    columns: Array  # [C], each class number's column of `weights`, or -1.
    components: Array  # [K,k], each task's or component's class numbers, as in `Scores`.

    def logits(self, x: Array) -> jax.Array:
        return jnp.where(self.columns >= 0, self._evaluate(x)[0][:, self.columns], -jnp.inf)

    def scores(self, x: np.ndarray) -> Scores:
        # Small batches share one shape, and so one compilation and the very same rounding.
        logits, log_density = map_rows(functools.partial(_evaluate, self._sharded), x, smallest=16)
        columns = np.asarray(self.columns)
        logits = np.where(columns >= 0, logits[:, columns], -np.inf)
        # A novel sample may lie between known classes, or far from all of them.
        return Scores.from_logits(logits, np.asarray(self.components), logits.max(1) + log_density / 2)

    def embed(self, x: np.ndarray) -> np.ndarray:
        return map_rows(lambda batch: self._whiten_columns(batch).T, x)

    @functools.cached_property
    def _sharded(self) -> "RidgePredictor":
        """With the anchors divided among the devices, and no array whose shape changes each task."""
        divided = {name: getattr(self, name) for name in ("anchors", "norms", "shares", "weights")}
        shared = replicate(self.replace(columns=None, components=None, **dict.fromkeys(divided)), local=True)
        return shared.replace(**shard(divided, local=True))

    def _whiten_columns(self, x: Array) -> jax.Array:
        # With the samples as columns, the model's matrices are read in place and not repacked at each call.
        return matmul(self.whitening, jax.lax.optimization_barrier((x - self.centre).T))

    def _evaluate(self, x: Array) -> tuple[jax.Array, jax.Array]:
        """Logits by column `[B,c]`, and the plain KDE's log-density `[B]`, less its constant."""
        z = self._whiten_columns(x)
        distances = (self.norms[:, None] - 2 * jax.lax.optimization_barrier(matmul(self.anchors, z))).T
        logits = self.temperature * unit_rows(class_scores(distances, self.weights, self.sharpness))
        log_density = jax.nn.logsumexp(jnp.log(self.shares) - self.sharpness * distances, 1)
        return logits, log_density - self.sharpness * (z * z).sum(0)


_evaluate = jax.jit(RidgePredictor._evaluate)


def fit_predictor(summary: Summary, config: PoolConfig, choice: Choice | None = None) -> RidgePredictor:
    """Fits the metric and the weights to a merged summary. The kernel is searched for, unless it is given."""
    anchors, groups = summary.anchors, summary.groups
    mass, index, owners, labels, size = jax.device_get(
        (anchors.mass, anchors.groups, *groups[:2], groups.size)
    )
    if not 0 < size <= len(labels):
        raise ValueError(f"the state has room for 1 to {len(labels)} classes, but has met {size}")
    owners, labels = owners[:size], labels[:size]
    everything = select_all(mass, index, labels)
    choice = choice or choose(summary, everything, config)

    selection = everything.take(np.arange(len(everything.rows)))
    metric, whitened, spread = fit_metric(summary, summary.scatter, choice.shrinkage, selection)
    weights = fit_weights(
        jax.jit(squared_distances)(whitened, whitened), selection, choice.sharpness / spread, config.ridge
    )
    scales = selection.rarity() ** choice.balance, selection.mass / selection.mass.sum()
    kernel = jax.device_put([np.float32(choice.sharpness / spread), np.float32(choice.temperature)])
    known, columns = everything.classes[everything.classes >= 0], np.full(labels.max() + 1, -1, np.int32)
    columns[known] = np.arange(len(known))
    components = class_table([labels[owners == owner] for owner in np.unique(owners)])
    arrays = *_finish(metric, whitened, weights, *jax.device_put(scales)), *kernel, columns, components
    return RidgePredictor(*arrays)


@jax.jit
def _finish(metric: Metric, anchors: jax.Array, weights: jax.Array, boost: Array, shares: Array) -> tuple:
    # A product with this matrix is quicker than a triangular solve for each batch, above all a small one.
    whitening = metric.whiten_offsets(jnp.eye(len(metric.scale), dtype=jnp.float32)).T
    return metric.centre, whitening, anchors, anchor_norms(anchors, shares), shares, weights * boost
