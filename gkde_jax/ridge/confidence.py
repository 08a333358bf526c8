"""From the regression's class scores to probabilities, and to a measure of how familiar a sample is."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from continual_jax.numerics import Array
from continual_jax.numerics.linalg import cholesky, dot_products, whiten

#: Scores estimate probabilities, so their logarithm is the natural logit. Below about one over this they are
#: noise, and may be negative, so a softplus takes over.
SLOPE = 10.0
# Past the reach, the scores' weight falls as this power of the distance.
_FALL = 8
# The relative distance's weight in the familiarity, beside the regression's score. 0.5 did about as well.
_RELATIVE = 0.25


class Confidence(NamedTuple):
    """Its arrays are scalars."""

    temperature: Any
    #: The share of labels that are as good as random, which caps the confidence.
    doubt: Any
    #: The distance from the nearest anchor at which the scores have half their weight.
    reach: Any
    #: Where the softplus bends. Far above the scores, it leaves their logits linear.
    knee: Any = 0.0

    def probabilities(self, scores: jax.Array, known: Array) -> jax.Array:
        """`[B,c]`, from scores of about unit length. Only the `known` columns get any."""
        sure, unsure = (
            jax.nn.softmax(jnp.where(known, logits, -1e30))
            # The doubt is spread almost evenly, but keeps the unlikely classes in order.
            for logits in (self.temperature * link(scores, self.knee), scores / SLOPE)
        )
        # Fused with `logits`, this fails to compile on a GPU (JAX 0.11).
        return jax.lax.optimization_barrier((1 - self.doubt) * sure + self.doubt * unsure)

    def logits(self, p: jax.Array, nearest: jax.Array, priors: Array) -> jax.Array:
        """Those of `p` near the data, and those of the `priors` far from it. `nearest` is `[B,1]`."""
        # The priors come in later than the scores fade, or they would overrule a rare class at its edge.
        trust, nearness = (1 / (1 + (nearest / self.reach / k).clip(0, 1e4) ** _FALL) for k in (1, 2))
        return trust * jnp.log(jnp.maximum(p, 1e-37)) + (1 - nearness) * jnp.log(jnp.maximum(priors, 1e-37))

    def remoteness(self, nearest: jax.Array) -> jax.Array:
        """0 within the reach. It orders the samples that are too far for any kernel to tell apart."""
        return jnp.log(jnp.maximum(nearest / self.reach, 1))


def link(scores: jax.Array, knee: Any = 0.0) -> jax.Array:
    """The logits at a temperature of 1: the log of a softplus."""
    t = SLOPE * scores - knee
    # Below -6 it is t itself to within 0.002, and the exponential would soon lose its digits beside 1.
    return jnp.log(jnp.log(1 + jnp.exp(t.clip(-6, 30)))) + jnp.minimum(t + 6, 0)


class Discriminants(NamedTuple):
    """For the relative Mahalanobis distance (Ren et al., 2021), in the whitened space.

    With v the variance within classes and B the means' covariance, one Gaussian for all data gives the
    squared distance `|z|² - zᵀ B (B + v)⁻¹ z`. Less `|z - mean|²`, only the span of the means is left.
    """

    means: Any  # [c,D]
    #: `[r,D]`, a root of `B (B + v)⁻¹`.
    axes: Any
    #: The relative distance at a typical class's mean, roughly.
    unit: Any

    @classmethod
    def fit(cls, means: jax.Array, count: Array, variance: Array) -> "Discriminants":
        """All but `count` of the `means` are zeros."""
        unit = (means**2).sum() / count + variance
        root = jnp.linalg.qr(means / (count * unit) ** 0.5, mode="r")
        gram = dot_products(root, root) + jnp.maximum(variance / unit, 1e-5) * jnp.eye(len(root), dtype="f")
        return cls(means, whiten(root.T, cholesky(gram)).T, unit)

    def parts(self, z: jax.Array, known: Array) -> tuple[jax.Array, jax.Array]:
        """What each class's mean takes off `|z|²`, `[B,c]`, and what the one Gaussian does, `[B]`."""
        by_class = 2 * dot_products(z, self.means) - (self.means**2).sum(1)
        return jnp.where(known, by_class, -jnp.inf), (dot_products(z, self.axes) ** 2).sum(1)

    def familiarity(self, scores: jax.Array, by_class: jax.Array, overall: jax.Array) -> jax.Array:
        """`[B]`. The best score falls between classes and away from all, and the rest past a class's mean."""
        return scores.max(1) + _RELATIVE * ((by_class.max(1) - overall) / self.unit).clip(-4, 1)
