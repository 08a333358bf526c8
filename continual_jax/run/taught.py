"""Knows a sample again, so that a model that goes on from a saved one counts it once."""

import hashlib

import numpy as np

from continual_jax.data import Inputs
from continual_jax.data.dataset import Hashed

# An array in which more than this share of the rows are repeats has values too coarse to tell samples apart.
_REPEATS = 0.05


def sample_ids(x: Inputs, y: np.ndarray) -> np.ndarray:
    """Eight bytes a sample, from its label and its file's or row's content.

    An array's rows, if they repeat a lot, are known again only within the very same array.
    """
    rows = x.hashes if isinstance(x, Hashed) else np.asarray(x)
    labels = (
        str(int(label) if isinstance(label, float) else label).encode(errors="replace")
        for label in y.tolist()
    )
    hashes = (
        hashlib.sha256(row.tobytes() + label).digest()[:8] for row, label in zip(rows, labels, strict=True)
    )
    ids = np.frombuffer(b"".join(hashes), "<u8")
    if isinstance(x, Hashed) or len(np.unique(ids)) >= (1 - _REPEATS) * len(ids):
        return ids
    return np.frombuffer(hashlib.sha256(ids.tobytes()).digest()[:8], "<u8") + np.arange(len(ids), dtype="<u8")
