"""Averaging over a grid of windows, as a matrix."""

import numpy as np

_WIDTH = 0.5  # A window's standard deviation, in cells. It was tuned on validation data.


def pooling(positions: int, cells: int) -> np.ndarray:
    """`[cells, positions]` Gaussian averaging weights. They overlap, so small shifts change little."""
    centres = (np.arange(cells) + 0.5) * positions / cells - 0.5
    weights = np.exp(-0.5 * ((np.arange(positions) - centres[:, None]) * cells / positions / _WIDTH) ** 2)
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)
