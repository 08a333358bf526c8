"""Knows a sample again, so that a model that goes on from a saved one counts it once.

An id is a hash of the content, XOR one of the label. Its low bits are 0, and in a model's record they hold
the class number, so that a class can be dropped or renamed there.
"""

import hashlib
from collections.abc import Iterable

import numpy as np

from continual_jax.data import Inputs
from continual_jax.data.checks import label_key
from continual_jax.data.dataset import Hashed
from continual_jax.numerics.moments import LABELS

# An array in which more than this share of the rows are repeats has values too coarse to tell samples apart.
_REPEATS = 0.05


def sample_ids(x: Inputs, y: np.ndarray) -> np.ndarray:
    """Eight bytes a sample, from its label and its file's or row's content.

    An array's rows, if they repeat a lot, are known again only within the very same array.
    """
    rows, labels = (
        _hashes(row.tobytes() for row in (x.hashes if isinstance(x, Hashed) else np.asarray(x))),
        _of_labels(y),
    )
    if not isinstance(x, Hashed) and len(np.unique(rows ^ labels)) < (1 - _REPEATS) * len(y):
        rows = _hashes([rows.tobytes()]) + np.arange(len(y), dtype="<u8") * LABELS
    return rows ^ labels


def entries(ids: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """For a model's record, given the samples' class numbers."""
    return ids | numbers.astype("<u8")


def ids_in(record: np.ndarray) -> np.ndarray:
    return record - record % LABELS


def renumbered(record: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """`numbers` has each class's new one, or -1 to drop it."""
    new = numbers[record % LABELS]
    return entries(ids_in(record)[new >= 0], new[new >= 0])


def renamed(record: np.ndarray, labels: np.ndarray, new_labels: np.ndarray) -> np.ndarray:
    return record ^ (_of_labels(labels) ^ _of_labels(new_labels))[record % LABELS]


def _of_labels(y: np.ndarray) -> np.ndarray:
    labels, inverse = np.unique(y, return_inverse=True)
    spellings = (
        str(int(label) if isinstance(label, float) else label_key(label)) for label in labels.tolist()
    )
    return _hashes(text.encode(errors="replace") for text in spellings)[inverse]


def _hashes(contents: Iterable[bytes]) -> np.ndarray:
    return ids_in(
        np.frombuffer(b"".join(hashlib.sha256(content).digest()[:8] for content in contents), "<u8")
    )
