"""Encoded images that are decoded only when they are needed, so that a data set may exceed memory."""

import collections
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from continual_jax.data.decoding import WHITES, Shape, Source, decode, inspect
from continual_jax.devices import by_shares
from continual_jax.limits import SMALL_SIDE

T = TypeVar("T")

PHOTO_SIDE = 256
_BATCH_BYTES = 1 << 25


@dataclasses.dataclass(frozen=True)
class Images:
    """Stands in for an array `[N,H,W,C]`. Indexing selects rows, and `np.asarray` decodes them.

    Attributes:
      read: gives a source row's name, and its encoded bytes or its pixels.
      rows: the source rows that this holds.
      hashes: `[N,16]`, a hash of each one's bytes.
      image_shape: what they are decoded to.
      squash: whether an image of other proportions is squashed to that shape. Otherwise it is cropped.
      dtype: `uint8`, or `uint16` or `float32` for deeper files, which keep their values.
    """

    read: Callable[[int], tuple[str, Source]]
    rows: np.ndarray
    hashes: np.ndarray
    image_shape: Shape
    dtype: np.dtype
    squash: bool = False

    @classmethod
    def scan(cls, read: Callable[[int], tuple[str, Source]], count: int, shape: Shape | None) -> "Images":
        """Reads every file, so that bad ones are named before any training.

        `shape` is what to decode to. It may be just a height and a width, and the default suits the files.
        """

        def describe(row: int) -> list[float]:
            name, source = read(row)
            data = source if isinstance(source, bytes) else source.tobytes()
            return [*inspect(name, source), *hashlib.sha256(data).digest()[:16]]

        facts = by_shares(
            lambda share: np.array([*_in_parallel(describe, range(count)[share], 256)], np.float32), count
        )
        sizes, (greys, depths, peaks) = facts[:, :2].astype(int), facts[:, 2:5].T
        dtype = _common_type(np.array(list(WHITES))[depths.astype(int)], peaks, lambda row: read(row)[0])
        if shape is None:
            small = np.median(np.max(sizes, axis=1)) <= SMALL_SIDE
            shape = (
                collections.Counter(map(tuple, sizes.tolist())).most_common(1)[0][0]
                if small
                else (PHOTO_SIDE,) * 2
            )
        if len(shape) == 2:
            shape = (*shape, 1 if all(greys) else 3)
        if len(shape) != 3 or shape[2] not in (1, 3):
            raise ValueError(f"the model takes samples of shape {shape}, not image files")
        return cls(read, np.arange(count), facts[:, 5:].astype(np.uint8), shape, np.dtype(dtype))

    @property
    def shape(self) -> Shape:
        return len(self), *self.image_shape

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: slice | np.ndarray) -> "Images":
        return dataclasses.replace(self, rows=self.rows[index], hashes=self.hashes[index])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.concatenate([np.zeros((0, *self.image_shape), self.dtype), *self.batches()], dtype=dtype)

    def batches(self) -> Iterator[np.ndarray]:
        """Decodes in threads, a bounded number of batches ahead of the caller."""
        image_bytes = int(np.prod(self.image_shape)) * self.dtype.itemsize
        size = min(512, 1 << max(0, (_BATCH_BYTES // image_bytes).bit_length() - 1))

        def batch(start: int) -> np.ndarray:
            files = map(self.read, self.rows[start : start + size].tolist())
            return np.stack(
                [_as_type(decode(*file, self.image_shape, self.squash), self.dtype) for file in files]
            )

        return _in_parallel(batch, range(0, len(self), size), 1)


def _common_type(types: np.ndarray, peaks: np.ndarray, name: Callable[[int], str]) -> str:
    """The type for a set of files, given each one's own. Types mix only where their scales are evident."""
    counts = collections.Counter(types.tolist())
    if len(counts) == 1:
        return str(types[0])
    typical = {kind: np.median(peaks[types == kind]) for kind in counts}
    # 14-bit values, the deepest that sensors commonly give, stay below a quarter of the 16-bit range.
    partial = [kind for kind in counts if not 0.25 <= typical[kind] / WHITES[kind] <= 1.5]
    if not partial:
        return max(sorted(counts.keys() - {"float32"}), key=counts.__getitem__)
    if "uint8" not in counts and max(typical.values()) <= 8 * min(typical.values()):
        return "float32"
    odd, other = (int(rows.argmax()) for rows in (types == partial[0], types != partial[0]))
    raise ValueError(
        f"the images have no common scale: {name(odd)} is {types[odd]} with values up to {peaks[odd]:g}, "
        f"but {name(other)} is {types[other]}. Save them all at one depth"
    )


def _as_type(image: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if image.dtype != dtype and dtype.kind == "u":
        white = WHITES[dtype.name]
        image = (image * (white / WHITES[image.dtype.name])).round().clip(0, white)
    return image.astype(dtype, copy=False)


def _in_parallel(function: Callable[[int], T], items: Sequence[int], chunk: int) -> Iterator[T]:
    import grain  # Slow to import.

    def apply(start: int) -> list[T] | ValueError:
        try:
            return [function(item) for item in items[start : start + chunk]]
        except ValueError as error:  # Grain would append its own call stack to the message.
            return error

    options = grain.ReadOptions(num_threads=4, prefetch_buffer_size=4)
    starts = range(0, len(items), chunk)
    for results in grain.MapDataset.source(starts).map(apply).to_iter_dataset(options) if starts else ():
        if isinstance(results, ValueError):
            raise results
        yield from results
