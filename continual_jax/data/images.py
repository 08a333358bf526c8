"""Encoded images that are decoded only when they are needed, so that a data set may exceed memory."""

import collections
import contextlib
import dataclasses
import hashlib
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from PIL import Image, ImageOps

from continual_jax.devices import by_shares
from continual_jax.limits import MAX_FILE_PIXELS, SMALL_SIDE

T = TypeVar("T")
Shape = tuple[int, ...]

PHOTO_SIDE = 256
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_BATCH_BYTES = 1 << 25


@dataclasses.dataclass(frozen=True)
class Images:
    """Stands in for a `uint8` array `[N,H,W,C]`. Indexing selects rows, and `np.asarray` decodes them.

    Attributes:
      read: gives a source row's name and encoded bytes.
      rows: the source rows that this holds.
      hashes: `[N,16]`, a hash of each one's bytes.
      image_shape: what they are decoded to.
    """

    read: Callable[[int], tuple[str, bytes]]
    rows: np.ndarray
    hashes: np.ndarray
    image_shape: Shape

    @classmethod
    def scan(cls, read: Callable[[int], tuple[str, bytes]], count: int, shape: Shape | None) -> "Images":
        """Reads every header, so that most bad files are named before any training.

        `shape` is what to decode to. It may be just a height and a width, and the default suits the files.
        """

        def inspect(row: int) -> list[int]:
            name, data = read(row)
            with _opened(name, data) as image:
                sideways = image.format != "PNG" and image.getexif().get(0x0112, 1) > 4
                size = image.size if sideways else image.size[::-1]
                grey = image.mode in _GREY_MODES
                image.verify()
            return [*size, grey, *hashlib.sha256(data).digest()[:16]]

        facts = by_shares(
            lambda share: np.array([*_in_parallel(inspect, range(count)[share], 256)], np.int32), count
        )
        sizes, greys, hashes = facts[:, :2], facts[:, 2], facts[:, 3:].astype(np.uint8)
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
        return cls(read, np.arange(count), hashes, shape)

    @property
    def shape(self) -> Shape:
        return len(self), *self.image_shape

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: slice | np.ndarray) -> "Images":
        return dataclasses.replace(self, rows=self.rows[index], hashes=self.hashes[index])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.concatenate([np.zeros((0, *self.image_shape), np.uint8), *self.batches()], dtype=dtype)

    def batches(self) -> Iterator[np.ndarray]:
        """Decodes in threads, a bounded number of batches ahead of the caller."""
        size = min(512, 1 << max(0, (_BATCH_BYTES // int(np.prod(self.image_shape))).bit_length() - 1))

        def batch(start: int) -> np.ndarray:
            return np.stack(
                [
                    decode(*self.read(row), self.image_shape)
                    for row in self.rows[start : start + size].tolist()
                ]
            )

        return _in_parallel(batch, range(0, len(self), size), 1)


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


@contextlib.contextmanager
def _opened(name: str, data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_FILE_PIXELS:
                raise ValueError(f"it has more than {MAX_FILE_PIXELS:,} pixels")
            yield image
    except Image.UnidentifiedImageError:
        raise ValueError(f"cannot read the image {name}: it is not {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {name}: {error}") from None


def decode(name: str, data: bytes, shape: Shape) -> np.ndarray:
    """The image as a viewer shows it, scaled and cropped about its centre to `shape`."""
    height, width, channels = shape
    with _opened(name, data) as image:
        image.draft(None, (2 * max(height, width),) * 2)  # Lets JPEG skip detail that would be scaled away.
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I") or image.mode == "F":
            # Pillow would clip these to 255 instead of scaling them.
            values = np.asarray(image)
            white = 65535 if image.mode != "F" else 1 if values.max() <= 1.5 else 255
            image = Image.fromarray(np.clip(values * (255 / white), 0, 255).round().astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        if image.size != (width, height):
            image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
        return np.asarray(image).reshape(shape)
