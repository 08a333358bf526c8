"""KDE scoring in scikit-learn."""

from collections.abc import Callable

import numpy as np
from sklearn.neighbors import KernelDensity

from benchmarks.speed import inputs


def scoring(*shape: int) -> Callable[[], np.ndarray]:
    z, _, anchors = inputs.kde_problem(*shape)
    # A tree prunes nothing in this many dimensions, so one leaf is fastest.
    models = [KernelDensity(bandwidth=inputs.BANDWIDTH, leaf_size=len(own)).fit(own) for own in anchors]
    return lambda: np.stack([model.score_samples(z) for model in models], 1)
