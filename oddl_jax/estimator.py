"""ODDL behind scikit-learn's interface."""

from continual_jax.estimator import ContinualClassifier
from oddl_jax.learner import ODDL


class ODDLClassifier(ContinualClassifier):
    """ODDL as a classifier. It takes one stream, and the result does not depend on how the calls cut it.

    See `ContinualClassifier` for the arguments.
    """

    method_type = ODDL
