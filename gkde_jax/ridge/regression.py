"""Kernel ridge regression on the anchors.

Class c scores `Σ_i w_ic K_H(z - a_i)`, with `w = (K + ridge / mass)⁻¹ onehot`. As the ridge grows this
becomes the plain prior × density of Eq. 8. A small ridge removes the blur that a wide kernel adds.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.compiling import quick_jit
from continual_jax.numerics import Array
from continual_jax.numerics.batching import bucket, capacity, pad_rows
from continual_jax.numerics.linalg import cholesky, matmul

# Kernel values below exp(-30) add nothing, and denormal numbers slow the factorisation down.
_MAX_EXPONENT = 30.0
# Keeps the kernel matrix of thousands of heavy anchors positive definite in float32.
_LEAST_RIDGE = 3e-3


class Selection(NamedTuple):
    """Some of a summary's anchors, on the host, group by group.

    Classes get their columns in order of arrival, so that their numbers have no effect, even on rounding.
    """

    rows: np.ndarray
    mass: np.ndarray
    groups: np.ndarray
    columns: np.ndarray
    #: The slot of each group, and the class number of each column. Both are padded.
    slots: np.ndarray
    classes: np.ndarray

    def take(self, index: np.ndarray, size: int | None = None) -> "Selection":
        """Some rows, padded with a mass of 0."""
        size = size or bucket(len(index), 512)
        return Selection._make([*(pad_rows(column[index], size) for column in self[:4]), *self[4:]])

    def totals(self) -> np.ndarray:
        """Each column's weight of samples."""
        return np.bincount(self.columns, self.mass, len(self.classes)).astype(np.float32)

    def boost(self, balance: float) -> np.ndarray:
        """Each column's rarity to a power, and 0 for a class that has no anchors here."""
        totals = self.totals()
        return np.power(totals / totals.sum(), -balance, where=totals > 0, out=0 * totals)


def select_all(mass: np.ndarray, groups: np.ndarray, labels: np.ndarray) -> Selection:
    """Every anchor, given each row's mass and group, and each group's label."""
    rows = np.flatnonzero(mass)
    rows = rows[np.argsort(groups[rows], kind="stable")]
    _, firsts, inverse = np.unique(labels, return_index=True, return_inverse=True)
    columns, classes = np.argsort(np.argsort(firsts))[inverse], labels[np.sort(firsts)]
    padded = np.arange(capacity(len(labels))), pad_rows(classes, capacity(len(classes)), -1)
    return Selection(rows, mass[rows], groups[rows], columns[groups[rows]], *padded)


def fit_weights(distances: Array, anchors: Selection, sharpness: float, ridge: float) -> tuple[Any, Any]:
    """`solve`, with a higher floor on the ridge if rounding leaves the kernel matrix indefinite."""
    for floor in _LEAST_RIDGE * 10.0 ** np.arange(7):
        arguments = jax.device_put((anchors, *map(np.float32, (sharpness, ridge, floor))))
        factor, weights, corner = solve(distances, *arguments)
        if np.isfinite(jax.device_get(corner)):
            break
    return factor, weights


@quick_jit
def solve(
    distances: jax.Array, anchors: Selection, sharpness: Array, ridge: Array, floor: Any = _LEAST_RIDGE
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The Cholesky factor's transpose, the weights `[M,c]`, and a number that is NaN if it failed."""
    real = (anchors.mass > 0).astype(jnp.float32)[:, None]
    matrix = kernel(distances, sharpness) * real * real.T
    # LAPACK wants columns, so the transposes save copies.
    factor = cholesky(matrix.at[jnp.diag_indices(len(real))].set(diagonal(anchors.mass, ridge, floor)).T)
    targets = jax.nn.one_hot(anchors.columns, len(anchors.classes), dtype=jnp.float32) * real
    return factor.T, jax.scipy.linalg.cho_solve((factor, True), targets), factor[-1, -1]


def stretch(squares: jax.Array, laplace: Array) -> jax.Array:
    """What the kernel falls with: the squared distance, or for Laplace's the distance itself."""
    return jnp.where(laplace, jnp.sqrt(jnp.maximum(squares, 1e-30)), squares)


def sharpness_of(relative: float, spread: float, laplace: bool) -> float:
    """The kernel's factor, from that for distances in units of the anchors' spread."""
    return relative / (spread**0.5 if laplace else spread)


def kernel(distances: jax.Array, sharpness: Array) -> jax.Array:
    return jnp.exp(-jnp.minimum(sharpness * distances, _MAX_EXPONENT))


def diagonal(mass: Array, ridge: Array, floor: Any = _LEAST_RIDGE) -> jax.Array:
    """The kernel matrix's, with the ridge: an anchor counts as its samples do."""
    return 1 + floor + ridge / jnp.where(mass > 0, mass, 1)


def kernel_sums(distances: jax.Array, weights: Array, sharpness: Array) -> jax.Array:
    """Weighted kernel sums `[B,c]`, over the nearest anchor's kernel so that they never underflow."""
    return matmul(kernel(distances - distances.min(1, keepdims=True), sharpness), weights)


def anchor_norms(whitened: jax.Array, mass: Array) -> jax.Array:
    """Squared lengths, with padding too far away to be anyone's nearest anchor."""
    return jnp.where(mass > 0, (whitened**2).sum(1), 1e30)
