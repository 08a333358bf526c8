"""What the two defaults share as methods."""

import abc
import dataclasses
from collections.abc import Iterator

from continual_jax.anytime import Batch, Refit
from continual_jax.method import Method, State
from gkde_jax.adaptation import KDEAdaptation, plan
from gkde_jax.ridge import schedule
from gkde_jax.ridge.fitting import Fit
from gkde_jax.ridge.follower import RidgeFollower
from gkde_jax.ridge.predictor import RidgePredictor


class RidgeMethod(Method[State]):
    """Its config has a `pool`."""

    weighted = True
    saved_predictor = RidgePredictor

    @abc.abstractmethod
    def fit(self, state: State) -> Fit:
        """The regression on all that `state` has learned."""

    @abc.abstractmethod
    def merged(self, state: State) -> State:
        """The state with all its samples folded into anchors."""

    def adaptation(self, examples: Batch) -> KDEAdaptation | None:
        return plan(self.backbone, examples, self.config.seed) if self.backbone else None

    def predictor(self, state: State) -> RidgePredictor:
        return self.fit(state).predictor

    def without_samples(self, state: State) -> State:
        pool = dataclasses.replace(self.config.pool, keep_samples=False)
        return dataclasses.replace(self, config=dataclasses.replace(self.config, pool=pool)).merged(state)

    def refits(self, learned: int) -> Iterator[Refit]:
        return schedule.refits(self.config.pool, learned)

    def follower(self, state: State) -> RidgeFollower:
        return RidgeFollower.start(self.config.pool, self.fit(state))
