"""Default ODDL's loop over the memory, as one compiled function: when to grow, and whose each sample is."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.compiling import quick_jit
from continual_jax.method import Info
from continual_jax.numerics.moments import Groups, Ranges
from continual_jax.numerics.stacks import set_slot
from oddl_jax import drift as drifts
from oddl_jax.config import ExpansionConfig
from oddl_jax.events import CHANGED, NEW, RETURNED, EventLog
from oddl_jax.expansion import decide, step_keys
from oddl_jax.memory import Memory, append, empty_memory, remove, room
from oddl_jax.prototypes import assess, compare, explain


class Router(NamedTuple):
    memory: Memory
    #: They count samples, whatever their weights.
    prototypes: Groups
    ranges: Ranges
    drift: drifts.Drift
    #: Samples that have left the memory, with their owners. They join the summary `buffer_size` at a time.
    retired: Memory
    events: EventLog
    samples_seen: Any
    #: Whether `max_components` has stopped an expansion.
    refused: Any


def empty_router(dimension: int, slots: int, memory_size: int, most_retired: int) -> Router:
    memory, retired = (empty_memory(size, dimension, owned=True) for size in (memory_size, most_retired))
    statistics = Groups.empty(slots, dimension), Ranges.empty(dimension), drifts.Drift.empty(slots)
    return Router(memory, *statistics, retired, EventLog.empty(), np.int32(0), np.False_)


@functools.partial(quick_jit, static_argnums=0, donate_argnums=1)
def route(
    config: ExpansionConfig, router: Router, seed: int, last: jax.Array, x: Any, y: Any, weights: Any
) -> tuple[Router, Info]:
    """Passes a block through the memory, with a test whenever it is full. The `last` block empties it."""
    size, places = (weights > 0).sum(dtype=jnp.int32), jnp.arange(config.memory_size)

    def step(carry: tuple) -> tuple:
        router, start, info, number, _ = carry
        free, rows = room(router.memory, router.samples_seen, config.round_size), start + places
        count, full = jnp.minimum(free, size - start), free <= size - start
        new = jax.tree.map(jnp.zeros_like, router.memory)._replace(
            x=x[rows], y=y[rows], weights=weights[rows]
        )
        memory, seen = append(router.memory, new, places < count), router.samples_seen + count
        router, estimate = _test(config, router._replace(memory=memory, samples_seen=seen), seed, full, last)
        components = jnp.where(full, router.prototypes.num_owners, jnp.nan)
        row = {"samples": seen, "discrepancy": estimate, "components": components}
        return router, start + count, set_slot(info, number, row), number + 1, start + count < size

    gaps = jnp.full(len(y) // config.round_size + 2, jnp.nan, jnp.float32)
    info = {"samples": jnp.zeros(len(gaps), jnp.int32), "discrepancy": gaps, "components": gaps}
    return jax.lax.while_loop(lambda carry: carry[4], step, (router, jnp.int32(0), info, 0, True))[:3:2]


def _test(
    config: ExpansionConfig, router: Router, seed: int, full: Any, last: Any
) -> tuple[Router, jax.Array]:
    """Tests a `full` memory, and returns the discrepancy too. Otherwise only the `last` call acts."""
    memory, prototypes, ranges, drift, retired, events, position, refused = router
    # The summary tames wild values for itself, so it gets the samples as they came.
    x = jnp.where(memory.used[:, None], memory.x, memory.x[0])
    tame = memory._replace(x=x.clip(*ranges.fences(x, memory.used.astype(jnp.float32), position)))
    ranges = ranges.including(tame.x, memory.used & (full | last))
    active, components, seen = (
        drift.active(prototypes),
        prototypes.num_owners,
        compare(prototypes, tame, ranges.scale),
    )
    assessment, owners = assess(prototypes, active, tame, seen)
    decision = decide(config, assessment, memory, components, components, step_keys(seed, position)[1])
    expand = full & decision.expand

    ballot = drifts.vote(prototypes, active, tame, seen)
    most, changed = drifts.has_changed(drift, prototypes, tame, ballot)
    leaving = jnp.where(full, decision.leaving, last & memory.used)
    counted = drifts.count(drift, ballot, seen.same, leaving, position)
    # Only the samples that are new found a component. The rest go back to where they belong.
    grown = jnp.where(expand & (assessment.diversity > 0), components, owners)
    usual = counted, grown, leaving, expand & (components > 0), jnp.int32(NEW), assessment.discrepancies[0]

    def switch() -> tuple:
        new, returned, after, estimate = drifts.switch(drift, prototypes, tame, seen, ballot, most, position)
        known, homes = explain(prototypes, new.active(prototypes), seen)
        founding = ~returned & ((ballot.votes > 0) | jnp.isneginf(known))
        homes = jnp.where(founding, components, jnp.where(jnp.isneginf(known), owners, homes))
        result = (
            new,
            jnp.where(after, homes, owners),
            memory.used,
            True,
            jnp.int32(jnp.where(returned, RETURNED, CHANGED)),
            estimate,
        )
        allowed = returned | (components < config.max_components)
        return jax.tree.map(functools.partial(jnp.where, allowed), result, usual)

    drift, owners, leaving, happened, kind, estimate = jax.lax.cond(full & changed, switch, lambda: usual)
    found = prototypes.locate(owners, jnp.asarray(memory.y), leaving)
    prototypes = prototypes.add(found, tame.x, owners, memory.y, leaving.astype(jnp.float32))[0]
    retired = append(
        retired, memory._replace(owners=owners, disputed=(seen.same & drift.suspended).any(1)), leaving
    )
    events = events.add(happened, position, kind, estimate)
    refused |= full & (decision.refused | (changed & ~happened & (config.max_components > 1)))
    router = Router(remove(memory, leaving), prototypes, ranges, drift, retired, events, position, refused)
    return router, jnp.where(full & (components > 0), estimate, jnp.nan)
