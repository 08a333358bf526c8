"""One part of a model as an Orbax checkpoint."""

import asyncio
import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import traverse_util
from orbax import checkpoint as ocp

from continual_jax.numerics import PyTree
from continual_jax.numerics.trees import as_dictionaries, digest
from continual_jax.storage.files import is_local, sync

Packed = dict[str, np.ndarray]


def pack(tree: PyTree) -> Packed:
    """The arrays under numbers, without their trailing rows of zeros, and a `layout` that describes them.

    So a name may hold any character, and the spare capacity of a state costs nothing.
    """
    packed, layout = {}, []
    for i, (names, array) in enumerate(traverse_util.flatten_dict(as_dictionaries(tree)).items()):
        layout.append([names, array.dtype.name, array.shape])
        rows = np.ascontiguousarray(array)
        if rows.size and len(used := np.flatnonzero(rows.reshape(len(rows), -1).view(np.uint8).max(1))):
            packed[str(i)] = rows[: used[-1] + 1]
    return packed | {"layout": np.frombuffer(json.dumps(layout).encode(), np.uint8)}


def unpack(packed: Packed) -> PyTree:
    """Nested dictionaries of NumPy arrays."""
    if "layout" not in packed:  # Format 1 joined the names with dots.
        return traverse_util.unflatten_dict(packed, sep=".")
    arrays = {}
    for i, (names, dtype, shape) in enumerate(json.loads(packed["layout"].tobytes())):
        arrays[tuple(names)] = array = np.zeros(shape, jnp.dtype(dtype))
        if str(i) in packed:
            array.reshape(-1)[: packed[str(i)].size] = packed[str(i)].ravel()
    return traverse_util.unflatten_dict(arrays)


def write_part(path: epath.Path, packed: Packed) -> None:
    """Returns once the part is on the disk, and has been read back whole."""
    with _checkpointer(path) as (checkpointer, alias):
        checkpointer.save(alias, packed)
    sync(*(folder / name for folder, _, names in path.walk() for name in (*names, ".")), path.parent)
    try:
        read_part(path)
    except ValueError as error:
        raise OSError(f"the save failed, and changed no saved model: {error}") from error


def read_part(path: epath.Path) -> Packed:
    """Checks the content against the hash in the folder's name."""
    name, expected, *_ = path.name.split(".")
    if not path.exists():
        raise ValueError(f"the model's part {name} is missing: there is no {path}")
    try:
        with _checkpointer(path) as (checkpointer, alias):
            packed = checkpointer.restore(alias)
    except Exception as error:  # Orbax and TensorStore report damage in many ways.
        raise ValueError(f"the model's part {name} is damaged: cannot read {path}") from error
    if digest(packed if "layout" in packed else unpack(packed)) != expected:
        raise ValueError(f"the model's part {name} is damaged: the content of {path} has changed")
    return packed


class _PatientHandler(ocp.type_handlers.NumpyHandler):
    """Lets every read end before one's error is raised. Those that outlive Orbax's loop print tracebacks."""

    async def deserialize(self, infos: Sequence, args: Any = None) -> list[np.ndarray]:
        read = super().deserialize
        arrays: list[np.ndarray] = []
        for result in await asyncio.gather(*(read([info]) for info in infos), return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            arrays += result
        return arrays


@contextlib.contextmanager
def _checkpointer(path: epath.Path) -> Iterator[tuple[ocp.Checkpointer, epath.Path]]:
    """Also gives a name for `path` that Orbax can use: it takes `[`, `*` and `\\` in a path for syntax."""
    # A host reads and writes a part alone. Orbax's `v1.save` would wait for the others, whatever its options.
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    arrays = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _PatientHandler()), (jax.Array, ocp.type_handlers.ArrayHandler())
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, type_handler_registry=arrays)
    with contextlib.ExitStack() as stack:
        if is_local(path) and re.search(r"[][*?\\]|\.__lock", path.as_posix()):
            link = epath.Path(stack.enter_context(tempfile.TemporaryDirectory())) / "parts"
            os.symlink(path.parent, link)
            path = link / path.name
        yield ocp.Checkpointer(handler, multiprocessing_options=alone), path
