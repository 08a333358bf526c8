"""Photos as a program holds them: paths, Pillow images, or arrays of any size."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath
from PIL import Image

from continual_jax.data.checks import as_inputs
from continual_jax.data.decoding import FORMATS, Shape, Source
from continual_jax.data.images import Images
from continual_jax.limits import SMALL_SIDE

_PHOTO = str | os.PathLike | Image.Image


def as_images(x: Any, shape: Shape | None, side: int | None = None) -> Any:
    """Photos as `Images`, which are checked now and decoded later. Other inputs are returned as they are.

    Args:
      x: any batch of inputs, or one path or Pillow image.
      shape: that of a model's inputs, or None for a model that has yet to begin.
      side: what a new model is asked to read its photos at.
    """
    if isinstance(x, Images):
        decodable = shape and len(shape) == 3 and shape[2] in (1, 3)
        return dataclasses.replace(x, image_shape=shape) if shape and decodable else x
    if isinstance(x, _PHOTO):
        x = [x]
    elif isinstance(x, Iterator) or (getattr(x, "ndim", 0) == 1 and np.asarray(x).dtype.kind in "OUT"):
        x = list(x)
    if isinstance(x, list | tuple) and any(isinstance(item, _PHOTO) for item in x):
        if shape and len(shape) == 1:
            raise ValueError(f"the model takes samples of shape {shape}, not images or text")
    elif not _need_resizing(x, shape):
        return x
    photos = [_held(item, f"X[{i}]") for i, item in enumerate(x)]

    def read(row: int) -> tuple[str, Source]:
        photo = photos[row]
        return (str(photo), _file_bytes(photo)) if isinstance(photo, epath.Path) else (f"X[{row}]", photo)

    return Images.scan(read, len(photos), shape or ((side, side) if side else None))


def _need_resizing(x: Any, shape: Shape | None) -> bool:
    """Whether these are arrays of images that differ in size, or photos of another size than the model's.

    A batch of small images that does not fit a model of small images is more likely a mistake.
    """
    if isinstance(x, list | tuple):
        shapes = {getattr(item, "shape", ()) for item in x}
    else:
        shapes = {getattr(x, "shape", ())[1:]}
    if not shapes or any(len(s) not in (2, 3) for s in shapes) or (shape and len(shape) != 3):
        return False
    if len(shapes) > 1:
        return True
    (given,) = shapes
    if not shape or shape[2] not in (1, 3) or given in (shape, shape[:2], (shape[2], *shape[:2])):
        return False
    # An image has two long sides: `[H,W,3]` is one photo without its batch axis, and not H grey strips.
    return sorted(given)[-2] > 4 and max(*given, *shape) > SMALL_SIDE


def _held(photo: Any, name: str) -> epath.Path | Image.Image | np.ndarray:
    """What is kept of a photo until it is decoded."""
    if isinstance(photo, str | os.PathLike):
        return epath.Path(photo).expanduser()
    if isinstance(photo, Image.Image):
        # Loading would leave every photo's full-size pixels in the caller's objects.
        unread = photo.format in FORMATS and getattr(photo, "tile", None) and not photo.tell()
        if unread and (path := getattr(photo, "filename", "")):
            return epath.Path(os.fsdecode(path))
        try:
            photo.load()  # Here, because loading is not safe in threads.
        except (OSError, ValueError, AssertionError) as error:
            raise ValueError(f"cannot read the image {name}: {str(error) or 'it is closed'}") from None
        if all(photo.size) and not photo.mode.startswith(("I", "F")):
            return photo
    if np.ndim(photo) not in (2, 3):
        raise ValueError(f"{name} is not a path, a Pillow image or an image's array: it is {photo!r:.60}")
    (pixels,) = as_inputs(np.asarray(photo)[None], name)
    if pixels.shape[2] not in ((1, 2, 3, 4) if pixels.dtype == np.uint8 else (1, 3)):
        raise ValueError(f"{name} is not a grey or a colour image: its shape is {pixels.shape}")
    return pixels


def _file_bytes(path: epath.Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        advice = "continual_jax.data.load_dataset reads folders" if os.path.isdir(path) else None
        raise ValueError(
            f"cannot read the image {str(path)!r:.200}: {error.strerror or error}. "
            f"{advice or 'Text in X is taken for the paths of image files'}"
        ) from None
