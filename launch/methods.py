"""Every method, by name."""

from continual_jax.baselines import BASELINES
from continual_jax.learner import Learner
from gkde_jax import GKDE
from oddl_jax import ODDL

METHODS: dict[str, type[Learner]] = {"gkde": GKDE, "oddl": ODDL, **BASELINES}
