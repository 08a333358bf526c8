"""GKDE: a kernel-density loss, and a continual classifier built on a bank of kernel densities."""

from typing import TYPE_CHECKING

from continual_jax.lazy import lazy_names
from gkde_jax.density import kde_log_density
from gkde_jax.loss import kde_loss

if TYPE_CHECKING:
    from gkde_jax.config import GKDEConfig, PoolConfig
    from gkde_jax.estimator import GKDEClassifier
    from gkde_jax.learner import GKDE
    from gkde_jax.pool import AnchorPool

__all__ = ["GKDE", "AnchorPool", "GKDEClassifier", "GKDEConfig", "PoolConfig", "kde_log_density", "kde_loss"]

__getattr__ = lazy_names(
    __name__,
    {
        "AnchorPool": "pool",
        "GKDE": "learner",
        "GKDEClassifier": "estimator",
        "GKDEConfig": "config",
        "PoolConfig": "config",
    },
)
