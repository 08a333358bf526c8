"""Array tools that know nothing of any method: linear algebra, padding, batching, moments and hashes."""

from typing import Any

import jax
import numpy as np

Array = jax.Array | np.ndarray
PyTree = Any
