"""A disk cache of features, one row an image."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Callable
from pathlib import Path

import numpy as np

from continual_jax.limits import MAX_FEATURE_CACHE
from continual_jax.storage.files import trim_cache


def cached_rows(
    folder: str, identity: str, x: np.ndarray, compute: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """`compute(x)`, which is called only on the rows that it has never been given.

    `identity` must stand for everything else that the result depends on. A row's key is its content.
    """
    path = Path(folder, f"{identity}.sqlite").expanduser()
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    keys = [hashlib.sha256(x.dtype.str.encode() + row.tobytes()).digest() for row in x]
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=60)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB)")
            found = [
                database.execute("SELECT value FROM features WHERE key = ?", (key,)).fetchone()
                for key in keys
            ]
            if missing := [i for i, row in enumerate(found) if row is None]:
                for i, features in zip(missing, compute(x[missing]), strict=True):
                    found[i] = (features.astype("<f4").tobytes(),)
                with database:
                    database.executemany(
                        "INSERT OR IGNORE INTO features VALUES (?, ?)",
                        [(keys[i], *found[i]) for i in missing],
                    )
                    # The oldest rows go once the file has half the cache. A row can take twice its size.
                    room = MAX_FEATURE_CACHE // (4 * len(found[0][0]) + 256)
                    database.execute(
                        "DELETE FROM features WHERE rowid <= (SELECT max(rowid) FROM features) - ?", (room,)
                    )
        if missing:
            trim_cache(path.parent, "?" * len(identity) + ".sqlite", MAX_FEATURE_CACHE)
    except sqlite3.Error as error:
        raise OSError(f"cannot use the feature cache {path}, which is safe to delete: {error}") from None
    return np.stack([np.frombuffer(value, "<f4") for (value,) in found])
