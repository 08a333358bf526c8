"""Spreads work over devices, and over hosts once they have joined.

Joined hosts all run the same program on the same stream. Each reads a share of the inputs, and one writes.
With one device nothing is sharded, so a laptop pays nothing for this.
"""

import contextlib
import functools
import operator
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_AXIS = "devices"
_WHOLE, _SPLIT = PartitionSpec(), PartitionSpec(_AXIS)
# A caller's own multi-host program may give each host other data, so hosts cooperate only if asked to.
_joined = False


def join_hosts(coordinator: str | None = None, count: int | None = None, index: int | None = None) -> None:
    """Makes this process one host of a shared run. Call it before any other use of JAX.

    Args:
      coordinator: `ADDRESS:PORT` of host 0. Without it, JAX reads all three from Slurm, MPI or the TPU VM.
      count: the number of hosts.
      index: this host's number, from 0.
    """
    global _joined
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    if coordinator is None and count is None and index is None:
        jax.distributed.initialize()
    elif coordinator is None or ":" not in coordinator or index not in range(count or 0):
        raise ValueError("give the coordinator as ADDRESS:PORT, the number of hosts, and an index below it")
    else:
        # JAX would otherwise listen on every interface.
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,
        )
    _joined = True


def num_hosts() -> int:
    return jax.process_count() if _joined else 1


def is_writer() -> bool:
    return not _joined or jax.process_index() == 0


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


@functools.cache
def has_bfloat16() -> bool:
    """Whether such products are quicker. A CPU without the instructions takes a third longer over them."""
    features = Path("/proc/cpuinfo")
    return not on_cpu() or (features.exists() and b"bf16" in features.read_bytes())


@contextlib.contextmanager
def library_settings() -> Iterator[None]:
    """Sets aside a caller's mesh and strictness, for work that the library does on its own arrays."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"), jax.set_mesh(None):
        yield


def with_auto_axes(function: Callable[..., jax.Array], rows: Any) -> Callable[..., jax.Array]:
    """Lets XLA shard `function` under a mesh with explicit axes. Its result is sharded like `rows[:, 0]`."""
    if not (axes := jax.sharding.get_abstract_mesh().explicit_axes):
        return function
    by_rows = PartitionSpec(*jax.typeof(rows).sharding.spec[:1])
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=by_rows)


def mesh(local: bool = False) -> Mesh:
    """The run's devices along one axis, or only this host's."""
    return Mesh(np.array(jax.devices() if _joined and not local else jax.local_devices()), (_AXIS,))


def replicate(tree: Any, local: bool = False) -> Any:
    """Puts a copy on every device."""
    return _place(tree, NamedSharding(mesh(local), _WHOLE))


def shard(tree: Any, local: bool = False) -> Any:
    """Divides every first axis among the devices, after padding it with zeros to a multiple of them."""
    devices = mesh(local)
    return _place(_padded(tree, devices.size, np), NamedSharding(devices, _SPLIT))


def on_first_device(x: jax.Array) -> jax.Array:
    """Gathers an array where the work that is not divided takes place."""
    return jax.device_put(x, jax.local_devices()[0]) if jax.local_device_count() > 1 else x


def unpinned(tree: Any) -> Any:
    """Frees what `on_first_device` pinned, so that it can follow a caller's sharding."""

    def free(x: Any) -> Any:
        return (
            jax.device_put(np.asarray(x)) if getattr(x, "committed", False) and len(x.devices()) == 1 else x
        )

    return jax.tree.map(free, tree) if jax.local_device_count() > 1 else tree


def _place(tree: Any, sharding: NamedSharding) -> Any:
    if sharding.mesh.size == 1:
        return jax.device_put(tree)

    def place(x: Any) -> jax.Array:
        if sharding.is_fully_addressable or not getattr(x, "is_fully_addressable", True):
            return jax.device_put(x, sharding)
        # `device_put` would send the value between the hosts in order to compare it.
        return jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__)

    return jax.tree.map(place, tree)


def _padded(tree: Any, multiple: int, module: Any) -> Any:
    def pad(x: Any) -> Any:
        missing = -len(x) % multiple
        return module.pad(x, [(0, missing)] + [(0, 0)] * (x.ndim - 1)) if missing else x

    return jax.tree.map(pad, tree)


def split_batch(x: jax.Array) -> jax.Array:
    """Inside `jit`, has each device take some of the rows. Sums over rows stay sums over all of them."""
    return _constrain(x, mesh(), _SPLIT)


def keep_whole(tree: Any) -> Any:
    """Inside `jit`, has every device end with all of `tree`."""
    return _constrain(tree, mesh(), _WHOLE)


def _constrain(tree: Any, devices: Mesh, spec: PartitionSpec) -> Any:
    return jax.lax.with_sharding_constraint(tree, NamedSharding(devices, spec)) if devices.size > 1 else tree


def parallel(function: Callable, local: bool = False) -> Callable:
    """Jits `function(static, shared, rows)` so that each device takes some rows, and all get the results.

    `rows` and the result are trees whose first axes match. Rows must not affect each other.
    """

    @functools.partial(jax.jit, static_argnums=0)
    @functools.wraps(function)
    def run(static: Any, shared: Any, rows: Any) -> Any:
        devices, bound = mesh(local), functools.partial(function, static)
        if devices.size == 1:
            return bound(shared, rows)
        each = jax.shard_map(
            bound, mesh=devices, in_specs=(_WHOLE, _SPLIT), out_specs=_SPLIT, check_vma=False
        )
        results = _constrain(each(shared, _padded(rows, devices.size, jnp)), devices, _WHOLE)
        return jax.tree.map(lambda result: result[: len(jax.tree.leaves(rows)[0])], results)

    return run


def highest(tree: Any) -> Any:
    """The largest of the hosts' values, element by element, so that they all act alike."""
    if num_hosts() == 1:
        return tree
    return jax.tree.map(lambda values: values.max(0), multihost_utils.process_allgather(tree))


def from_writer(tree: Any) -> Any:
    """The writer's values on every host. The others give a tree of the same shapes."""
    return multihost_utils.broadcast_one_to_all(tree) if num_hosts() > 1 else tree


def require_same(text: str, message: str) -> None:
    """Raises a `ValueError` unless every host has the same `text`."""
    checksum = zlib.crc32(text.encode()) >> 1
    if np.sum(highest(np.array([checksum, -checksum], np.int32))):
        raise ValueError(message)


def from_each_host(function: Callable[[int], Any]) -> list:
    """Each host calls `function` with its own number, and gets all the results. Their shapes must agree."""
    with failing_together():
        mine = jax.device_get(function(jax.process_index()))
    stacked = multihost_utils.process_allgather(mine)
    return [jax.tree.map(operator.itemgetter(host), stacked) for host in range(num_hosts())]


def by_shares(function: Callable[[slice], np.ndarray], count: int) -> np.ndarray:
    """`function(slice(0, count))`, of which each host computes a share."""
    if num_hosts() == 1:
        return function(slice(0, count))
    size = -(-count // num_hosts())
    # The last shares overlap, so that all have one shape.
    shares = [slice(start, start + size) for start in np.minimum(np.arange(num_hosts()) * size, count - size)]
    parts = from_each_host(lambda host: function(shares[host]))
    whole = np.empty((count, *parts[0].shape[1:]), parts[0].dtype)
    for share, rows in zip(shares, parts, strict=True):
        whole[share] = rows
    return whole


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Waits for every host to finish the block. If one fails, all do, so that none waits for ever."""
    try:
        yield
    except (ValueError, OSError):
        highest(np.int32(jax.process_index() + 1))
        raise
    if failed := highest(np.int32(0)):
        raise ValueError(f"host {failed - 1} has failed: see its output")
