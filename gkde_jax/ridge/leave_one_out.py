"""What the fitted regression would say of a sample that it had never seen, worked out from the summary.

An anchor plus a residual stands for one of its samples. Without that sample the anchor would have lain
elsewhere, and the bandwidth matrix would have been narrower along it. Both are updates of rank one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.numerics import Array
from continual_jax.numerics.linalg import cholesky, dot_products, matmul, whiten
from gkde_jax.ridge import residuals
from gkde_jax.ridge.metric import Noise
from gkde_jax.ridge.predictor import RidgePredictor
from gkde_jax.ridge.regression import Selection, diagonal, kernel, stretch
from gkde_jax.ridge.summary import Summary

# Each costs three triangular solves. With this many, the accuracy has a standard error of about a point.
_MOST = 1024
# The share of a residual's variance that is turned along its anchor's offset from the mean. An outlier pulls
# both the same way, and the sketch, being a mixture, has lost those tails.
_OUTWARD = 0.1
# A sample's share of the scatter along itself is below 1, and rounding must not take it there.
_MAX_LEVERAGE = 0.97
# Classes of up to this many samples keep their anchors in place, and larger ones ever more seldom.
_TOO_SMALL_TO_LOSE = 3


class Draws(NamedTuple):
    """Sample i is anchor `places[i]` of the selection, plus `signs[i]` times the residual in `slots[i]`."""

    places: np.ndarray
    slots: np.ndarray
    signs: np.ndarray
    #: Whether its anchor stays as it is, because too much of its class would leave with the sample.
    in_place: np.ndarray


class LeftOut(NamedTuple):
    scores: jax.Array  # [N,c], as `Confidence.probabilities` takes them.
    familiarity: jax.Array  # [N]
    nearest: jax.Array  # [N], the distance to the nearest anchor.
    #: From 0 to 1: the sketch's share of the samples' variance, times how far they are from Gaussian.
    thinned: jax.Array


def draw(anchors: Selection, class_sizes: np.ndarray, sketch_mass: np.ndarray) -> Draws:
    """Evenly spaced over the samples. `class_sizes` counts those of each anchor's class."""
    rng, count = np.random.default_rng(0), min(_MOST, len(anchors.rows))
    ends = anchors.mass.cumsum(dtype=np.float64)
    places = np.searchsorted(ends, (np.arange(count) + rng.uniform()) / count * ends[-1])
    slots = residuals.draw(sketch_mass, anchors.groups[places], len(sketch_mass), rng)
    signs = rng.choice(np.array([-1, 1], np.float32), (count, 1))
    alone = np.bincount(anchors.columns, anchors.mass > 0)[anchors.columns[places]] == 1
    small = rng.random(count) < (_TOO_SMALL_TO_LOSE / class_sizes[places]) ** 2
    return Draws(places, slots, signs, alone | small)


def left_out(
    summary: Summary,
    anchors: Selection,
    fitted: RidgePredictor,
    factor: jax.Array,
    ridge: Array,
    noise: Noise,
    draws: Draws,
) -> LeftOut:
    """`factor` is the transpose of the kernel matrix's Cholesky factor."""
    rows, groups, truth = (column[draws.places] for column in (anchors.rows, anchors.groups, anchors.columns))
    mass, weight = (column[rows][:, None] for column in (summary.anchors.mass, summary.anchors.peak))
    # Each is a sample's weight over that of the others: in its anchor, and in its group.
    in_anchor, in_group = (
        jnp.where(total > 1.01 * weight, weight / (total - weight), 0).clip(0, 1)
        for total in (mass, summary.groups.mass[groups][:, None])
    )
    raw, residual = _residuals(summary, fitted, noise, draws, in_anchor / (1 + in_anchor))
    anchor = fitted.anchors[draws.places]
    outward = anchor - fitted.whiten(summary.groups.means[anchors.slots])[groups]
    tilt = (_OUTWARD * _squares(residual).mean() / (_squares(outward).mean() + 1e-30)) ** 0.5 * (
        in_anchor > 0
    )
    tilted = jnp.where(
        in_group < in_anchor, (1 - _OUTWARD) ** 0.5 * residual + draws.signs * tilt * outward, residual
    )
    residual, offset = tilted, outward + tilted

    # Sherman and Morrison: without the sample, its products with other points grow by 1 / (1 - leverage).
    leverage = jnp.minimum(noise.gain * weight * (1 + in_group) * _squares(offset), _MAX_LEVERAGE)
    leverage = jnp.minimum(leverage, leverage.mean())  # A stand-in's own is too noisy to divide by.
    from_others = offset * (1 + in_group) / (1 - leverage)
    z = anchor + residual - offset * (1 + in_group) + from_others
    # Its own square grows by that only once.
    excess = leverage * _squares(from_others)

    # An anchor that stays has the sample's noise in it. With fewer anchors than features, that noise has a
    # direction of its own, and only their distance is wrong. Otherwise it is shrunk away (James and Stein).
    stays, error = draws.in_place[:, None] & (in_anchor > 0), in_anchor * _squares(residual) / (1 - leverage)
    real = jnp.sign(anchors.mass)
    shrinks = stays & (real.sum() > z.shape[1])
    kept = (1 - error * real.sum() / matmul(real, _squares(fitted.anchors))).clip(0)
    fresh = (1 + in_anchor * (1 + kept)) ** 0.5 * residual / (1 - leverage)
    z = jnp.where(shrinks, kept * anchor + fresh, z)
    excess = jnp.where(shrinks, leverage * _squares(fresh), excess)

    def distance_to(points: jax.Array, extra: Array | float = 0) -> jax.Array:
        return stretch(_squares(z - points) - excess + extra, fitted.laplace)

    own, moved = draws.places[:, None] == jnp.arange(len(anchors.rows)), anchor - residual * in_anchor
    to_others = jnp.where(own, 1e30, fitted.distances(z, excess))
    to_moved = jnp.where(in_anchor > 0, distance_to(moved), 1e30)
    nearest = jnp.minimum(to_others.min(1, keepdims=True), to_moved)
    on_others, from_moved = (
        kernel(distances, fitted.sharpness) for distances in (to_others - nearest, fitted.distances(moved))
    )
    solved = jnp.split(whiten(jnp.concatenate([on_others, from_moved, jnp.float32(own)]), factor.T), 3)
    # In the factor's coordinates, taking an anchor out of the regression is a projection.
    shares = [_dot(v, solved[2]) / _squares(solved[2]) for v in solved[:2]]
    at_sample, at_moved = (v - share * solved[2] for v, share in zip(solved, shares, strict=False))
    sums, own_weights = matmul(on_others, fitted.weights), fitted.weights[draws.places]
    errors = jax.nn.one_hot(truth, len(fitted.boost), dtype=jnp.float32) - (
        matmul(from_moved, fitted.weights) - shares[1] * own_weights
    )
    # Putting it back where it has moved is one step of Gaussian conditioning.
    prior = diagonal(mass - weight, ridge)
    gain = (kernel(to_moved - nearest, fitted.sharpness) - _dot(at_sample, at_moved)) / jnp.maximum(
        prior - _squares(at_moved), prior - 1
    )
    # The sample's partners would have merged with others, and so have lain further from it.
    without = sums - shares[0] * own_weights + (in_anchor > 0) * (1 - weight / mass) * gain * errors
    to_anchor = distance_to(anchor, jnp.where(shrinks, 0, 2 * error))
    staying = (
        sums + kernel((to_anchor - nearest).clip(-30 / fitted.sharpness), fitted.sharpness) * own_weights
    )

    # The class's mean moves with its group's, though a class may have several.
    mean, discriminants = noise.means[truth], fitted.discriminants
    along = (mean - offset * in_group * ~shrinks) * (in_group > 0)
    by_class, overall = discriminants.parts(z, fitted.boost > 0)
    to_own = jnp.where(in_group > 0, 2 * _dot(z, along) - _squares(along), -1e30)
    by_class = by_class.at[jnp.arange(len(z)), truth].set(to_own[:, 0])
    # The means are taken as orthogonal here.
    floor = jnp.sign(fitted.boost).sum() * noise.variance
    before, after = (_dot(z, m) ** 2 / (_squares(m) + floor) for m in (mean, along))
    overall = jnp.maximum(overall + (after - before)[:, 0], 0)
    absolute = jnp.where(shrinks, staying, without) * kernel(jnp.maximum(nearest, 0), fitted.sharpness)
    sums = jnp.where(stays, staying, without)
    scores = fitted.class_scores(summary.anchors.points[rows] + raw, sums, fitted.boost)
    sketched = summary.residuals.mass[draws.slots][:, None] > 0
    mixed = jnp.minimum((_squares(residual) * sketched).sum() / (_squares(offset).sum() + 1e-30), 1)
    # With one Gaussian for all classes, a class would vary along its own direction as the others do.
    strays = dot_products(outward, noise.means) ** 2 / (_squares(noise.means).T + noise.variance)
    along_own = jnp.take_along_axis(strays, truth[:, None], 1).mean()
    uneven = (1 - strays.sum(0)[truth].mean() / len(strays) / (along_own + 1e-30)).clip(0)
    return LeftOut(
        scores, discriminants.familiarity(absolute, by_class, overall), nearest[:, 0], mixed * uneven
    )


def _residuals(
    summary: Summary, fitted: RidgePredictor, noise: Noise, draws: Draws, share: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """From the sketch, or for a class too small to have one, from a Gaussian with the pooled covariance.

    `share` is one over the samples in each one's anchor, or 0 if it is a sample itself. Returns them as they
    are, and whitened.
    """
    sketch, scale = summary.residuals, summary.ranges.scale
    missing = (sketch.mass[draws.slots] == 0)[:, None] & (share > 0)
    sketched = sketch.over_root(sketch.variance, draws.slots) * draws.signs * (share > 0)

    def with_gaussians() -> jax.Array:
        scatter = summary.scatter * scale[:, None] * scale
        jitter = 1e-3 * jnp.trace(scatter) / len(scale) + 1e-30
        root = cholesky(scatter.at[jnp.diag_indices(len(scale))].add(jitter))
        normal = jax.random.normal(jax.random.key(0), sketched.shape, jnp.float32)
        drawn = jnp.nan_to_num(dot_products(normal, root)) * jnp.where(scale > 0, 1 / scale, 0)
        return jnp.where(missing, drawn, sketched)

    raw = jax.lax.cond(missing.any(), with_gaussians, lambda: sketched)
    whitened, from_sketch = dot_products(raw, fitted.whitening), (share > 0) & ~missing
    # The sketch has offsets from a sample's first anchor only, so the scatter sets their mean length.
    squares = _squares(whitened)
    squares = jnp.where(missing, squares, (squares * from_sketch).sum() / jnp.maximum(from_sketch.sum(), 1))
    ratios = jnp.where(squares > 0, noise.within_anchors / squares, 0)
    # A pair's offsets already have half the variance. More is left over from a forgotten class.
    factors = (jnp.where(missing, ratios, jnp.minimum(ratios, 2)) * (1 - share)) ** 0.5
    return raw * factors, whitened * factors


def _dot(a: Array, b: Array) -> jax.Array:
    return jnp.sum(a * b, 1, keepdims=True)


def _squares(rows: Array) -> jax.Array:
    return _dot(rows, rows)
