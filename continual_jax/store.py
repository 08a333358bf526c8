"""The model folder: a manifest, and one Orbax checkpoint for each part of the state.

A part's folder is named after its content, so a frozen part is written once and nothing is ever
overwritten. The manifest is replaced last, in one step: after a crash it names the old parts or the new.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any

import filelock
import jax
from etils import epath
from flax import traverse_util
from orbax import checkpoint as ocp

from continual_jax.devices import is_writer
from continual_jax.numerics import PyTree
from continual_jax.numerics.trees import as_dictionaries, digest

FORMAT = "continual-jax"
FORMAT_VERSION = 2
MANIFEST = "manifest.json"
_PART_FOLDER = re.compile(r"[a-z]+(-\d+)?\.[0-9a-f]{24}(\.orbax-checkpoint-tmp.*)?")


def write_text(path: epath.Path, text: str) -> None:
    """Writes a file so that a crash leaves the old content or the new."""
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    if _is_local(path):
        with open(draft, "rb+") as file:
            os.fsync(file.fileno())
    draft.replace(path)


def _is_local(path: epath.Path) -> bool:
    return "://" not in str(path)


def _checkpointer() -> ocp.Checkpointer:
    """Parts are whole NumPy arrays, so a host reads and writes them alone.

    Orbax's `v1.save` would wait for every other host, whatever its options.
    """
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    return ocp.Checkpointer(
        ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone
    )


class Store:
    """Reads and writes one model folder."""

    def __init__(self, folder: epath.PathLike) -> None:
        folder = epath.Path(folder)
        self.folder = folder.expanduser().resolve() if _is_local(folder) else folder

    def exists(self) -> bool:
        return (self.folder / MANIFEST).exists()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other writers out. A bucket has no locks, so there it does nothing."""
        if is_writer():
            self.folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            if is_writer() and _is_local(self.folder):
                try:
                    stack.enter_context(
                        filelock.FileLock(self.folder / ".lock", timeout=0, is_singleton=True)
                    )
                except filelock.Timeout:
                    raise ValueError(f"{self.folder} is in use by another process") from None
            yield

    def manifest(self) -> dict[str, Any]:
        path = self.folder / MANIFEST
        if not path.exists():
            raise ValueError(f"{self.folder} holds no model: it has no {MANIFEST}")
        try:
            manifest = json.loads(path.read_text(encoding="utf-8"))
            ours, version = manifest["format"] == FORMAT, int(manifest["format_version"])
        except (ValueError, KeyError, TypeError):
            ours = False
        if not ours:
            raise ValueError(f"{path} is damaged, or is not a {FORMAT} manifest")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}"
            )
        if manifest.get("checksum") != digest(json.dumps([manifest.get("parts"), manifest.get("labels")])):
            raise ValueError(f"{path} is damaged: its parts or labels have changed")
        return manifest

    def save(self, description: dict[str, Any], parts: dict[str, PyTree]) -> None:
        """Writes the parts that are not there yet, then the manifest, and then drops unused parts."""
        if not is_writer():
            return
        with self.locked():
            if self.exists():
                self.manifest()  # Refuses to replace a file that is not ours.
            folders = {name: self._write(name, part) for name, part in parts.items()}
            manifest = {"format": FORMAT, "format_version": FORMAT_VERSION, **description, "parts": folders}
            manifest["checksum"] = digest(json.dumps([folders, description["labels"]]))
            write_text(self.folder / MANIFEST, json.dumps(manifest, indent=1))
            for path in (self.folder / "parts").iterdir():
                if _PART_FOLDER.fullmatch(path.name) and path.name not in folders.values():
                    path.rmtree()

    def _write(self, name: str, part: PyTree) -> str:
        tree = as_dictionaries(part)
        folder = f"{name}.{digest(tree)}"
        path = self.folder / "parts" / folder
        if path.exists() and not self._is_whole(name, folder):
            path.rmtree()
        if not path.exists():
            _checkpointer().save(path, traverse_util.flatten_dict(tree, sep="."))
        return folder

    def _is_whole(self, name: str, folder: str) -> bool:
        try:
            self._read(name, folder)
        except ValueError:
            return False
        return True

    def _read(self, name: str, folder: str) -> PyTree:
        path = self.folder / "parts" / folder
        if not _PART_FOLDER.fullmatch(folder) or not path.exists():
            raise ValueError(f"the model's part {name} is missing: there is no {path}")
        try:
            tree = traverse_util.unflatten_dict(_checkpointer().restore(path), sep=".")
        except Exception as error:  # Orbax and TensorStore report damage in many ways.
            raise ValueError(f"the model's part {name} is damaged: cannot read {path}") from error
        if folder != f"{name}.{digest(tree)}":
            raise ValueError(f"the model's part {name} is damaged: the content of {path} has changed")
        return tree

    def load(self) -> tuple[dict[str, Any], dict[str, PyTree]]:
        """Returns the manifest and every part, as nested dictionaries of NumPy arrays."""
        manifest = self.manifest()
        return manifest, {name: self._read(name, folder) for name, folder in manifest["parts"].items()}
