"""What the expansion loop needs from a mixture, whatever its components are made of."""

from typing import Protocol, Self

import jax
import numpy as np

from continual_jax.learner import Parts
from continual_jax.scores import Scores
from oddl_jax.expansion import Assessment
from oddl_jax.memory import Memory

PART_PREFIX = "component-"


class Mixture(Protocol):
    """Frozen components, and an evaluator that follows the memory."""

    @property
    def num_frozen(self) -> int: ...

    @property
    def num_components(self) -> int:
        """The components that take part in a prediction."""

    @property
    def holds_raw_samples(self) -> bool:
        """Whether any sample is kept outside the memory."""
        return False

    def embed(self, x: np.ndarray) -> np.ndarray:
        return x

    def generate(self, count: int) -> np.ndarray | None:
        return None

    def without_samples(self) -> Self:
        return self

    def train(self, memory: Memory, newest_class: int) -> None:
        """Updates the evaluator after a round of samples has arrived."""

    def assess(self, memory: Memory, key: jax.Array) -> Assessment:
        """Compares a full memory with the frozen components. There is at least one."""

    def expand(self, memory: Memory) -> None:
        """Freezes the evaluator. The memory is cleared next."""

    def retire(self, memory: Memory, leaving: np.ndarray) -> None:
        """Takes a last look at the samples that are about to leave the memory."""

    def copy(self) -> "Mixture":
        """A mixture that changes independently of this one."""

    def scores(self, x: np.ndarray) -> Scores:
        """Routes each sample (Eq. 9) and classifies it."""

    def tuned(self) -> Parts:
        """Whatever was chosen from the data in order to predict."""
        return {}

    def restore_tuned(self, parts: Parts) -> None:
        return None

    def parts(self) -> Parts: ...

    def restore(self, parts: Parts) -> None: ...
