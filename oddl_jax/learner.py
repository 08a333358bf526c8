"""Default ODDL: a router that finds the changes in the stream, feeding default GKDE's summary.

Nothing is trained by gradient, and no sample is thrown away: one that leaves the memory is folded into the
component that explains it best.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.anytime import Batch, Refit, through
from continual_jax.compiling import quick_jit
from continual_jax.method import Info, Parts
from continual_jax.numerics import Array
from continual_jax.numerics.batching import BLOCK, bucket, copied, in_blocks, pad_rows
from continual_jax.numerics.moments import LABELS, Groups, Ranges, first_match
from gkde_jax import PoolConfig
from gkde_jax.ridge import format_1, summary
from gkde_jax.ridge.editing import Draft
from gkde_jax.ridge.fitting import Fit, fit
from gkde_jax.ridge.method import RidgeMethod
from gkde_jax.ridge.schedule import most_waiting
from oddl_jax.config import ODDLConfig
from oddl_jax.events import Event
from oddl_jax.expansion import warn_if_refused
from oddl_jax.memory import Memory, room
from oddl_jax.paper import PaperODDL, format_1_memory
from oddl_jax.prototypes import assess, compare
from oddl_jax.router import Router, empty_router, route

# After an event, refits come as they did when the stream was this long.
_RESTART = 64
# A correction that leaves under this share of a new meaning's samples undoes the change.
_LOST = 0.25


class _Ahead(NamedTuple):
    """The router, run on over the waiting samples. Counts are from the first of those."""

    router: Router
    routed: int
    next_test: int
    #: Where the stream began, and where its events were.
    changes: list[int]
    #: Whether the router has met more groups than it has slots.
    overflowed: bool
    #: The samples that a refit learns, and the router after them, so that they are routed only once.
    at_refit: tuple[int, Router] | None


class ODDLState(NamedTuple):
    router: Router
    summary: summary.Summary


class ODDL(RidgeMethod[ODDLState]):
    """Task-free learning. Samples are taken in rounds of a fixed size, however the updates cut the stream.

    `update` works under `jit` and `scan`. Its `num_classes` counts a class once for each component with it.
    """

    name = "oddl"
    config_type = ODDLConfig
    paper = PaperODDL
    task_free = True

    def init(self, dimension: int, num_classes: int) -> ODDLState:
        # A slot is cheap and a compilation is not, and components share classes.
        config, slots = self.config, 32 if num_classes <= 16 else bucket(num_classes * 5 // 4, 256)
        router = empty_router(
            dimension, slots, config.memory_size, config.buffer_size + BLOCK + config.memory_size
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
        return route(self.config.expansion, router, *scalars, *block)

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

    def merged(self, state: ODDLState) -> ODDLState:
        return _with_summary_means(self._ended(state))

    def fit(self, state: ODDLState) -> Fit:
        router, pool = self._ended(state)
        suspended = jax.device_get(router.drift.suspended)
        active = ~suspended[_slots_in(router.prototypes, pool.groups)] if suspended.any() else None
        return fit(pool, self.config.pool, active=active)

    def draft(self, state: ODDLState) -> Draft:
        return Draft.of(self._ended(state).summary)

    def draft_in_use(self, state: ODDLState) -> Draft:
        router, pool = self.merged(state)
        return Draft.of(pool).only(~np.asarray(router.drift.suspended)[: int(pool.groups.size)])

    def from_draft(self, draft: Draft, state: ODDLState) -> ODDLState:
        owners = np.unique(draft.owners, return_inverse=True)[1].clip(max=self.config.max_components - 1)
        draft = draft.but(owners=owners).joined(owners * LABELS + draft.labels)
        empty = self.init(len(draft.scatter), max(len(draft.mass), draft.labels.max() + 1))
        pool, old = draft.packed(empty.summary, self.config.pool), jax.device_get(self.merged(state).router)
        origins = pad_rows(draft.origins, len(empty.router.prototypes.mass), -1)
        drift = old.drift.for_slots(origins)
        if _has_lost_its_change(old, draft):
            drift = drift._replace(suspended=drift.suspended & ~drift.concepts[0])
        if drift.suspended[: len(draft.mass)].all():  # Otherwise nothing could answer.
            drift = empty.router.drift
        return _with_prototypes(old._replace(drift=drift), pool, len(origins))

    def events(self, state: ODDLState) -> list[Event]:
        return state.router.events.read()

    def due(self, waiting: int, y: np.ndarray) -> int:
        # Where the latest refit was is worked out when a prediction needs it. It is among the rest.
        older = waiting + len(y) - most_waiting(self.config.pool)
        return older if older >= BLOCK // 2 else 0

    def schedule(self, state: ODDLState, waiting: Batch, notes: Any) -> tuple[list[Refit], Any]:
        """Refits at each event too, and soon after it. `notes` is an `_Ahead`."""
        ahead, count = notes or self._noted(state.router, 0, None), len(waiting.y)
        if count >= ahead.next_test:
            ahead = self._look_ahead(ahead, waiting)
            if ahead.overflowed:
                return self.schedule(self._roomier(state), waiting, None)
        return self._refits_through(ahead.changes, count), ahead

    def learn_noted(self, state: ODDLState, count: int, notes: Any) -> ODDLState | None:
        routed, router = notes.at_refit or (0, notes.router)
        # Past a block, `retired` has no room for all that it should hold.
        if not routed == count <= BLOCK or len(router.prototypes.mass) != len(state.router.prototypes.mass):
            return None
        warn_if_refused(jax.device_get(router.refused))
        return self._absorb(*copied((router, state.summary)), self.config.buffer_size, summary.LEAST_TO_MERGE)

    def _refits_through(self, changes: list[int], count: int) -> list[Refit]:
        refits = []
        for start, end in itertools.zip_longest(changes, changes[1:]):
            age = 0 if start == changes[0] else max(_RESTART, self.config.pool.refit_each_until)
            base = max(start, 0)
            later = (Refit(base + r.arrived, base + r.learned) for r in self.refits(age + base - start))
            if end is None:
                refits += through(later, count)
            elif end > 0:
                refits += [*through(later, end - 1)[:-1], Refit(end, end)]
        return refits

    def _look_ahead(self, ahead: _Ahead, waiting: Batch) -> _Ahead:
        router, routed, at_refit, count = ahead.router, ahead.routed, ahead.at_refit, len(waiting.y)
        if routed < (learned := self._refits_through(ahead.changes, routed)[-1].learned) <= count:
            at_refit = routed, router = learned, self._routed(router, waiting.rows(routed, learned))
        return self._noted(self._routed(router, waiting.rows(routed)), count, at_refit)

    def _routed(self, router: Router, samples: Batch) -> Router:
        if size := -(-len(samples.y) // BLOCK) * BLOCK:
            router, (x, y, weights) = copied(router), (pad_rows(column, size) for column in samples)
            for block in in_blocks(x, y, weights):
                router = self._route(router, False, *block)[0]
        return router

    def _noted(self, router: Router, count: int, at_refit: tuple[int, Router] | None) -> _Ahead:
        groups, seen, used = jax.device_get((router.prototypes.size, router.samples_seen, router.memory.size))
        changes = [0, *(event.position for event in router.events.read())]
        free = room(router.memory._replace(size=int(used)), int(seen), self.config.round_size)
        changes = [position + count - int(seen) for position in changes]
        return _Ahead(router, count, count + free, changes, groups > len(router.prototypes.mass), at_refit)

    def holds_raw_samples(self, state: ODDLState) -> bool:
        waiting = state.router.memory.size or state.router.retired.size
        return bool(waiting) or summary.reveals_samples(state.summary)

    def from_format_1(self, parts: Parts) -> Parts:
        memory, samples_seen = format_1_memory(parts)
        saved, size = parts["prototypes"], int(memory.size)
        groups = Groups._make([*saved["groups"].T, np.float32(saved["counts"]), saved["means"], 0])
        scale = Ranges(parts["pool"]["low"], parts["pool"]["high"]).including(memory.x, memory.used).scale
        active = groups.mass > 0
        owners = assess(jax.device_put(groups), active, memory, compare(groups, memory, scale))[1]
        columns = memory.x, owners, memory.y
        rows = zip(*(np.asarray(column)[:size] for column in columns), strict=True)
        pool, predictor = format_1.migrate(
            parts, "component", self.config.pool, rows, self.config.buffer_size
        )
        router = self.init(memory.x.shape[1], int(pool.groups.size)).router
        router = router._replace(ranges=pool.ranges, samples_seen=jnp.int32(samples_seen))
        return self.parts(_with_summary_means(ODDLState(router, pool))) | {"predictor": predictor}


def _has_lost_its_change(router: Router, draft: Draft) -> bool:
    """Whether the samples that showed the latest change of meaning have been taken back."""
    (_, labels, mass, *_), drift, kept = jax.device_get(router.prototypes), router.drift, draft.origins >= 0
    left = np.bincount(draft.origins[kept], draft.mass[kept], len(mass))
    disputed = np.isin(labels, labels[drift.suspended & (left > 0)])
    replacing = disputed & ~drift.suspended & ~drift.concepts[0]
    return bool(left[replacing].sum() < _LOST * mass[replacing].sum())


def _slots_in(prototypes: Groups, groups: Groups) -> np.ndarray:
    """The slot of each group's prototype, and any for padding."""
    ours, theirs = (
        np.where(mass > 0, owners * LABELS + labels, -1)
        for owners, labels, mass in jax.device_get((prototypes[:3], groups[:3]))
    )
    order = np.argsort(ours)
    return order[np.searchsorted(ours[order], theirs)]


def _with_summary_means(state: ODDLState) -> ODDLState:
    """Takes the prototypes from the summary. Any difference between the two could give a sample away."""
    router, slots = state.router, len(state.router.prototypes.mass)
    drift, groups = jax.device_get((router.drift, state.summary.groups))
    if drift.last_seen.any():
        drift = drift.for_slots(np.where(groups.mass > 0, _slots_in(router.prototypes, groups), -1)[:slots])
    return _with_prototypes(router._replace(drift=drift), state.summary, slots)


def _with_prototypes(router: Router, pool: summary.Summary, slots: int) -> ODDLState:
    prototypes = jax.tree.map(lambda a: a[:slots] if a.ndim else a, jax.device_get(pool.groups))
    # The router's ranges may reach to a sample that the summary's do not.
    return ODDLState(router._replace(prototypes=prototypes, ranges=pool.ranges), pool)


def _locate_or_shelter(
    disputed: jax.Array, groups: Groups, owners: jax.Array, labels: jax.Array, real: jax.Array
) -> jax.Array:
    """A sample alone in a new group would be its own anchor, so it joins its class in another component.

    It stays if its label is `disputed`, because that component may have another meaning for it.
    """
    slots, found = len(groups.mass), groups.locate(owners, labels, real)
    lone = (found >= slots) & (jax.ops.segment_sum(real.astype(int), found, slots + len(real))[found] == 1)
    lone &= ~disputed[labels]
    choices = jnp.concatenate([groups.mass > 0, real & ~lone, real])
    home = first_match(labels, jnp.concatenate([groups.labels, labels, labels]), choices)
    return jnp.where(lone, jnp.concatenate([jnp.arange(slots, dtype=jnp.int32), found, found])[home], found)


@functools.partial(quick_jit, static_argnums=(0, 1), donate_argnums=(2, 3))
def _absorb(
    config: PoolConfig, size: int, retired: Memory, pool: summary.Summary, least: jax.Array
) -> tuple[Memory, summary.Summary]:
    """While `least[0]` samples have retired, adds `size` of them. `least[1]` is `summary.merge`'s."""

    def step(carry: tuple) -> tuple:
        retired, pool, _ = carry
        x, y, _, weights, owners, disputed = jax.tree.map(lambda column: column[:size], retired.columns)
        locate = functools.partial(_locate_or_shelter, jnp.zeros(LABELS, bool).at[y].max(disputed))
        pool = summary.add(pool, locate, x, owners, y, weights)
        pool, _ = summary.merge(pool, config, least[1])
        rest = jax.tree.map(
            lambda column: jnp.concatenate([column[size:], jnp.zeros_like(column[:size])]), retired.columns
        )
        return rest._replace(size=jnp.maximum(retired.size - size, 0)), pool, False

    # At the end of a stream the waiting samples must be merged, even if none has retired since.
    return jax.lax.while_loop(
        lambda carry: (carry[0].size >= least[0]) | carry[2], step, (retired, pool, least[1] == 1)
    )[:2]
