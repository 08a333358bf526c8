"""Default ODDL: the expansion loop as one compiled function, feeding default GKDE's summary.

Nothing is trained by gradient, and no sample is thrown away: one that leaves the memory is folded into the
component that explains it best.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.method import Info, Method, Parts
from continual_jax.numerics import Array
from continual_jax.numerics.batching import BLOCK, capacity, copied, in_blocks
from continual_jax.numerics.moments import Groups, Ranges, first_match
from continual_jax.numerics.stacks import set_slot
from gkde_jax import PoolConfig
from gkde_jax.ridge import format_1, summary
from gkde_jax.ridge.predictor import RidgePredictor, fit_predictor
from oddl_jax.config import ExpansionConfig, ODDLConfig
from oddl_jax.expansion import decide, step_keys, warn_if_refused
from oddl_jax.memory import Memory, append, empty_memory, remove, room
from oddl_jax.paper import PaperODDL, format_1_memory
from oddl_jax.prototypes import assess


class Router(NamedTuple):
    """Decides when to grow, and which component each sample belongs to."""

    memory: Memory
    #: They count samples, whatever their weights.
    prototypes: Groups
    ranges: Ranges
    #: Samples that have left the memory, with their owners. They join the summary `buffer_size` at a time.
    retired: Memory
    samples_seen: Any
    #: Whether `max_components` has stopped an expansion.
    refused: Any


class ODDLState(NamedTuple):
    router: Router
    summary: summary.Summary


class ODDL(Method[ODDLState]):
    """Task-free learning. Samples are taken in rounds of a fixed size, however the updates cut the stream.

    `update` works under `jit` and `scan`. Its `num_classes` counts a class once for each component with it.
    """

    name = "oddl"
    config_type = ODDLConfig
    paper = PaperODDL
    task_free = True
    weighted = True
    saved_predictor = RidgePredictor

    def init(self, dimension: int, num_classes: int) -> ODDLState:
        config, slots = self.config, capacity(num_classes)
        sizes = config.memory_size, config.buffer_size + BLOCK + config.memory_size
        memory, retired = (empty_memory(size, dimension, weighted=True) for size in sizes)
        router = Router(
            memory, Groups.empty(slots, dimension), Ranges.empty(dimension), retired, np.int32(0), np.False_
        )
        return ODDLState(router, summary.empty_summary(config.pool, dimension, slots, config.buffer_size))

    def update(
        self, state: ODDLState, x: Array, y: Array, weights: Array | None = None
    ) -> tuple[ODDLState, Info]:
        (router, pool), tests = copied(state), []
        for block in in_blocks(x, y, weights):
            router, info = self._route(router, False, *block)
            router, pool = self._absorb(router, pool, self.config.buffer_size, summary.LEAST_TO_MERGE)
            tests.append(info)
        return ODDLState(router, pool), {name: [info[name] for info in tests] for name in tests[0]}

    def _route(self, router: Router, last: bool, *block: Array) -> tuple[Router, Info]:
        scalars = jax.device_put((np.int32(self.config.seed), np.bool(last)))
        return _route(self.config.expansion, router, *scalars, *block)

    def _absorb(self, router: Router, pool: summary.Summary, *least: int) -> ODDLState:
        counts = jax.device_put(np.array(least, np.int32))
        retired, pool = _absorb(self.config.pool, self.config.buffer_size, router.retired, pool, counts)
        return ODDLState(router._replace(retired=retired), pool)

    def learn(self, state: ODDLState, *batch: Array) -> tuple[ODDLState, Info]:
        """`update`, repeated with more room if the components had more classes than there were slots."""
        new, info = self.update(state, *batch)
        groups, refused = jax.device_get((new.router.prototypes.size, new.router.refused))
        if groups > len(state.router.prototypes.mass):
            return self.learn(self._roomier(state), *batch)
        warn_if_refused(refused)
        return new, info

    def _roomier(self, state: ODDLState) -> ODDLState:
        slots, dimension = state.router.prototypes.means.shape
        return self.grow(state, dimension, slots + 1)

    def _ended(self, state: ODDLState) -> ODDLState:
        """The state as if the stream ended here, so that the newest samples count too."""
        (router, pool), (slots, dimension) = copied(state), state.router.prototypes.means.shape
        padding = np.zeros(BLOCK, np.float32)
        nothing = jax.device_put((np.zeros((BLOCK, dimension), np.float32), np.int32(padding), padding))
        ended = self._absorb(self._route(router, True, *nothing)[0], pool, 1, 1)
        before, after = jax.device_get((state.router.prototypes.size, ended.summary.groups.size))
        if before > slots:
            raise ValueError(f"the components have more than {slots} classes in all: give init more")
        return ended if after <= slots else self._ended(self._roomier(state))

    def without_samples(self, state: ODDLState) -> ODDLState:
        return _with_summary_means(self._ended(state))

    def predictor(self, state: ODDLState) -> RidgePredictor:
        return fit_predictor(self._ended(state).summary, self.config.pool)

    def can_wait(self, waiting: int, y: np.ndarray) -> bool:
        return waiting < summary.MOST_WAITING

    def holds_raw_samples(self, state: ODDLState) -> bool:
        waiting = state.router.memory.size or state.router.retired.size
        return bool(waiting) or summary.reveals_samples(state.summary)

    def from_format_1(self, parts: Parts) -> Parts:
        memory, samples_seen = format_1_memory(parts)
        saved, size = parts["prototypes"], int(memory.size)
        groups = Groups._make([*saved["groups"].T, np.float32(saved["counts"]), saved["means"], 0])
        scale = Ranges(parts["pool"]["low"], parts["pool"]["high"]).including(memory.x, memory.used).scale
        columns = memory.x, assess(jax.device_put(groups), memory, scale)[1], memory.y
        rows = zip(*(np.asarray(column)[:size] for column in columns), strict=True)
        pool, predictor = format_1.migrate(
            parts, "component", self.config.pool, rows, self.config.buffer_size
        )
        router = self.init(memory.x.shape[1], int(pool.groups.size)).router
        router = router._replace(ranges=pool.ranges, samples_seen=jnp.int32(samples_seen))
        return self.parts(_with_summary_means(ODDLState(router, pool))) | {"predictor": predictor}


def _with_summary_means(state: ODDLState) -> ODDLState:
    """Takes the prototypes from the summary. Any difference between the two could give a sample away."""
    slots, groups = len(state.router.prototypes.mass), jax.device_get(state.summary.groups)
    prototypes = jax.tree.map(lambda column: column[:slots] if column.ndim else column, groups)
    return state._replace(router=state.router._replace(prototypes=prototypes))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _route(
    config: ExpansionConfig, router: Router, seed: int, last: jax.Array, x: Any, y: Any, weights: Any
) -> tuple[Router, Info]:
    """Passes a block through the memory, with a test whenever it is full. The `last` block empties it."""
    size, places = (weights > 0).sum(dtype=jnp.int32), jnp.arange(config.memory_size)

    def step(carry: tuple) -> tuple:
        (memory, prototypes, ranges, retired, seen, refused), start, info, number, _ = carry
        free = room(memory, seen, config.round_size)
        count, full, rows = jnp.minimum(free, size - start), free <= size - start, start + places
        new = Memory(x[rows], y[rows], None, weights[rows], jnp.zeros_like(memory.y))
        memory, ranges = append(memory, new, places < count), ranges.including(new.x, places < count)

        assessment, owners = assess(prototypes, memory, ranges.scale)
        components = prototypes.num_owners
        decision = decide(
            config, assessment, memory, components, components, step_keys(seed, seen + count)[1]
        )
        # Only the samples that are new found a component. The rest go back to where they belong.
        owners = jnp.where(full & decision.expand & (assessment.diversity > 0), components, owners)
        leaving = jnp.where(full, decision.leaving, last & memory.used)
        found = prototypes.locate(owners, memory.y, leaving)
        prototypes = prototypes.add(found, memory.x, owners, memory.y, leaving.astype(jnp.float32))[0]
        retired = append(retired, memory._replace(owners=owners), leaving)

        refused |= full & decision.refused
        router = Router(remove(memory, leaving), prototypes, ranges, retired, seen + count, refused)
        estimate = jnp.where(full & (components > 0), assessment.discrepancies[0], jnp.nan)
        row = {
            "samples": seen + count,
            "discrepancy": estimate,
            "components": jnp.where(full, prototypes.num_owners, jnp.nan),
        }
        return router, start + count, set_slot(info, number, row), number + 1, start + count < size

    gaps = jnp.full(len(y) // config.round_size + 2, jnp.nan, jnp.float32)
    info = {"samples": jnp.zeros(len(gaps), jnp.int32), "discrepancy": gaps, "components": gaps}
    return jax.lax.while_loop(lambda carry: carry[4], step, (router, jnp.int32(0), info, 0, True))[:3:2]


def _locate_or_shelter(groups: Groups, owners: jax.Array, labels: jax.Array, real: jax.Array) -> jax.Array:
    """A sample alone in a new group would be its own anchor, so it joins its class in another component."""
    slots, found = len(groups.mass), groups.locate(owners, labels, real)
    lone = (found >= slots) & (jax.ops.segment_sum(real.astype(int), found, slots + len(real))[found] == 1)
    choices = jnp.concatenate([groups.mass > 0, real & ~lone, real])
    home = first_match(labels, jnp.concatenate([groups.labels, labels, labels]), choices)
    return jnp.where(lone, jnp.concatenate([jnp.arange(slots, dtype=jnp.int32), found, found])[home], found)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=(2, 3))
def _absorb(
    config: PoolConfig, size: int, retired: Memory, pool: summary.Summary, least: jax.Array
) -> tuple[Memory, summary.Summary]:
    """While `least[0]` samples have retired, adds `size` of them. `least[1]` is `summary.merge`'s."""

    def step(carry: tuple) -> tuple:
        retired, pool, _ = carry
        x, y, _, weights, owners = jax.tree.map(lambda column: column[:size], retired.columns)
        pool = summary.add(pool, _locate_or_shelter, x, owners, y, weights)
        pool, _ = summary.merge(pool, config, least[1])
        rest = jax.tree.map(
            lambda column: jnp.concatenate([column[size:], jnp.zeros_like(column[:size])]), retired.columns
        )
        return rest._replace(size=jnp.maximum(retired.size - size, 0)), pool, False

    # At the end of a stream the waiting samples must be merged, even if none has retired since.
    return jax.lax.while_loop(
        lambda carry: (carry[0].size >= least[0]) | carry[2], step, (retired, pool, least[1] == 1)
    )[:2]
