"""The default's change test. It stands for each class of each component by a prototype, its mean."""

import math

import jax
import jax.numpy as jnp

from continual_jax.numerics.linalg import matmul, squared_distances
from continual_jax.numerics.moments import Groups
from oddl_jax.expansion import Assessment, discrepancy
from oddl_jax.memory import Memory

# A sample is new if the evaluator finds it three times as likely as any component does.
_MARGIN = math.log(3)
# The likelihood falls as this power of the squared distance, like a Student's t. It needs no bandwidth.
_TAIL = 3.0
# Added to squared distances, in units of the columns' ranges, so that a copy has a finite likelihood.
_FLOOR = 1e-4


def assess(prototypes: Groups, memory: Memory, scale: jax.Array) -> tuple[Assessment, jax.Array]:
    """Returns the assessment, and the component that explains each sample best, or else the newest.

    The two hypotheses in Eq. 17 are routers: the mixture's own, which never answers "new", and the one that
    may also pick the evaluator, which is the memory itself. Both go by the likelihood p(x, y).
    """
    owners, labels, counts, means, _ = prototypes
    used, origin = memory.used, memory.x[0]
    x, means = (memory.x - origin) * scale, (means - origin) * scale
    totals = jax.ops.segment_sum(counts, owners, len(counts))[owners]

    def log_joint(count: jax.Array, total: jax.Array, distance: jax.Array) -> jax.Array:
        distance *= count / (count + 1)  # A mean of n samples adds 1/n of the variance to the distance.
        return jnp.where(count > 0, jnp.log(count / total) - _TAIL * jnp.log(distance + _FLOOR), -jnp.inf)

    # Each side leaves the sample itself out, so a class seen once is as new to its owner as to anyone.
    known = log_joint((memory.y[:, None] == labels) * counts, totals, squared_distances(x, means))
    mates = jnp.float32((memory.y[:, None] == memory.y) & used & ~jnp.eye(len(x), dtype=bool))
    count = mates.sum(1)
    centres = jax.lax.optimization_barrier(matmul(mates / jnp.maximum(count, 1)[:, None], x))
    fresh = log_joint(count, jnp.asarray(memory.size - 1), ((x - centres) ** 2).sum(1))
    new = fresh >= known.max(1) + _MARGIN

    # The source samples are the newest component's own. Those whose class it has seen once count as new.
    weights = jnp.where(owners == owners.max(), counts, 0)
    never = jnp.zeros_like
    source, target = (never(counts == 1), counts == 1), (never(new), new)
    estimate = discrepancy(source, target, source_weights=weights, target_weights=used)
    # A memory that is more familiar than those samples is no reason to grow.
    estimate *= new.mean(where=used) * weights.sum() > (weights == 1).sum()
    best = jnp.where(new, owners.max(), owners[known.argmax(1)])
    return Assessment(estimate[None], new.astype(jnp.float32)), best
