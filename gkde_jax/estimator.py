"""GKDE behind scikit-learn's interface."""

from continual_jax.estimator import ContinualClassifier
from gkde_jax.method import GKDE


class GKDEClassifier(ContinualClassifier):
    """GKDE as a classifier. Each call to `fit` or `partial_fit` is one task.

    See `ContinualClassifier` for the arguments.
    """

    method_type = GKDE
