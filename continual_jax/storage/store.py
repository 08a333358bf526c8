"""The model folder: a manifest, and one Orbax checkpoint for each part of the state.

A part's folder is named after its content, so an unchanged part is written once and nothing is overwritten.
The manifest is replaced once the new parts are on the disk, in one step, and only then do old parts go.
"""

import contextlib
import json
import re
import uuid
from collections.abc import Iterator
from typing import Any

import filelock
from etils import epath

from continual_jax.devices import is_writer
from continual_jax.numerics import PyTree
from continual_jax.numerics.trees import digest
from continual_jax.storage.files import is_local, sync, write_text
from continual_jax.storage.parts import Packed, pack, read_part, unpack, write_part

FORMAT = "continual-jax"
FORMAT_VERSION = 2
MANIFEST = "manifest.json"
_PART_FOLDER = re.compile(r"[a-z]+(-\d+)?\.[0-9a-f]{24}(\.again)?(\.orbax-checkpoint-tmp.*)?")


class Store:
    """Reads and writes one model folder."""

    def __init__(self, folder: epath.PathLike) -> None:
        folder = epath.Path(folder)
        self.folder = folder.expanduser().resolve() if is_local(folder) else folder
        self._checked: set[str] = set()

    def exists(self) -> bool:
        return (self.folder / MANIFEST).exists()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other writers out. A bucket has no locks, so there it does nothing."""
        if is_writer():
            missing = [
                folder
                for folder in (self.folder, *self.folder.parents)
                if is_local(folder) and not folder.exists()
            ]
            self.folder.mkdir(parents=True, exist_ok=True)
            sync(*(folder.parent for folder in missing))
        with contextlib.ExitStack() as stack:
            if is_writer() and is_local(self.folder):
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

    def save(
        self, description: dict[str, Any], parts: dict[str, PyTree], known: set[str] | None = None
    ) -> None:
        """Saves a model. If there are `known` checksums it replaces only one of those, and adds its own."""
        if not is_writer():
            return
        with self.locked():
            old: dict[str, Any] = self.manifest() if self.exists() else {"parts": {}, "checksum": ""}
            if known and old["parts"] and old["checksum"] not in known:
                raise ValueError(
                    f"{self.folder} has been saved to since this estimator loaded or saved it, and "
                    "saving would lose that: load it and teach it again, or save to another folder"
                )
            (self.folder / "parts").mkdir(exist_ok=True)
            sync(self.folder)
            folders = {
                name: self._write(name, pack(part), old["parts"].get(name, ""))
                for name, part in parts.items()
            }
            manifest = {"format": FORMAT, "format_version": FORMAT_VERSION, **description, "parts": folders}
            checksum = digest(json.dumps([folders, description["labels"]]))
            if known is not None:  # Both, because either may be there after an interrupt.
                known |= {checksum, old["checksum"]}
            write_text(
                self.folder / MANIFEST,
                json.dumps(manifest | {"checksum": checksum, "save": uuid.uuid4().hex}, indent=1),
            )
            for path in (self.folder / "parts").iterdir():
                if _PART_FOLDER.fullmatch(path.name) and path.name not in folders.values():
                    path.rmtree()
            self._checked = set(folders.values())

    def _write(self, name: str, packed: Packed, live: str) -> str:
        """Returns the part's folder. `live` is the one that the manifest names now, and is never touched."""
        folder = f"{name}.{digest(packed)}"
        if live.startswith(folder):
            with contextlib.suppress(ValueError, OSError):
                if live not in self._checked or not (self.folder / "parts" / live).exists():
                    read_part(self.folder / "parts" / live)
                return live
        path = self.folder / "parts" / (f"{folder}.again" if live == folder else folder)
        if path.exists():  # Left by a save that did not finish.
            path.rmtree()
        write_part(path, packed)
        return path.name

    def load(self) -> tuple[dict[str, Any], dict[str, PyTree]]:
        """Returns the manifest and every part of one save, as nested dictionaries of NumPy arrays."""
        found: dict[str, Packed] = {}
        manifest = self.manifest()
        while True:
            try:
                for name, folder in manifest["parts"].items():
                    if not _PART_FOLDER.fullmatch(folder):
                        raise ValueError(f"the model's part {name} has the name of another folder, {folder}")
                    if folder not in found:
                        found[folder] = read_part(self.folder / "parts" / folder)
                return manifest, {name: unpack(found[folder]) for name, folder in manifest["parts"].items()}
            except ValueError:
                # Another process may have saved meanwhile, and removed these parts.
                if manifest == (manifest := self.manifest()):
                    raise
                found = {
                    folder: part for folder, part in found.items() if folder in manifest["parts"].values()
                }
