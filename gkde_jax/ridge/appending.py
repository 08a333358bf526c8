"""Adds samples to a fitted regression exactly, as new rows of its Cholesky factor.

With L the anchors' factor, the whole one is `[[L, 0], [V, L₂]]`. The forward substitution that adds a row
also gives what the rows before it predict for it, so test-then-train needs no solve of its own.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from continual_jax.compiling import quick_jit
from continual_jax.numerics import Array
from continual_jax.numerics.linalg import cholesky, dot_products, matmul, squared_distances, whiten
from gkde_jax.ridge.correctors import Correctors
from gkde_jax.ridge.fitting import Fit
from gkde_jax.ridge.predictor import RidgePredictor, plain_density
from gkde_jax.ridge.regression import anchor_norms, diagonal, kernel, stretch

#: The rows that are appended together. A step reads all of L, so one row would cost nearly as much.
STEP = 32
# Above the rounding error of a Schur complement of thousands of anchors.
_LEAST_RIDGE = 0.02


class Rows(NamedTuple):
    """R samples in order of arrival. Padding has a weight of 0 and a column of -1."""

    x: Array
    columns: Array
    weights: Array
    #: How many rows were part of the regression when this one arrived. The others were pending.
    settled: Array


class Appended(NamedTuple):
    """What is known of each row. A step may be repeated with more rows, and then overwrites its own."""

    points: jax.Array  # [R,D], whitened.
    across: jax.Array  # [M,R], the transpose of V.
    factor: jax.Array  # [R,R], the transpose of L₂, which is the layout that LAPACK wants.
    innovations: jax.Array  # [R,c], L₂⁻¹ times the anchors' errors.
    answers: jax.Array  # [R], the column that was predicted.
    #: `[STEP,c]`, of the probabilities that the settled rows gave the latest step's.
    errors: jax.Array
    #: As they were after the last whole step.
    correctors: Correctors | None


@functools.partial(quick_jit, static_argnums=(1, 2))
def nothing_appended(fit: Fit, size: int, correcting: bool) -> Appended:
    (anchors, dimension), classes = fit.predictor.anchors.shape, len(fit.totals)
    shapes = (size, dimension), (anchors, size), (size, size), (size, classes), (STEP, classes)
    points, across, factor, innovations, errors = (jnp.zeros(shape, jnp.float32) for shape in shapes)
    factor, answers = factor.at[jnp.diag_indices(size)].set(1), jnp.zeros(size, jnp.int32)
    correctors = Correctors.empty(dimension, classes, fit.spread) if correcting else None
    return Appended(points, across, factor, innovations, answers, errors, correctors)


@functools.partial(quick_jit, static_argnums=2)
def append(
    fit: Fit, done: Appended | None, correcting: bool, rows: Rows, counts: Array
) -> tuple[Appended, RidgePredictor]:
    """Appends the rows from `counts[0]` to `counts[1]`, and gives the predictor of the first `counts[2]`.

    With nothing `done` it takes all the rows as one block, which is quicker if most of them are in use.
    """
    if done is None:
        done = _append_block(fit, rows, len(rows.x), 0, nothing_appended(fit, len(rows.x), correcting))
    else:
        step = functools.partial(_append_block, fit, rows, STEP)
        done = jax.lax.fori_loop(counts[0] // STEP, -(-counts[1] // STEP), step, done)

    base, settled = fit.predictor, jnp.arange(len(rows.x)) < counts[2]
    own = jax.scipy.linalg.solve_triangular(
        done.factor.T, done.innovations * settled[:, None], trans=1, lower=True
    )
    change = jax.scipy.linalg.solve_triangular(
        fit.factor.T, matmul(done.across, jax.lax.optimization_barrier(own)), trans=1, lower=True
    )
    mass = rows.weights * settled
    totals = fit.totals + jax.ops.segment_sum(mass, rows.columns, len(fit.totals))
    shifts = (mass / jnp.where(mass > 0, totals[rows.columns], 1))[:, None] * (
        done.points - fit.noise.means[rows.columns]
    )
    return done, base.replace(
        anchors=jnp.concatenate([base.anchors, done.points * settled[:, None]]),
        norms=jnp.append(base.norms, anchor_norms(done.points, mass)),
        shares=jnp.append(base.shares, mass / fit.totals.sum()),
        weights=jnp.concatenate([base.weights - change, own]),
        boost=_boost(fit, totals),
        priors=totals / totals.sum(),
        discriminants=base.discriminants._replace(means=fit.noise.means.at[rows.columns].add(shifts)),
        correctors=done.correctors,
    )


def _boost(fit: Fit, totals: Array) -> jax.Array:
    return jnp.where(totals > 0, (totals / fit.totals.sum()) ** -fit.balance, 0)


def _forward(rows: jax.Array, transposed_factor: jax.Array, mask: Any = True) -> jax.Array:
    # Without the barrier, XLA folds the solve's transposes into the next product, at a fifth of the speed.
    return jax.lax.optimization_barrier(whiten(rows, transposed_factor.T) * mask)


def _append_block(fit: Fit, everything: Rows, size: int, number: Any, done: Appended) -> Appended:
    base, start, places = fit.predictor, number * size, jnp.arange(len(everything.x))
    own = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
    put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
    rows = Rows._make(map(own, everything))
    real, earlier, settled = rows.weights[:, None] > 0, places < start, places < rows.settled[:, None]
    targets, z = jax.nn.one_hot(rows.columns, len(fit.totals), dtype=jnp.float32), base.whiten(rows.x)

    # As in the predictor, a row's kernels are over its nearest one's, `scale`, so that they never underflow.
    points = put(done.points, z)
    to_anchors, to_rows = base.distances(z), stretch(squared_distances(z, points), base.laplace)
    nearest = jnp.minimum(to_anchors.min(1), jnp.where(settled, to_rows, jnp.inf).min(1))[:, None]
    scale = kernel(jnp.maximum(nearest, 0), base.sharpness) * real
    on_anchors = kernel(to_anchors - nearest, base.sharpness) * (base.shares > 0)
    on_rows = jnp.where(settled, kernel(to_rows - nearest, base.sharpness), 0)

    v = _forward(on_anchors, fit.factor)
    across = put(done.across, (v * scale).T, axis=1)
    explained, sums, left = matmul(v, across), matmul(on_anchors, base.weights), done.factor
    if size < len(places):  # The earlier blocks explain some more.
        u = _forward((on_rows - explained) * earlier, done.factor, earlier)
        explained = own(explained, axis=1) + dot_products(u, u * scale)
        sums, left = sums + matmul(u, done.innovations), u * scale

    within, to_own = own(settled, axis=1), own(to_rows, axis=1)
    prior = jnp.where(within, scale * own(on_rows, axis=1), kernel(to_own, base.sharpness) * real * real.T)
    prior = prior.at[jnp.diag_indices(size)].set(diagonal(rows.weights, fit.ridge, _LEAST_RIDGE))
    factor = cholesky(prior - scale * explained)
    # Rows that are too far out for float32 to compare are taken as independent.
    factor = jnp.where(jnp.isfinite(factor[-1, -1]), factor, jnp.diag(jnp.diag(prior)) ** 0.5)
    innovations = whiten((targets - scale * sums).T, factor).T
    sums += matmul(factor * within, innovations) / jnp.where(real, scale, 1)

    before = jax.ops.segment_sum(everything.weights * earlier, everything.columns, len(fit.totals))
    weighted = targets * rows.weights[:, None]
    totals = fit.totals + before + matmul(within.astype(jnp.float32), weighted)
    boost = _boost(fit, totals)
    p = base.probabilities(rows.x, sums, boost)
    shares = everything.weights / fit.totals.sum()
    density = plain_density(on_anchors, base.shares) + plain_density(on_rows, shares)
    # Only rows of one step are pending for each other.
    steps, turns = jnp.arange(size // STEP), jnp.arange(STEP)
    pending = jnp.where(within, jnp.inf, to_own - nearest).reshape(len(steps), STEP, -1, STEP)[
        steps, :, steps
    ]
    columns = (a.reshape(len(steps), STEP, -1) for a in (z, p, density, targets, weighted, real))

    def step(carry: tuple, inputs: tuple) -> tuple[tuple, jax.Array]:
        (errors, correctors), (excess, z, p, density, targets, weighted, real) = carry, inputs
        errors = jnp.where(real.any(), (targets - p) * real, errors)
        excess = jnp.where(turns[:, None] > turns, excess, jnp.inf)
        p = base.with_pending(p, density, excess, weighted / fit.totals.sum())
        if correctors:
            p, advanced = correctors.step(p, z, errors, targets)
            correctors = jax.tree.map(functools.partial(jnp.where, real.all()), advanced, correctors)
        return (errors, correctors), p

    latest, p = jax.lax.scan(step, (done.errors, done.correctors), (pending, *columns))
    to_earlier = jnp.where(places < own(places)[:, None], to_rows, jnp.inf).min(1, keepdims=True)
    logits = base.confidence.logits(p.reshape(boost.shape), jnp.minimum(nearest, to_earlier), totals)
    answers = jnp.where(boost > 0, logits, -jnp.inf).argmax(1).astype(jnp.int32)
    factor = put(done.factor, put(left, factor, axis=1).T, axis=1)
    return Appended(
        points, across, factor, put(done.innovations, innovations), put(done.answers, answers), *latest
    )
