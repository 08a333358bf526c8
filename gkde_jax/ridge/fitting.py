"""Fits the default's predictor to a summary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.compiling import quick_jit
from continual_jax.numerics import Array
from continual_jax.numerics.blas import one_blas_thread
from continual_jax.numerics.linalg import squared_distances, whiten
from continual_jax.scores import class_table
from gkde_jax.config import PoolConfig
from gkde_jax.ridge.calibration import calibrated
from gkde_jax.ridge.confidence import Discriminants
from gkde_jax.ridge.metric import Metric, Noise, fit_metric, measure_noise
from gkde_jax.ridge.predictor import RidgePredictor
from gkde_jax.ridge.regression import Selection, anchor_norms, fit_weights, select_all, sharpness_of, stretch
from gkde_jax.ridge.search import Choice, choose
from gkde_jax.ridge.spheres import fit_spheres
from gkde_jax.ridge.summary import Summary


class Fit(NamedTuple):
    """A predictor, and what it takes to add samples to its regression."""

    predictor: RidgePredictor
    factor: jax.Array  # [M,M], the transpose of the kernel matrix's Cholesky factor.
    totals: Array  # [c], each column's weight of samples.
    spread: Array
    ridge: Array
    balance: Array
    noise: Noise


def fit(
    summary: Summary, config: PoolConfig, choice: Choice | None = None, active: np.ndarray | None = None
) -> Fit:
    """Fits the metric, the weights and the confidence to a merged summary, or to its `active` groups.

    The kernel is searched for, unless it is given.
    """
    anchors, groups = summary.anchors, summary.groups
    mass, index, owners, labels, size = jax.device_get(
        (anchors.mass, anchors.groups, *groups[:2], groups.size)
    )
    if not 0 < size <= len(labels):
        raise ValueError(f"the state has room for 1 to {len(labels)} classes, but has met {size}")
    owners, labels = owners[:size], labels[:size]
    everything = select_all(mass if active is None else mass * active[index], index, labels)
    known, columns = everything.classes[everything.classes >= 0], np.full(labels.max() + 1, -1, np.int32)
    columns[known] = np.arange(len(known))
    components = class_table([labels[owners == owner] for owner in np.unique(owners)])
    with one_blas_thread(max(len(everything.rows), len(summary.scatter))):
        choice = choice or choose(summary, everything, config)
        fitted = _fit_with(summary, everything.take(np.arange(len(everything.rows))), choice, config)
    return fitted._replace(predictor=fitted.predictor.replace(columns=columns, components=components))


def _fit_with(summary: Summary, selection: Selection, choice: Choice, config: PoolConfig) -> Fit:
    metric, whitened, spread = fit_metric(summary, summary.scatter, choice.shrinkage, selection)
    whitening, norms, shares, spheres, discriminants, noise = _prepare(
        summary, metric, whitened, *jax.device_put((selection, np.float32(choice.spheres)))
    )
    if choice.least_spread:
        spread = max(spread, choice.least_spread * jax.device_get(noise.typical))
    sharpness = sharpness_of(choice.sharpness, spread, config.laplace)
    laplace = jax.device_put(np.bool(config.laplace))
    factor, weights = fit_weights(_distances(whitened, laplace), selection, sharpness, choice.ridge)
    numbers = sharpness, spread, choice.ridge, choice.balance
    width, spread, ridge, balance = jax.device_put([np.float32(number) for number in numbers])
    totals = selection.totals()
    boost, priors = jax.device_put((selection.boost(choice.balance), totals / totals.sum()))
    regression = (
        metric.centre,
        whitening,
        whitened,
        norms,
        shares,
        weights,
        boost,
        priors,
        spheres,
        discriminants,
    )
    predictor = RidgePredictor(*regression, width, laplace)
    predictor = calibrated(summary, selection, predictor, factor, ridge, noise)
    return Fit(predictor, factor, totals, spread, ridge, balance, noise)


_distances = quick_jit(lambda anchors, laplace: stretch(squared_distances(anchors, anchors), laplace))


@quick_jit
def _prepare(
    summary: Summary, metric: Metric, whitened: jax.Array, anchors: Selection, weight: Array
) -> tuple:
    # A product with this matrix is quicker than a triangular solve for each batch, above all a small one.
    inverse = whiten(jnp.eye(len(metric.scale), dtype=jnp.float32), metric.factor).T
    noise = measure_noise(summary, metric, inverse, whitened, anchors)
    classes = (
        jnp.zeros(len(anchors.classes), jnp.float32).at[anchors.columns].max(jnp.sign(anchors.mass)).sum()
    )
    return (
        inverse * metric.scale,
        anchor_norms(whitened, anchors.mass),
        anchors.mass / anchors.mass.sum(),
        fit_spheres(summary, anchors)._replace(weight=weight),
        Discriminants.fit(noise.means, classes, noise.variance),
        noise,
    )
