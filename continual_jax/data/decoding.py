"""One image's pixels: upright, and at the depth that it has."""

import contextlib
import io
import re
import struct
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION, SAMPLEFORMAT

from continual_jax.data.metadata import orientation, strip_metadata
from continual_jax.limits import MAX_FILE_PIXELS

Shape = tuple[int, ...]
#: A file's bytes, a loaded Pillow image of 8 bits, or finite `[H,W,C]` pixels.
Source = bytes | Image.Image | np.ndarray

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
#: The types that files decode to, and the value of white in a file that uses its whole range.
WHITES = {"uint8": 255, "uint16": 65535, "float32": 1}
# Cut-off files of these formats fail to open, so that they need not be decoded to be checked.
_CHECKED_ON_OPENING = ("JPEG", "PNG", "WEBP")
_LUMA = np.array([[0.299], [0.587], [0.114]])
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Facts(NamedTuple):
    """`depth` is an index into `WHITES`. `peak` is the highest value, taken as 255 in an 8-bit file."""

    height: int
    width: int
    grey: bool
    depth: int
    peak: float


def inspect(name: str, source: Source) -> Facts:
    """Checks that the file is whole, and describes the upright image."""
    with _opened(name, source) as (image, turn):
        deep = isinstance(image, np.ndarray)
        height, width = image.shape[:2] if deep else image.size[::-1]
        size = (width, height) if 5 <= turn <= 8 else (height, width)
        if deep:
            return Facts(*size, image.shape[2] == 1, list(WHITES).index(image.dtype.name), image.max())
        if image.format not in _CHECKED_ON_OPENING:
            image.load()
        return Facts(*size, image.mode in ("1", "L", "LA"), 0, 255)


def decode(name: str, source: Source, shape: Shape, squash: bool = False) -> np.ndarray:
    """The upright image, scaled and cropped about its centre to `shape`, or else squashed to it.

    An 8-bit file gives `uint8`. A deeper one keeps its values, as `uint16` if they are, else as `float32`.
    """
    height, width, channels = shape

    def fit(plane: Image.Image) -> np.ndarray:
        plane = plane.transpose(_UPRIGHT[turn]) if turn in _UPRIGHT else plane
        if plane.size != (width, height):
            plane = (Image.Image.resize if squash else ImageOps.fit)(
                plane, (width, height), Image.Resampling.BICUBIC
            )
        return np.asarray(plane)

    with _opened(name, source) as (image, turn):
        if isinstance(values := image, np.ndarray):
            planes = values @ _LUMA if values.shape[2] > channels else values
            fitted = np.dstack(
                [fit(Image.fromarray(p)) for p in planes.astype(np.float32).transpose(2, 0, 1)]
            )
            fitted = fitted.clip(values.min(), values.max())  # Bicubic weights overshoot at edges.
            fitted = fitted.round() if values.dtype == np.uint16 else fitted
            return np.broadcast_to(fitted, shape).astype(values.dtype)
        image.draft(None, (2 * max(height, width),) * 2)  # Lets JPEG skip detail that would be scaled away.
        opaque: Image.Image = image
        if image.has_transparency_data:
            opaque = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return fit(opaque.convert("L" if channels == 1 else "RGB")).reshape(shape)


@contextlib.contextmanager
def _opened(name: str, source: Source) -> Iterator[tuple[Any, int]]:
    """The image as it is stored, or a deep one's values, and its orientation."""
    if isinstance(source, np.ndarray):
        planes = source[..., 0] if source.shape[2] == 1 else source
        yield Image.fromarray(planes) if source.dtype == np.uint8 else _as_deep(source), 1
    elif isinstance(source, Image.Image):
        yield source, orientation(source.info)
    else:
        with _opened_file(name, source) as opened:
            yield opened


@contextlib.contextmanager
def _opened_file(name: str, data: bytes) -> Iterator[tuple[Any, int]]:
    try:
        bare, metadata = strip_metadata(data)
        with Image.open(io.BytesIO(bare), formats=FORMATS) as image:
            if image.width * image.height > MAX_FILE_PIXELS:
                raise ValueError(f"it has more than {MAX_FILE_PIXELS:,} pixels")
            if image.format == "JPEG2000" and data.rfind(b"\xff\xd9") < 0:  # It may decode without its end.
                raise EOFError
            turn, values = orientation(image.info | metadata), _deep_values(image, bare)
            yield image if values is None else values, turn
        return
    except Image.UnidentifiedImageError:
        cause = f"it is damaged, or is not {', '.join(FORMATS)}"
        if data.startswith((b"II", b"MM")):
            cause = "it is damaged, or has samples such as float64 or float colour: save those in an .npz"
    except (EOFError, struct.error):
        cause = "it is cut off"
    except (OSError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError) as error:
        cause = str(error)
    raise ValueError(f"cannot read the image {name}: {cause}")


def _deep_values(image: ImageFile.ImageFile, data: bytes) -> np.ndarray | None:
    """`[H,W,1 or 3]` stored values as `uint16` or `float32`, or `None` if they are unsigned bytes."""
    arguments = _arguments(image.tile[0]) if image.tile else ("",)
    tags = getattr(image, "tag_v2", {})
    signed = 2 in tags.get(SAMPLEFORMAT, ())
    if tags.get(PLANAR_CONFIGURATION) == 2 and tags.get(BITSPERSAMPLE, ())[1:2] == (16,):
        raise ValueError("its 16-bit colours are in separate planes: save them interleaved")
    if arguments[0] in ("I;16BS", "I;32BS", "F;32BF") and image.tile[0].codec_name == "libtiff":
        # libtiff has put the bytes in native order already, which Pillow 11 overlooks.
        image.tile = [image.tile[0]._replace(args=(arguments[0].replace("B", "N"), *arguments[1:]))]
    if image.format == "PPM" and image.tile[0].codec_name != "raw" and arguments[1:] > (255,):
        values = _netpbm_values(image, data)
    elif re.fullmatch(r"(RGB[AX]?|LA);16[BLN]", str(arguments[0])):
        values = _colour_values(image, data)
    elif image.mode == "I":  # Pillow's one 32-bit type is signed. It also holds 16-bit PGM.
        values = np.asarray(image).view(np.int32 if signed else np.uint32)
        values = values.astype(np.uint16) if image.format == "PPM" else values
    elif image.mode == "F" or image.mode.startswith("I;16"):
        values = np.asarray(image)
    elif signed:
        values = np.asarray(image).view(np.int8)
    else:
        return None
    if not np.isfinite(values).all():
        raise ValueError("it holds NaN or infinite values")
    return _as_deep(values)


def _as_deep(values: np.ndarray) -> np.ndarray:
    return np.atleast_3d(values).astype(np.uint16 if values.dtype.name == "uint16" else np.float32)


def _arguments(tile: Any) -> tuple[Any, ...]:
    """A decoder's arguments. Most decoders take the layout of a pixel's bytes first."""
    return tile.args if isinstance(tile.args, tuple) else (tile.args,)


def _netpbm_values(image: ImageFile.ImageFile, data: bytes) -> np.ndarray:
    """Pillow would stretch these, and reduce colours to 8 bits."""
    shape, body = (image.height, image.width, len(image.getbands())), data[image.tile[0].offset :]
    if image.tile[0].codec_name == "ppm_plain":
        values = np.array(re.sub(rb"#.*", b"", body).split()).astype(np.int64)
    else:
        values = np.frombuffer(body, ">u2", len(body) // 2)
    if len(values) < np.prod(shape):
        raise EOFError
    return values[: np.prod(shape)].astype(np.uint16).reshape(shape)


def _colour_values(image: ImageFile.ImageFile, data: bytes) -> np.ndarray:
    """Pillow keeps the high byte of 16-bit colours. Told the other byte order, it keeps the low one."""

    def swapped(layout: str) -> str:
        is_little = layout[-1] == "L" or (layout[-1] == "N" and sys.byteorder == "little")
        return "RGBA" if layout == "LA;16B" else layout[:-1] + "LB"[is_little]

    grey = _arguments(image.tile[0])[0] == "LA;16B"  # As RGBA, its low bytes are the second and the fourth.
    again = Image.open(io.BytesIO(data), formats=FORMATS)
    again.tile = [t._replace(args=(swapped(_arguments(t)[0]), *_arguments(t)[1:])) for t in again.tile]
    high, low = np.asarray(image, np.uint16) << 8, np.asarray(again)
    values = high[..., 2:] | low[..., 1::2] if grey else high | low
    if image.mode != "RGBA":
        return values
    return (65535 - (65535 - values[..., :-1]) * (values[..., -1:] / 65535)).round().astype(np.uint16)
