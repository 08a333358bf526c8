"""A round Gaussian for each class, for classes that differ in spread. Anchors are means, and lose that."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from continual_jax.compiling import quick_jit
from continual_jax.numerics import Array
from continual_jax.numerics.linalg import squared_distances
from gkde_jax.ridge.regression import Selection
from gkde_jax.ridge.summary import Summary


class Spheres(NamedTuple):
    """In units of the columns' ranges."""

    origin: Array  # [D]
    scale: Array  # [D]
    means: Array  # [c,D], about the origin.
    variances: Array  # [c], summed over the columns. 0 for a class that has none.
    #: Of their log-likelihoods, beside class scores of length 1.
    weight: Any = None

    def log_likelihoods(self, x: Array) -> jax.Array:
        """`[B,c]`, over half the dimension, and 0 for the likeliest class and those that have no sphere."""
        squares = squared_distances((x - self.origin) * self.scale, self.means)
        known = self.variances > 0
        variances = jnp.where(known, self.variances, 1)
        values = -jnp.minimum(squares / variances, 1e30) - jnp.log(variances)
        return jnp.where(known, values - values.max(1, where=known, initial=-1e31, keepdims=True), 0)


@quick_jit
def fit_spheres(summary: Summary, anchors: Selection) -> Spheres:
    scale, origin = summary.ranges.scale, summary.groups.means[0]
    points = (summary.anchors.points[anchors.rows] - origin) * scale
    totals = jax.ops.segment_sum(anchors.mass, anchors.columns, len(anchors.classes))[anchors.columns]
    shares = jnp.where(anchors.mass > 0, anchors.mass / totals, 0)
    means = jax.ops.segment_sum(shares[:, None] * points, anchors.columns, len(anchors.classes))
    # The sketch tells how groups differ in what merging has lost, and the scatter how much that is in all.
    lost = summary.residuals.mean_squares(anchors.slots, scale)[anchors.groups]
    kept = ((points - (summary.groups.means[anchors.groups] - origin) * scale) ** 2).sum(1)
    whole = (jnp.diag(summary.scatter) * scale**2).sum() * anchors.mass.sum() / summary.groups.mass.sum()
    lost *= jnp.maximum(whole - (anchors.mass * kept).sum(), 0) / jnp.maximum(
        (anchors.mass * lost).sum(), 1e-30
    )
    squares = ((points - means[anchors.columns]) ** 2).sum(1) + lost
    return Spheres(origin, scale, means, jax.ops.segment_sum(shares * squares, anchors.columns, len(means)))
