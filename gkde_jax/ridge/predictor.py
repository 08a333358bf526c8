"""The default's predictor."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.devices import replicate, shard
from continual_jax.numerics import Array
from continual_jax.numerics.batching import map_rows
from continual_jax.numerics.linalg import matmul, squared_distances, unit_rows
from continual_jax.predictor import Predictor
from continual_jax.scores import Scores
from gkde_jax.ridge.confidence import Confidence, Discriminants
from gkde_jax.ridge.correctors import Correctors, as_probabilities
from gkde_jax.ridge.regression import kernel, stretch
from gkde_jax.ridge.spheres import Spheres

# A plain KDE needs a narrower kernel than the regression does. This is the power that it is raised to.
_KDE_POWER = 4
# Whitened features are cut here, so that a wild one's square stays finite.
_FAR = 1e12


def plain_density(kernels: jax.Array, shares: Array) -> jax.Array:
    """`[B,1]`, from each anchor's kernel over the nearest one's, `[B,M]`, and their shares."""
    return (kernels**_KDE_POWER * shares).sum(1, keepdims=True)


class Pending(NamedTuple):
    """The current step of samples. Those that have no weights yet count by their share of a KDE (Eq. 8)."""

    x: Array  # [P,D]
    columns: Array  # [P], their classes', and -1 for padding.
    shares: Array  # [P], on the scale of the anchors' shares. 0 for one that is an anchor already.
    errors: Array  # [P,c], of the probabilities that such a one was given.


class RidgePredictor(Predictor):
    """Its kernel is `exp(-sharpness × stretch(squared distance))`, once samples are whitened."""

    centre: Array  # [D]
    whitening: Array  # [D,D]
    anchors: Array  # [M,D], whitened.
    norms: Array  # [M], the anchors' squared lengths.
    shares: Array  # [M], of all the samples.
    weights: Array  # [M,c]
    boost: Array  # [c], which favours rare classes. 0 rules a column out.
    priors: Array  # [c]
    spheres: Spheres
    discriminants: Discriminants
    sharpness: Array
    laplace: Array
    columns: Any = None  # [C], each class number's column of `weights`, or -1.
    components: Any = None  # [K,k], each task's or component's class numbers, as in `Scores`.
    confidence: Any = None
    known_samples: Any = None  # The familiarity of left-out samples, sorted.
    pending: Pending | None = None
    correctors: Correctors | None = None

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> "RidgePredictor":
        kinds = {"spheres": Spheres, "confidence": Confidence, "discriminants": Discriminants}
        kinds |= {"pending": Pending, "correctors": Correctors}
        return cls(**saved | {name: kind(**saved[name]) for name, kind in kinds.items() if name in saved})

    def logits(self, x: Array) -> jax.Array:
        return self.logits_and_familiarity(x)[0]

    def logits_and_familiarity(self, x: Array) -> tuple[jax.Array, jax.Array]:
        values = self._evaluate(x)
        return jnp.where(self.columns >= 0, values[:, self.columns], -jnp.inf), values[:, -1]

    def scores(self, x: np.ndarray) -> Scores:
        # Small batches share one shape, and so one compilation and the very same rounding.
        values, columns = map_rows(self._on_devices, x, smallest=16), np.asarray(self.columns)
        logits = np.where(columns >= 0, values[:, columns], -np.inf)
        return Scores.from_logits(logits, np.asarray(self.components), values[:, -1])

    def least_familiarity(self, rate: float) -> float:
        return float(np.quantile(self.known_samples, rate))

    def embed(self, x: np.ndarray) -> np.ndarray:
        return map_rows(self.whiten, x)

    @functools.cached_property
    def _on_devices(self) -> Any:
        """`_evaluate`, with the anchors divided among the devices, and no array that each task reshapes."""
        fixed = self.replace(columns=None, components=None, known_samples=None)
        if jax.local_device_count() > 1:
            divided = {name: getattr(self, name) for name in ("anchors", "norms", "shares", "weights")}
            fixed = replicate(fixed.replace(**dict.fromkeys(divided)), local=True)
            fixed = fixed.replace(**shard(divided, local=True))
        return functools.partial(_evaluate, fixed)

    def whiten(self, x: Array) -> jax.Array:
        # With the samples as columns, the model's matrices are read in place and not repacked at each call.
        return matmul(self.whitening, jax.lax.optimization_barrier((x - self.centre).T)).clip(-_FAR, _FAR).T

    def distances(self, z: jax.Array, excess: Array | float = 0) -> jax.Array:
        """`[B,M]`, to the anchors, with some `excess` taken off the samples' squared lengths."""
        products = jax.lax.optimization_barrier(matmul(self.anchors, jax.lax.optimization_barrier(z.T)))
        return stretch(self.norms - 2 * products.T + ((z * z).sum(1, keepdims=True) - excess), self.laplace)

    def class_scores(self, x: Array, sums: jax.Array, boost: Array) -> jax.Array:
        """By column, from weighted kernel sums on any scale. Their size says little about the class."""
        return unit_rows(sums * boost) + self.spheres.weight * self.spheres.log_likelihoods(x)

    def probabilities(self, x: Array, sums: jax.Array, boost: Array) -> jax.Array:
        return self.confidence.probabilities(self.class_scores(x, sums, boost), boost > 0)

    def with_pending(
        self, p: jax.Array, density: jax.Array, excess: jax.Array, targets: jax.Array
    ) -> jax.Array:
        """Mixes the pending samples into the probabilities `p`.

        Args:
          p: `[B,c]`.
          density: the anchors' `plain_density`.
          excess: `[B,P]`, each pending sample's distance less the nearest anchor's, or infinity.
          targets: `[P,c]`, their shares by class.
        """
        votes = matmul(jnp.exp(-(_KDE_POWER * self.sharpness * excess).clip(-40, 80)), targets)
        return as_probabilities(p * density + votes)

    def _evaluate(self, x: Array) -> jax.Array:
        """`[B,c+1]`: the logits by column, and then the familiarity."""
        count, pending = len(x), self.pending
        x = jnp.concatenate([x, pending.x]) if pending else x
        z = self.whiten(x)
        # Only the correctors need to know what the pending samples get.
        rows = slice(None if self.correctors else count)
        distances = self.distances(z[rows])
        nearest = distances.min(1, keepdims=True)
        kernels = kernel(distances - nearest, self.sharpness)
        sums = matmul(kernels, self.weights)
        p, nearest = self.probabilities(x[rows], sums, self.boost), nearest[:count]
        absolute = sums[:count] * kernel(jnp.maximum(nearest, 0), self.sharpness)
        familiar = self.discriminants.familiarity(
            absolute, *self.discriminants.parts(z[:count], self.boost > 0)
        )
        if pending:
            bare, targets = p[count:], jax.nn.one_hot(pending.columns, len(self.boost))
            to_pending = stretch(squared_distances(z[:count], z[count:]), self.laplace)
            density = plain_density(kernels[:count], self.shares)
            p = self.with_pending(p[:count], density, to_pending - nearest, targets * pending.shares[:, None])
            if self.correctors:
                errors = jnp.where(pending.shares[:, None] > 0, targets - bare, pending.errors)
                p = self.correctors.predict(p, z[:count], z[count:], errors, (pending.columns >= 0).sum())
            nearest = jnp.minimum(nearest, jnp.where(pending.columns >= 0, to_pending, 1e30).min(1)[:, None])
        logits = jnp.where(self.boost > 0, self.confidence.logits(p, nearest, self.priors), -jnp.inf)
        return jnp.c_[logits, familiar - self.confidence.remoteness(nearest[:, 0])]


_evaluate = jax.jit(RidgePredictor._evaluate)
