"""ODDL behind scikit-learn's interface."""

import jax

from continual_jax.devices import library_settings
from continual_jax.estimator import ContinualClassifier
from oddl_jax.events import Event
from oddl_jax.learner import ODDL
from oddl_jax.router import Router


class ODDLClassifier(ContinualClassifier):
    """ODDL as a classifier. It takes one stream, and the result does not depend on how the calls cut it.

    See `ContinualClassifier` for the arguments.
    """

    method_type = ODDL

    @property
    def events_(self) -> list[Event]:
        """The latest 1,024 changes that the default has found in the stream, oldest first."""
        return self._router.events.read()

    @property
    def n_components_(self) -> int:
        """The number of components, with those that are set aside."""
        if not isinstance(self.model_.method, ODDL):
            return self.model_.num_components
        return max(1, int(jax.device_get(self._router.prototypes).num_owners))

    @property
    def _router(self) -> Router:
        if not isinstance(self.model_.method, ODDL):
            raise AttributeError("the paper's method keeps no events")
        with library_settings():
            model = self.model_.on_schedule
            return model.refits[1].router
