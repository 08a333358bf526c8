"""What a predictor says about a batch of samples."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from continual_jax.numerics.batching import pad_rows


class Scores(NamedTuple):
    """Scores from K components (task models, in GKDE), each of which knows up to c classes.

    Attributes:
      route: `[B,K]`, how well each component fits the sample. The highest one answers.
      within: `[B,K,c]`, each component's scores for its classes, `-inf` in unused slots. None if
        they are the `logits`.
      classes: `[K,c]`, the class in each slot, -1 if unused.
      logits: `[B,C]`, the log-probability of each class, up to a constant a row.
      familiarity: `[B]`, how much the sample is like those that were learned. Low means novel.
    """

    route: np.ndarray
    within: np.ndarray | None
    classes: np.ndarray
    logits: np.ndarray
    familiarity: np.ndarray

    @classmethod
    def from_components(cls, route: Any, within: Any, classes: np.ndarray) -> "Scores":
        """For independent components: P(class) = Σ_k P(k | x) P(class | x, k), which is GKDE's Eq. 1.

        `route` and `within` may be traced.
        """
        xp, maths = (np, special) if isinstance(route, np.ndarray) else (jnp, jax.nn)
        joint = maths.log_softmax(route, axis=1)[..., None] + maths.log_softmax(within, axis=2)
        # Row c lists class c's places in the flattened table.
        places = class_table([np.flatnonzero(classes == c) for c in range(classes.max() + 1)])
        terms = xp.where(places >= 0, joint.reshape(len(route), -1)[:, places], np.finfo(np.float32).min)
        logits = xp.where(places[:, 0] >= 0, maths.logsumexp(terms, axis=2), -np.inf)
        return cls(route, within, classes, logits, route.max(1))

    @classmethod
    def from_logits(
        cls, logits: np.ndarray, classes: np.ndarray, familiarity: np.ndarray | None = None
    ) -> "Scores":
        """For class scores that are comparable across components: the best class picks the component."""
        # One component may have nearly all the classes, so a padded [B,K,c] could be K times the logits.
        real = classes >= 0
        route = np.maximum.reduceat(logits[:, classes[real]], real.sum(1).cumsum() - real.sum(1), axis=1)
        return cls(route, None, classes, logits, route.max(1) if familiarity is None else familiarity)

    def predict(self, component: int | None = None, among: np.ndarray | None = None) -> np.ndarray:
        """Each sample's class, from its own best component unless one is given, and `among` some classes."""
        chosen = self.route.argmax(1) if component is None else np.full(len(self.route), component)
        rows, classes = np.arange(len(chosen)), self.classes[chosen]
        within = self.logits[rows[:, None], classes] if self.within is None else self.within[rows, chosen]
        allowed = classes >= 0 if among is None else np.isin(classes, among)
        return classes[rows, np.where(allowed, within, -np.inf).argmax(1)]

    def probabilities(self, num_classes: int | None = None) -> np.ndarray:
        """`[B,C]` class probabilities, with zeros for any more classes up to `num_classes`."""
        probabilities = special.softmax(self.logits.astype(np.float64), axis=1)
        return pad_rows(probabilities.T[:num_classes], num_classes or probabilities.shape[1]).T


def class_table(class_lists: Sequence) -> np.ndarray:
    """Lists of classes, one a component, as the padded `classes` array of `Scores`."""
    table = np.full((len(class_lists), max(map(len, class_lists))), -1)
    for row, classes in zip(table, class_lists, strict=True):
        row[: len(classes)] = classes
    return table
