"""What both depths of `patches` do with windows on an image."""

import numpy as np

# Both were tuned on validation data.
_WIDTH = 0.5  # A window's standard deviation, in cells.
_CONTRAST_FLOOR = 0.1  # Of the mean contrast.


def sample_patches(images: np.ndarray, size: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` flattened patches, from anywhere in `[N,H,W,C]` images."""
    windows = np.lib.stride_tricks.sliding_window_view(images, (size, size), axis=(1, 2))
    chosen = tuple(rng.integers(n, size=count) for n in windows.shape[:3])
    return windows[chosen].transpose(0, 2, 3, 1).reshape(count, -1)


def contrast_floor(patches: np.ndarray) -> float:
    """Added to a patch's variance before it is normalised, so that flat ones are not scaled up to noise."""
    if not (contrast := patches.var(1).mean()):
        raise ValueError("the patches backbone cannot be fitted: the stream's first images are blank")
    return _CONTRAST_FLOOR * contrast


def pooling(positions: int, cells: int) -> np.ndarray:
    """`[cells, positions]` Gaussian averaging weights. They overlap, so small shifts change little."""
    centres = (np.arange(cells) + 0.5) * positions / cells - 0.5
    weights = np.exp(-0.5 * ((np.arange(positions) - centres[:, None]) * cells / positions / _WIDTH) ** 2)
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)
