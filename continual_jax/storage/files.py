"""Files that survive a crash or a power cut, and cache folders of bounded size."""

import contextlib
import os
from pathlib import Path

from etils import epath


def is_local(path: epath.Path) -> bool:
    return "://" not in str(path)


def sync(*paths: epath.Path) -> None:
    """Waits until each file's content, or each folder's list of names, is on the disk."""
    for path in paths if os.name == "posix" else ():
        if is_local(path):  # A bucket's writes are durable once they return.
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def write_text(path: epath.Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: epath.Path, content: bytes) -> None:
    """Writes a file so that a crash leaves the old content or the new."""
    draft = path.with_name(f".{path.name}.draft")
    draft.write_bytes(content)
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def trim_cache(folder: Path, pattern: str, limit: int) -> None:
    """Deletes the least recently used files that match, until the rest take at most `limit` bytes."""
    with contextlib.suppress(FileNotFoundError):  # Another process is trimming it too.
        files, total = {path: path.stat() for path in folder.glob(pattern)}, 0
        for path in sorted(files, key=lambda path: -max(files[path].st_atime, files[path].st_mtime)):
            total += files[path].st_size
            if total > limit:
                path.unlink()
