"""For time-ordered data: corrections from the latest samples' errors, mixed by how well they have done.

A corrector is kernel least mean squares: each sample adds a fading bump of what it still got wrong. There is
one for each width of bump and rate of fading. They and the bare model are mixed by exponential weights.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.numerics import Array
from continual_jax.numerics.linalg import matmul, squared_distances

# The samples that count.
_WINDOW = 128
# From flat to narrow, over the anchors' spread.
_SHARPNESSES = np.array([0, 0.7, 2, 6, 48], np.float32)
_DECAYS = np.array([0.8, 0.93, 0.98, 1], np.float32)
# The bare model takes part at these powers, or correctors would win just by making it more confident.
_POWERS = np.array([0.5, 1, 2, 4], np.float32)
_GAIN, _LEARNING_RATE, _DISCOUNT = 0.5, 0.2, 0.995


def as_probabilities(values: jax.Array) -> jax.Array:
    """Scales the positive parts to a sum of 1. None is quite 0, so all have a logarithm."""
    values = jnp.maximum(values, 1e-37)
    return jnp.maximum(values / values.sum(-1, keepdims=True), 1e-37)


class Correctors(NamedTuple):
    """S widths × K rates, at the start of a step of the stream. The step's own samples are `later`."""

    points: Array  # [W,D], whitened, oldest first.
    heights: Array  # [S,W,K,c], of their bumps, as they have faded by now.
    losses: Array  # The discounted squared errors of the bare model's powers, and then of the correctors.
    spread: Array

    @classmethod
    def empty(cls, dimension: int, classes: int, spread: Array) -> "Correctors":
        widths, rates = len(_SHARPNESSES), len(_DECAYS)
        shapes = (_WINDOW, dimension), (widths, _WINDOW, rates, classes), len(_POWERS) + widths * rates
        return cls._make([*(jnp.zeros(shape, jnp.float32) for shape in shapes), spread])

    def _bumps(self, z: jax.Array, points: Array) -> jax.Array:
        return jnp.exp(
            -jnp.minimum(_SHARPNESSES[:, None, None] * squared_distances(z, points) / self.spread, 30)
        )

    def _sums(self, z: jax.Array, points: Array, heights: Array) -> jax.Array:
        """`[S,B,K,c]`."""
        sums = matmul(self._bumps(z, points), heights.reshape(*heights.shape[:2], -1))
        return sums.reshape(*sums.shape[:2], *heights.shape[2:])

    def _residuals(self, later: jax.Array, errors: jax.Array) -> jax.Array:
        """`[S,P,K,c]`: what each corrector leaves of each error. The recursion is a triangular system."""
        places = np.arange(len(later))
        ages = places[:, None] - places - 1
        left = errors[:, None] - self._sums(later, self.points, self.heights) * _faded(places)
        effects = (
            _GAIN
            * self._bumps(later, later)[:, None]
            * np.float32((ages >= 0) * _DECAYS[:, None, None] ** abs(ages))
        )
        # One at a time: a batched solve waits for XLA's CPU threads, which deadlocks when two run at once.
        solved = jax.lax.map(
            lambda system: jax.scipy.linalg.solve_triangular(
                system[0], system[1], lower=True, unit_diagonal=True
            ),
            [jax.lax.collapse(a, 0, 2) for a in (effects, left.swapaxes(1, 2))],
        )
        return solved.reshape(*effects.shape[:3], -1).swapaxes(1, 2)

    def _advanced(self, later: jax.Array, residuals: jax.Array, count: Any) -> tuple[jax.Array, jax.Array]:
        """All the points and heights, after `count` of the later samples."""
        ages = count - 1 - np.arange(len(later))
        new = _GAIN * residuals * _faded(abs(ages)) * (ages >= 0)[:, None, None]
        return jnp.concatenate([self.points, later]), jnp.concatenate([self.heights * _faded(count), new], 1)

    def _mix(self, p: jax.Array, corrections: jax.Array) -> tuple[jax.Array, jax.Array]:
        corrected = (p + corrections.swapaxes(1, 2)).reshape(-1, *p.shape)
        opinions = as_probabilities(jnp.concatenate([p ** _POWERS[:, None, None], corrected]))
        return (jax.nn.softmax(-_LEARNING_RATE * self.losses)[:, None, None] * opinions).sum(0), opinions

    def predict(
        self, p: jax.Array, z: jax.Array, later: jax.Array, errors: jax.Array, count: Any
    ) -> jax.Array:
        """The probabilities `p` of the queries `z`, corrected after `count` of the later samples."""
        return self._mix(p, self._sums(z, *self._advanced(later, self._residuals(later, errors), count)))[0]

    def step(
        self, p: jax.Array, later: jax.Array, errors: jax.Array, targets: jax.Array
    ) -> tuple[jax.Array, "Correctors"]:
        """Each later sample's `p`, corrected by those before it, and the correctors after them all."""
        residuals = self._residuals(later, errors)
        p, opinions = self._mix(p, errors[:, None] - residuals)
        discounts = _DISCOUNT ** np.arange(len(later), -1, -1, dtype=np.float32)
        losses = discounts[0] * self.losses + (((opinions - targets) ** 2).sum(2) * discounts[1:]).sum(1)
        points, heights = self._advanced(later, residuals, len(later))
        return p, Correctors(points[-_WINDOW:], heights[:, -_WINDOW:], losses, self.spread)


def _faded(ages: Any) -> Any:
    """`[...,K,1]`, for samples of these ages."""
    return (_DECAYS ** jnp.asarray(ages, jnp.float32)[..., None])[..., None]
