"""Predicting at any time. Samples wait for the next refit, and until then a follower counts them."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from continual_jax.predictor import Predictor


class Batch(NamedTuple):
    """Samples that a model holds back, with their class numbers."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray

    def after(self, earlier: "Batch | None") -> "Batch":
        return Batch(*(np.concatenate(pair) for pair in zip(earlier or self.rows(0, 0), self, strict=True)))

    def take(self, rows: np.ndarray) -> "Batch":
        return Batch(*(column[rows] for column in self))

    def rows(self, start: int, stop: int | None = None) -> "Batch":
        return Batch(*(column[start:stop] for column in self))


class Refit(NamedTuple):
    """Once `arrived` samples are waiting, the first `learned` of them are learned."""

    arrived: int
    learned: int


def through(later: Iterable[Refit], count: int) -> list[Refit]:
    """The refits that `count` samples bring, and then the next."""
    found = []
    for refit in later:
        found.append(refit)
        if refit.arrived > count:
            break
    return found


@dataclasses.dataclass(frozen=True, eq=False)
class Follower:
    """A state's predictor, with the samples that are waiting."""

    predictor: Predictor

    def after(self, samples: Batch, answering: bool = False) -> "Follower":
        """With all of `samples`, which begin with those that it has. `answers` needs `answering`."""
        raise NotImplementedError

    @property
    def answers(self) -> np.ndarray:
        """The class number that each sample was given, just before it arrived."""
        raise NotImplementedError
