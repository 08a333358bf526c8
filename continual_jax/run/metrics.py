"""The three accuracies, and forgetting."""

import numpy as np

from continual_jax.scores import Scores


def accuracy(scores: Scores, labels: np.ndarray) -> float:
    """The share of correct predictions, one sample at a time."""
    return float(np.mean(scores.predict() == labels))


def grouped_accuracy(scores: Scores, labels: np.ndarray) -> float:
    """The accuracy on one task when a single component, the best on average, answers for all of it."""
    return float(np.mean(scores.predict(int(scores.route.mean(0).argmax())) == labels))


def best_component(scores: Scores, labels: np.ndarray, classes: np.ndarray) -> int:
    """The component that tells a task's `classes` apart best. Give it training samples."""
    hits = [np.sum(scores.predict(k, classes) == labels) for k in range(len(scores.classes))]
    return int(np.argmax(hits))


def within_task_accuracy(scores: Scores, labels: np.ndarray, component: int, classes: np.ndarray) -> float:
    """The accuracy on one task when its component and its classes are given."""
    return float(np.mean(scores.predict(component, classes) == labels))


def forgetting(accuracy_matrix: np.ndarray) -> np.ndarray:
    """A task's best earlier accuracy less its final one, for each task but the last where both were measured.

    Row i of the matrix holds each task's accuracy after stage i, and NaN where there is none.
    """
    losses = np.fmax.reduce(accuracy_matrix[:-1, :-1], axis=0, initial=np.nan) - accuracy_matrix[-1, :-1]
    return losses[np.isfinite(losses)]
