"""Keeps the predictor up to date between refits, as samples arrive."""

import dataclasses

import jax
import numpy as np

from continual_jax.anytime import Batch, Follower
from continual_jax.numerics.batching import capacity, pad_rows
from continual_jax.scores import class_table
from gkde_jax.config import PoolConfig
from gkde_jax.ridge.appending import STEP, Appended, Rows, append, nothing_appended
from gkde_jax.ridge.fitting import Fit
from gkde_jax.ridge.predictor import Pending, RidgePredictor
from gkde_jax.ridge.schedule import most_waiting

# A class with fewer samples than this joins the regression at once. Others wait for the end of a step.
_RARE = 16


@dataclasses.dataclass(frozen=True, eq=False)
class RidgeFollower(Follower):
    config: PoolConfig
    fit: Fit
    #: Each column's class number, and its weight with the samples since the fit.
    classes: tuple[int, ...]
    totals: np.ndarray
    columns: tuple[int, ...] = ()
    #: How many samples are part of the regression, after each number of them.
    settled: tuple[int, ...] = (0,)
    #: The latest `append`, and the number of samples that it had.
    appended: tuple[Appended, RidgePredictor, int] | None = None

    @classmethod
    def start(cls, config: PoolConfig, fit: Fit) -> "RidgeFollower":
        columns = np.asarray(fit.predictor.columns)
        known = np.flatnonzero(columns >= 0)
        return cls(
            fit.predictor,
            config,
            fit,
            tuple(known[np.argsort(columns[known])].tolist()),
            np.float64(fit.totals),
        )

    def after(self, samples: Batch, answering: bool = False) -> "RidgeFollower":
        classes, columns, settled = list(self.classes), list(self.columns), list(self.settled)
        totals, start = pad_rows(self.totals, len(self.totals) + len(samples.y) - len(columns)), len(columns)
        totals = totals.copy()
        for label, weight in zip(samples.y[start:].tolist(), samples.weights[start:].tolist(), strict=True):
            if label not in classes:
                classes.append(label)
            columns.append(column := classes.index(label))
            settled.append(
                len(columns) if totals[column] < _RARE or len(columns) % STEP == 0 else settled[-1]
            )
            totals[column] += weight
        fit, appended = self.fit, self.appended
        if len(classes) > len(fit.totals):
            fit, appended = _widened(fit, capacity(len(classes))), None
        if not appended or settled[-1] > self.settled[-1] or answering:
            size, bare = most_waiting(self.config, STEP), fit.predictor.replace(columns=None, components=None)
            padded = [pad_rows(samples.x, size), pad_rows(np.int32(columns), size, -1)]
            rows = Rows(*padded, pad_rows(samples.weights, size), pad_rows(np.int32(settled[:-1]), size))
            numbers = jax.device_put(fit._replace(predictor=bare))
            done, _, count = appended or (nothing_appended(numbers, size, self.config.correctors), None, 0)
            inputs = jax.device_put((rows, np.int32([count, len(columns), settled[-1]])))
            appended = *append(numbers, done, *inputs), len(columns)
        start = len(columns) // STEP * STEP
        weights = samples.weights[start:] * (np.arange(start, len(columns)) >= settled[-1])
        latest = Batch(samples.x[start:], np.array(columns[start:], np.int32), weights)
        predictor = _with_pending(*appended[:2], fit, classes, latest)
        counts = tuple(classes), totals[: len(fit.totals)], tuple(columns), tuple(settled)
        return RidgeFollower(predictor, self.config, fit, *counts, appended)

    @property
    def answers(self) -> np.ndarray:
        assert self.appended
        return np.array(self.classes)[np.asarray(self.appended[0].answers)[: self.appended[2]]]


def _with_pending(
    done: Appended, predictor: RidgePredictor, fit: Fit, classes: list[int], pending: Batch
) -> RidgePredictor:
    """Completes what `append` gave. Classes that have come since the fit join the last component."""
    columns, components = fit.predictor.columns, np.asarray(fit.predictor.components)
    if new := classes[columns.max() + 1 :]:
        columns = np.full(max(classes) + 1, -1, np.int32)
        columns[classes] = np.arange(len(classes))
        components = class_table([*components[:-1], [*components[-1][components[-1] >= 0], *new]])
    shares = pad_rows(pending.weights / fit.totals.sum(), STEP)
    latest = Pending(pad_rows(pending.x, STEP), pad_rows(pending.y, STEP, -1), shares, done.errors)
    return predictor.replace(columns=columns, components=components, pending=latest)


def _widened(fit: Fit, width: int) -> Fit:
    """With room for `width` classes."""
    old = fit.predictor
    spheres = old.spheres._replace(
        means=pad_rows(old.spheres.means, width), variances=pad_rows(old.spheres.variances, width)
    )
    wider = old.replace(
        weights=pad_rows(old.weights.T, width).T, boost=pad_rows(old.boost, width), spheres=spheres
    )
    return fit._replace(predictor=wider, totals=pad_rows(fit.totals, width))
