"""The point that is subtracted from vectors before they become float32."""

import numpy as np

# These rows, evenly spaced, show where a column's values lie.
_PROBES = 32
# A mean this many spreads from the median would cost 10 of a float32's 24 bits.
_FAR = 1024
# The spread of a column that is mostly one value. With it, any mean of 16-bit values is near enough.
_NOMINAL_SPREAD = 64


def unless_wild(means: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The `means` of `x`, but the median of a column whose mean a few wild values have carried off.

    Up to a quarter of the values may be wild. NaN is passed over.
    """
    x = x[:: -(-len(x) // _PROBES)]
    median = _quantile(x, 0.5)
    spread = _quantile(abs(x - median), 0.75)
    # The floor keeps rounding in the mean of large, nearly equal values from counting as wild.
    reach = _FAR * np.where(spread > 0, spread, _NOMINAL_SPREAD) + 1e-12 * abs(median)
    return np.where(abs(means - median) > reach, median, means)


def _quantile(x: np.ndarray, share: float) -> np.ndarray:
    """`np.nanquantile` with `method="lower"`, which would loop over the columns."""
    ranks = (share * ((~np.isnan(x)).sum(0) - 1)).astype(int)
    return np.take_along_axis(np.sort(x, axis=0), ranks[None], 0)[0]
