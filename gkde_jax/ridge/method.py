"""What the two defaults share as methods."""

import abc
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from continual_jax.anytime import Batch, Refit
from continual_jax.method import Correctable, State
from gkde_jax.adaptation import KDEAdaptation, plan
from gkde_jax.ridge import schedule
from gkde_jax.ridge.editing import Draft
from gkde_jax.ridge.fitting import Fit
from gkde_jax.ridge.follower import RidgeFollower
from gkde_jax.ridge.predictor import RidgePredictor


class RidgeMethod(Correctable[State]):
    """Its config has a `pool`."""

    weighted = True
    saved_predictor = RidgePredictor

    @abc.abstractmethod
    def fit(self, state: State) -> Fit:
        """The regression on all that `state` has learned."""

    @abc.abstractmethod
    def merged(self, state: State) -> State:
        """The state with all its samples folded into anchors."""

    @abc.abstractmethod
    def draft(self, state: State) -> Draft:
        """The summary of all that `state` has learned, to correct."""

    @abc.abstractmethod
    def from_draft(self, draft: Draft, state: State) -> State:
        """`state` with a corrected summary. The groups that it cannot keep apart are joined."""

    def class_weights(self, state: State) -> np.ndarray:
        draft = self.draft(state)
        return np.bincount(draft.labels, draft.mass)

    def relabel(self, state: State, numbers: np.ndarray) -> State:
        draft = self.draft(state)
        labels = numbers[draft.labels]
        return self.from_draft(draft.but(labels=labels).only(labels >= 0), state)

    def unlearn(self, state: State, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> State:
        return self.from_draft(self.draft(state).minus(x, y, weights), state)

    def merge(
        self, state: State, other: State, numbers: np.ndarray, shift: Any = 0, one_task: bool = False
    ) -> State:
        ours, theirs = self.draft(state), self.draft_in_use(other)
        owners = theirs.owners + ours.owners.max(initial=-1) + (not one_task)
        return self.from_draft(
            ours.plus(theirs.but(owners=owners, labels=numbers[theirs.labels]), shift), state
        )

    def draft_in_use(self, state: State) -> Draft:
        """Without any groups that are set aside."""
        return self.draft(state)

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
