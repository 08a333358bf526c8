"""Checks on the arrays that users bring, made before anything learns from them."""

import itertools
import unicodedata
from typing import Any

import numpy as np

from continual_jax.limits import MAX_WEIGHT

_CHANNEL_COUNTS = (1, 3)


def as_inputs(x: Any, name: str = "x") -> np.ndarray:
    """Returns finite vectors `[N,D]` or images `[N,H,W,C]`, or raises a `ValueError` that says why not."""
    x = np.asarray(x)
    if x.dtype.kind in "OV":  # Data frames of mixed types, and bfloat16.
        try:
            x = x.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must hold numbers only: {error}") from None
    if x.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {x.dtype}")
    if not 2 <= x.ndim <= 4:
        raise ValueError(f"{name} must be vectors [N,D] or images [N,H,W] or [N,H,W,C], got shape {x.shape}")
    if x.size == 0:
        raise ValueError(f"{name} is empty: its shape is {x.shape}")
    if x.dtype.kind == "f" and not np.isfinite([x.min(), x.max()]).all():
        row = np.isfinite(x).reshape(len(x), -1).all(1).argmin()
        raise ValueError(f"{name} holds NaN or infinite values, first in sample {row}")
    return channels_last(x, name)


def channels_last(x: Any, name: str = "x") -> Any:
    """Images as `[N,H,W,C]`. Vectors stay as they are."""
    if x.ndim < 4:
        return x[..., None] if x.ndim == 3 else x
    first, last = x.shape[1] in _CHANNEL_COUNTS, x.shape[3] in _CHANNEL_COUNTS
    if first and last:
        raise ValueError(
            f"the layout of {name}, {x.shape}, is ambiguous: the channels could be first or last. "
            "Flatten each sample to a vector"
        )
    return x.transpose(0, 2, 3, 1) if first else x


def as_labels(y: Any, length: int, name: str = "y") -> np.ndarray:
    """Returns `length` integer or string labels as a vector, or raises a `ValueError` that says why not."""
    if y is None:
        raise ValueError(f"{name} is missing: every training sample needs a label")
    y = np.asarray(y, dtype=object if isinstance(y, list | tuple) else None)
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.ndim != 1:
        raise ValueError(f"{name} must hold one label a sample, not one-hot rows: its shape is {y.shape}")
    if len(y) != length:
        raise ValueError(f"there are {length} samples but {len(y)} labels in {name}")
    if y.dtype.kind in "OT":
        labels = [label.item() if isinstance(label, np.generic) else label for label in y.tolist()]
        if 0 < sum(isinstance(label, str) for label in labels) < length or np.array(labels).dtype.kind == "O":
            raise ValueError(f"{name} has missing labels, or mixes numbers and text")
        y = exact_array(labels)
    if y.dtype.kind == "S":
        y = np.char.decode(y, "utf-8")
    if y.dtype.kind == "f" and not np.isfinite(y).all():
        raise ValueError(f"{name} has missing labels (NaN), first in sample {np.isfinite(y).argmin()}")
    if y.dtype.kind not in "biufU" or (y.dtype.kind == "f" and (y != y.round()).any()):
        raise ValueError(f"Unknown label type: {name} must hold integers or text, not continuous values")
    return y.astype(np.int64) if y.dtype == np.uint64 and y.max(initial=0) < 2**63 else y


def exact_array(labels: list) -> np.ndarray:
    """`np.array`, which would round a mixture of large and small integers to floats that collide."""
    array = np.array(labels)
    if array.dtype.kind != "f" or not (abs(array) >= 2**53).any() or not np.isfinite(array).all():
        return array
    if min(labels) < -(2**63) or max(labels) >= (2**63 if min(labels) < 0 else 2**64):
        raise ValueError(f"no integer type holds both of the labels {min(labels)} and {max(labels)}")
    return np.array([int(label) for label in labels], np.int64 if min(labels) < 0 else np.uint64)


def with_stranger(labels: np.ndarray) -> np.ndarray:
    """The labels, and then a value that is none of them: "" or -1 if it can be."""
    taken, text = set(labels.tolist()), labels.dtype.kind == "U"
    stranger = next(value for n in itertools.count() if (value := "?" * n if text else -1 - n) not in taken)
    return np.array([*labels.tolist(), stranger], object if labels.dtype == np.uint64 else None)


def label_key(label: Any) -> Any:
    """What makes two labels the same. An accent may be part of its letter (NFC) or follow it (NFD)."""
    return unicodedata.normalize("NFC", label) if isinstance(label, str) else label


def as_weights(weights: Any, length: int) -> np.ndarray:
    """Returns `length` sample weights, or raises a `ValueError` that says why not."""
    weights = np.asarray(weights, np.float64)
    if weights.shape not in ((), (length,)):
        raise ValueError(f"there are {length} samples, but sample_weight has shape {weights.shape}")
    if not ((weights >= 0) & (weights <= MAX_WEIGHT)).all():
        raise ValueError(f"sample_weight must be from 0 to {MAX_WEIGHT:g}")
    # Below this, the square of a weight is not a normal float32.
    return np.broadcast_to(np.where(weights < 1e-18, 0, weights), length).astype(np.float32)
