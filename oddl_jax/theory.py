"""The risk bounds of the ODDL paper's section 3, for the zero-one loss.

The paper's hypothesis space is every classifier of an architecture. Here it is a finite set, given by its
predictions. Suprema and ideal classifiers are taken within that set, so the discrepancy and the complexity
are estimates from below, and the combined error is an estimate too. The risks are plain sample means. If the
set holds the model, each bound still holds exactly on the given samples, without its `slack`.
"""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from continual_jax.numerics import Array
from oddl_jax.expansion import discrepancy, zero_one

# The complexity's standard error is then about 1 / (4 sqrt(m)) at most, a small part of the slack.
_SIGN_DRAWS = 64


class Domain(NamedTuple):
    """Samples of one distribution: each hypothesis's `predictions` `[H,N]`, and `labels` and a `mask` `[N]`.

    The mask is true for the samples that count. A stack of domains has one more leading axis on each field.
    """

    predictions: Array
    labels: Array
    mask: Array


class Bound(NamedTuple):
    """The terms on the right of Eq. 3 and 4, in which `discrepancy + slack` is the right side of Eq. 2."""

    source_risk: jax.Array
    discrepancy: jax.Array
    slack: jax.Array
    combined_error: jax.Array

    @property
    def empirical(self) -> jax.Array:
        """The bound on the risk over the given samples."""
        return self.source_risk + self.discrepancy + self.combined_error

    @property
    def total(self) -> jax.Array:
        """The bound on the risk over the distribution."""
        return self.empirical + self.slack


def risk(predictions: ArrayLike, reference: ArrayLike, mask: ArrayLike | None = None) -> jax.Array:
    """Definition 4: the share of `[...,N]` predictions that differ from the labels, or from another's.

    Example:
      >>> float(risk(jnp.array([0, 1, 1, 2]), jnp.array([0, 1, 2, 2])))
      0.25
    """
    predictions, reference, mask = jnp.broadcast_arrays(
        predictions, reference, True if mask is None else mask
    )
    return zero_one(predictions, reference).mean(-1, where=mask)


def _pairs(domain: Domain) -> tuple[jax.Array, jax.Array]:
    chex.assert_equal_shape([domain.predictions[0], domain.labels, domain.mask])
    predictions = jnp.asarray(domain.predictions)
    return predictions[:, None], predictions[None]


def empirical_discrepancy(source: Domain, target: Domain) -> jax.Array:
    """Eq. 1 on samples: the largest estimate of Eq. 17 over all pairs of hypotheses."""
    on_source, on_target = source.mask[None, None], target.mask[None, None]
    return discrepancy(
        _pairs(source), _pairs(target), source_weights=on_source, target_weights=on_target
    ).max()


def rademacher_complexity(
    values: ArrayLike, mask: Array, key: jax.Array, draws: int = _SIGN_DRAWS
) -> jax.Array:
    """`E_σ max_f |2/m Σ_i σ_i f(x_i)|` for functions with `values` `[F,N]`, from random sign vectors."""
    signs = jax.random.rademacher(key, (draws, len(mask)), jnp.float32) * mask[None]
    # Under explicit mesh axes, a sum over sharded samples must say where its result goes.
    whole = jax.sharding.PartitionSpec() if jax.sharding.get_abstract_mesh().explicit_axes else None
    sums = jnp.einsum(
        "sn,fn->sf", signs, jnp.asarray(values, jnp.float32), precision="highest", out_sharding=whole
    )
    return 2 * jnp.abs(sums).max(1).mean() / mask.sum()


def sampling_slack(domain: Domain, key: jax.Array, delta: float = 0.05) -> jax.Array:
    """One domain's share of Eq. 2's other terms, `4 Re + 3 sqrt(log(4 / δ) / 2m)`, with q = M = 1.

    Class numbers have no size, so the complexity is that of the losses between pairs of hypotheses.
    """
    losses = jax.lax.collapse(zero_one(*_pairs(domain)), 0, 2)
    confidence = jnp.sqrt(jnp.log(4 / delta) / (2 * domain.mask.sum()))
    return 4 * rademacher_complexity(losses, domain.mask, key) + 3 * confidence


@jax.jit
def risk_bound(
    model: ArrayLike, source: Domain, target: Domain, key: jax.Array, delta: float = 0.05
) -> Bound:
    """Bounds the risk on `target` of hypothesis number `model`, whose memory is `source`.

    This is Theorem 1 if the target is the samples visited so far, and Theorem 2 if it is a test domain.
    `Bound.total` holds with probability `1 - delta`.
    """
    on_source, on_target = jnp.asarray(source.predictions), jnp.asarray(target.predictions)
    target_risks = risk(on_target, target.labels, target.mask)
    # The theorems hold for each of the hypotheses that tie on the memory, so take the best on the target.
    source_ideal = jnp.lexsort((target_risks, risk(on_source, source.labels, source.mask)))[0]
    ideals_apart = risk(on_target[target_risks.argmin()], on_target[source_ideal], target.mask)
    return Bound(
        source_risk=risk(on_source[model], on_source[source_ideal], source.mask),
        discrepancy=empirical_discrepancy(source, target),
        slack=sampling_slack(source, key, delta) + sampling_slack(target, key, delta),
        combined_error=ideals_apart + target_risks.min(),
    )


@jax.jit
def mixture_bounds(sources: Domain, targets: Domain, key: jax.Array, delta: float = 0.05) -> Bound:
    """`[J,K]` bounds, for a stack of J targets under each of K components.

    Component k is hypothesis k, and `sources[k]` is the memory that it was frozen with. With one component,
    the sum over targets is Lemma 1.
    """
    each_component = jax.vmap(functools.partial(risk_bound, key=key, delta=delta), (0, 0, None))
    return jax.lax.map(lambda target: each_component(jnp.arange(len(sources.mask)), sources, target), targets)


def ideal_routing(bounds: Array) -> jax.Array:
    """Eq. 7: each target's least bound. Its mean over batches is Theorem 3, and its sum on tests Lemma 2."""
    return jnp.min(bounds, 1)


def real_routing(values: Array, log_likelihoods: Array) -> jax.Array:
    """Eq. 9, 10: each target's entry of `values` `[J,K]` under its likeliest component. The sum is Eq. 11."""
    chex.assert_equal_shape([values, log_likelihoods])
    return jnp.take_along_axis(values, jnp.argmax(log_likelihoods, 1, keepdims=True), 1)[:, 0]


def routing_excess(bounds: Array, log_likelihoods: Array) -> jax.Array:
    """What real routing adds to each target's bound: Eq. 11 less Eq. 8. It is never negative."""
    return real_routing(bounds, log_likelihoods) - ideal_routing(bounds)
