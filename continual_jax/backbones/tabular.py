"""A table's rows as vectors: gaps are filled, and each category gets a code of fixed width."""

import functools

import jax.numpy as jnp
import numpy as np

from continual_jax.backbones.origin import unless_wild
from continual_jax.data.cells import CATEGORY, CATEGORY_UNIT, NUMBER, OPEN
from continual_jax.data.columns import Columns, Rows
from continual_jax.numerics import Array

CODE_WIDTH = 32
# Five bits of the hash, from each of these, choose one place in the code.
_SHIFTS = (0, 5, 10, 15, 19)


def fit_columns(rows: Rows, weights: np.ndarray | None) -> tuple[Columns, np.ndarray]:
    """The columns with the kinds and gaps that `rows` show, and the mean of each one's numbers."""
    x, words = rows.values, rows.values >= CATEGORY_UNIT
    numbers = ~(words | np.isnan(x))
    kinds = tuple(
        kind if kind != OPEN or has_word == has_number else CATEGORY if has_word else NUMBER
        for kind, (has_word, has_number) in zip(
            rows.columns.kinds, np.any([words, numbers], 1).T.tolist(), strict=True
        )
    )
    flagged = tuple(i for i in np.flatnonzero(~numbers.all(0)).tolist() if kinds[i] != CATEGORY)
    shares = numbers * (1.0 if weights is None else weights[:, None])
    means = (np.where(numbers, x, 0) * shares).sum(0) / np.maximum(shares.sum(0), 1e-300)
    return rows.columns._replace(kinds=kinds, flagged=flagged), unless_wild(
        means, np.where(numbers, x, np.nan)
    )


def vector_length(columns: Columns) -> int:
    numeric, coded, _ = _places(columns.kinds)
    return len(numeric) + len(columns.flagged) + CODE_WIDTH * len(coded)


def as_vectors(x: Array, columns: Columns, fill: Array) -> Array:
    """The numbers, then the flags of gaps, then the codes. It is traceable, and NumPy stays on the host."""
    xp = np if isinstance(x, np.ndarray) and isinstance(fill, np.ndarray) else jnp
    numeric, coded, has_code = _places(columns.kinds)
    words = (x >= CATEGORY_UNIT) & has_code if len(coded) else False
    gaps = xp.isnan(x) | words
    filled = xp.where(gaps, fill, x)
    if not len(coded) and not columns.flagged:
        return filled
    if xp is np and (strays := np.delete(~gaps, numeric, 1)).any():
        name = np.delete(np.array(columns.names, object), numeric)[strays.any(0)][0]
        raise ValueError(f"the model's column {name!r} holds categories: give it a data frame or a table")
    hashes = xp.where(words, x / CATEGORY_UNIT, 0)[:, coded].astype(np.uint32)
    parts = filled[:, numeric], gaps[:, np.array(columns.flagged, int)], _codes(hashes).reshape(len(x), -1)
    return xp.concatenate([part.astype(filled.dtype) for part in parts], axis=1)


def _codes(hashes: Array) -> Array:
    """Up to five ones among zeros, and none for a gap. Two values share a code once in about 200,000."""
    places = (hashes[..., None] >> np.array(_SHIFTS, np.uint32)) % np.uint32(CODE_WIDTH)
    return (places[..., None] == np.arange(CODE_WIDTH, dtype=np.uint32)).any(-2) & (hashes[..., None] > 0)


@functools.lru_cache(64)
def _places(kinds: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The columns that have room for a number, those with room for a code, and the latter as a mask."""
    names = np.array(kinds)
    return np.flatnonzero(names != CATEGORY), np.flatnonzero(names != NUMBER), names != NUMBER
