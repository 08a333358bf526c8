"""The scale of pixels."""

import numpy as np

from continual_jax.numerics import Array

_WHITE = {"uint8": 255, "uint16": 65535}


def fit_white(x: np.ndarray) -> np.ndarray:
    """What float pixels are divided by. 0 stands for unknown: the model has seen only bytes."""
    white = _WHITE.get(x.dtype.name, 255 if x.min() >= 0 and 1.5 < x.max() <= 255 else 1)
    return np.asarray(0 if x.dtype == np.uint8 else white)


def scaled(x: Array, white: Array) -> Array:
    """Brings pixels to the range 0 to 1, and leaves vectors alone."""
    if x.ndim != 4:
        return x
    guess = 1 + 254 * (x.max((1, 2, 3), keepdims=True) > 1.5)
    divisor = _WHITE.get(x.dtype.name) or white + (white == 0) * guess
    return x / (np.float32(divisor) if isinstance(divisor, int) else divisor.astype(np.float32))
