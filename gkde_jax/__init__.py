"""GKDE: a kernel-density loss, and a continual classifier built on a bank of kernel densities."""

from typing import TYPE_CHECKING

from continual_jax.lazy import lazy_names
from gkde_jax.density import kde_log_density
from gkde_jax.loss import kde_loss

if TYPE_CHECKING:
    from gkde_jax.config import GKDEConfig, PoolConfig
    from gkde_jax.estimator import GKDEClassifier
    from gkde_jax.method import GKDE, PaperGKDE

__all__ = ["GKDE", "GKDEClassifier", "GKDEConfig", "PaperGKDE", "PoolConfig", "kde_log_density", "kde_loss"]

__getattr__ = lazy_names(
    __name__, config=["GKDEConfig", "PoolConfig"], estimator=["GKDEClassifier"], method=["GKDE", "PaperGKDE"]
)
