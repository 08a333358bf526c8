"""ODDL: a task-free mixture that grows when a discrepancy estimate says that the stream has changed."""

from typing import TYPE_CHECKING

from continual_jax.lazy import lazy_names
from oddl_jax.expansion import class_distance, discrepancy, should_expand, zero_one
from oddl_jax.selection import diversity_scores

if TYPE_CHECKING:
    from oddl_jax.config import ODDLConfig
    from oddl_jax.estimator import ODDLClassifier
    from oddl_jax.learner import ODDL
    from oddl_jax.paper import PaperODDL

__all__ = [
    "ODDL",
    "ODDLClassifier",
    "ODDLConfig",
    "PaperODDL",
    "class_distance",
    "discrepancy",
    "diversity_scores",
    "should_expand",
    "zero_one",
]

__getattr__ = lazy_names(
    __name__, config=["ODDLConfig"], estimator=["ODDLClassifier"], learner=["ODDL"], paper=["PaperODDL"]
)
