"""The three accuracies, and the figures that follow from the accuracy matrix."""

from collections.abc import Sequence
from typing import Any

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


def accuracy_so_far(accuracy_matrix: np.ndarray, test_sizes: Sequence[int]) -> np.ndarray:
    """Each row's accuracy on all test samples of the tasks that it measured, or NaN if there are none."""
    sizes = np.isfinite(accuracy_matrix) * np.array(test_sizes)
    return np.nansum(accuracy_matrix * sizes, axis=1) / np.where(sizes.any(1), sizes.sum(1), np.nan)


def backward_transfer(accuracy_matrix: np.ndarray) -> float | None:
    """A task's final accuracy less that just after it arrived, averaged over tasks before the last stage."""
    changes = [
        column[-1] - earlier[0]
        for column in accuracy_matrix.T
        if len(earlier := column[:-1][np.isfinite(column[:-1])])
    ]
    return float(np.mean(changes)) if changes else None


def over_the_stream(results: dict[str, Any], within_stages: Sequence[Sequence[float]] = ()) -> dict[str, Any]:
    """The figures that need every stage to have been measured, and the curve that they come from.

    `within_stages` has the samples seen and the accuracy so far, for any tests between the stages' ends.
    """
    sizes = results["test_sizes"]
    matrix = np.array(results["accuracy_matrix"], float).reshape(-1, len(sizes))
    at_ends = accuracy_so_far(matrix, sizes)
    points = sorted(
        [*zip(np.cumsum(results["stage_sizes"]), at_ends, strict=True), *map(tuple, within_stages)]
    )
    samples, accuracies = np.array([point for point in points if np.isfinite(point[1])]).reshape(-1, 2).T
    whole = len(at_ends) > 0 and np.isfinite(at_ends).all()
    area = np.diff(samples, prepend=0) @ accuracies
    return {
        "average_incremental_accuracy": float(at_ends.mean()) if whole else None,
        "anytime_accuracy": float(area / samples[-1]) if whole else None,
        "backward_transfer": backward_transfer(matrix) if whole else None,
        "accuracy_curve": {"samples": samples.astype(int).tolist(), "accuracy": accuracies.tolist()},
    }
