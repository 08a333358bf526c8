"""Stand-ins for validation samples, made from the summary alone.

A quarter of the anchors are held out. An anchor is a mean, so it is easier than a sample: adding a residual
of its group makes a realistic probe. The held-out anchors and the residuals are both taken out of the
scatter, or the least shrinkage would always look best.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.compiling import quick_jit
from continual_jax.numerics.batching import bucket, pad_rows
from continual_jax.numerics.linalg import dot_products, matmul, squared_distances
from gkde_jax.ridge import residuals
from gkde_jax.ridge.metric import Metric
from gkde_jax.ridge.regression import Selection, anchor_norms, stretch
from gkde_jax.ridge.summary import Summary

# These bound the search's cost at about that of the final fit.
_MAX_KEPT, PROBES_AN_ANCHOR = 1536, 6


class Probes(NamedTuple):
    """Probe i is held-out anchor `rows[i]`, plus `signs[i]` times the residual in `slots[noise[i]]`."""

    kept: Selection
    held: Selection
    slots: np.ndarray  # Padded with -1.
    rows: np.ndarray
    noise: np.ndarray
    signs: np.ndarray

    @property
    def truth(self) -> Any:
        return self.held.columns[self.rows]

    def parts(self, summary: Summary) -> tuple[jax.Array, jax.Array]:
        """The held-out anchors, and the residuals."""
        sketch = summary.residuals
        return summary.anchors.points[self.held.rows], sketch.over_root(sketch.variance, self.slots)


def make_probes(summary: Summary, anchors: Selection) -> Probes | None:
    """None if there are too few anchors to hold any out."""
    rng, groups = np.random.default_rng(0), anchors.groups
    rank = np.arange(len(groups)) - np.searchsorted(groups, groups)
    kept, held = np.flatnonzero(rank % 4 != 3), np.flatnonzero(rank % 4 == 3)
    if len(kept) > _MAX_KEPT:
        kept = kept[np.linspace(0, len(kept) - 1, _MAX_KEPT).astype(int)]
    subset = anchors.take(kept, bucket(len(kept), 384))
    room = len(subset.rows) // 3
    held, count = rng.permutation(held[np.isin(groups[held], groups[kept])])[:room], PROBES_AN_ANCHOR * room
    if len(held) < 4:
        return None

    # A class gets probes in proportion to the root of its weight: between plain and balanced accuracy.
    truth = anchors.columns[held]
    shares = np.sqrt(np.bincount(anchors.columns, anchors.mass))[truth] / np.bincount(truth)[truth]
    rows = np.searchsorted(shares.cumsum(), (np.arange(count) + 0.5) / count * shares.sum())
    noise = residuals.draw(jax.device_get(summary.residuals.mass), groups[held][rows], room, rng)
    slots, noise = np.unique(noise, return_inverse=True)
    signs = rng.choice(np.array([-1, 1], np.float32), (count, 1))
    return Probes(subset, anchors.take(held, room), pad_rows(slots, room, -1), rows, noise, signs)


@quick_jit
def scatter_without(summary: Summary, probes: Probes) -> jax.Array:
    held, groups, sketch = probes.held, summary.groups, summary.residuals
    offsets = summary.anchors.points[held.rows] - groups.means[held.groups]
    # Chan's update, undone: the rest have another mean too.
    gone, sums = (
        jax.ops.segment_sum(terms, held.groups, len(held.slots))[held.groups]
        for terms in (held.mass, held.mass[:, None] * offsets)
    )
    rest = jnp.maximum(groups.mass[held.groups] - gone, 1e-30)
    shift = sums / (rest + jnp.sqrt(rest * (rest + gone)))[:, None]
    rows = jnp.r_[(offsets + shift) * held.mass[:, None] ** 0.5, sketch.over_root(sketch.mass, probes.slots)]
    return summary.scatter - matmul(rows.T, rows)


@quick_jit
def probe_distances(
    summary: Summary, metric: Metric, anchors: jax.Array, probes: Probes, laplace: Any
) -> tuple[jax.Array, jax.Array]:
    """The distances among the kept anchors, and from the probes to them."""
    held, noise = probes.parts(summary)
    held, noise = metric.whiten(held), metric.whiten_offsets(noise)
    products = (
        dot_products(held, anchors)[probes.rows] + probes.signs * dot_products(noise, anchors)[probes.noise]
    )
    norms = ((held[probes.rows] + probes.signs * noise[probes.noise]) ** 2).sum(1, keepdims=True)
    across = anchor_norms(anchors, probes.kept.mass) - 2 * products + norms
    return stretch(squared_distances(anchors, anchors), laplace), stretch(across, laplace)
