"""Keeps the predictor up to date between refits, as samples arrive."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from continual_jax.anytime import Batch, Follower
from continual_jax.numerics.batching import capacity, pad_rows
from continual_jax.numerics.blas import one_blas_thread
from continual_jax.scores import class_table
from gkde_jax.config import PoolConfig
from gkde_jax.ridge.appending import STEP, Appended, Rows, append, nothing_appended
from gkde_jax.ridge.fitting import Fit
from gkde_jax.ridge.predictor import Pending, RidgePredictor
from gkde_jax.ridge.schedule import most_waiting

# A class with fewer samples than this joins the regression at once. Others wait for the end of a step.
_RARE = 16


class _Progress(NamedTuple):
    """What the latest `append` gave, and the number of samples that it had."""

    done: Appended
    predictor: RidgePredictor
    samples: int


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
    appended: _Progress | None = None

    @classmethod
    def start(cls, config: PoolConfig, fit: Fit) -> "RidgeFollower":
        columns = np.asarray(fit.predictor.columns)
        known = np.flatnonzero(columns >= 0)
        return cls(
            fit.predictor,
            config,
            fit,
            tuple(known[np.argsort(columns[known])].tolist()),
            np.asarray(fit.totals, np.float64),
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
            numbered = samples._replace(y=np.array(columns, np.int32))
            appended = _appended(self.config, fit, appended, numbered, np.array(settled, np.int32))
        start = len(columns) // STEP * STEP
        weights = samples.weights[start:] * (np.arange(start, len(columns)) >= settled[-1])
        latest = Batch(samples.x[start:], np.array(columns[start:], np.int32), weights)
        predictor = _with_pending(appended, fit, classes, latest)
        counts = tuple(classes), totals[: len(fit.totals)], tuple(columns), tuple(settled)
        return RidgeFollower(predictor, self.config, fit, *counts, appended)

    @property
    def answers(self) -> np.ndarray:
        assert self.appended
        return np.array(self.classes)[np.asarray(self.appended.done.answers)[: self.appended.samples]]


def _appended(
    config: PoolConfig, fit: Fit, before: _Progress | None, samples: Batch, settled: np.ndarray
) -> _Progress:
    size, (x, columns, weights) = most_waiting(config, STEP), samples
    rows = Rows(
        pad_rows(x, size), pad_rows(columns, size, -1), pad_rows(weights, size), pad_rows(settled[:-1], size)
    )
    fit = fit._replace(predictor=fit.predictor.replace(columns=None, components=None, known_samples=None))
    counts = np.array([before.samples if before else 0, len(x), settled[-1]], np.int32)
    done = None
    if 2 * (len(x) - counts[0]) < size:
        done = before.done if before else nothing_appended(fit, size, config.correctors)
    with one_blas_thread(len(fit.factor)):
        done, predictor = jax.block_until_ready(append(fit, done, config.correctors, rows, counts))
    return _Progress(done, predictor, len(x))


def _with_pending(appended: _Progress, fit: Fit, classes: list[int], pending: Batch) -> RidgePredictor:
    """Completes what `append` gave. Classes that have come since the fit join the last component."""
    columns, components = fit.predictor.columns, np.asarray(fit.predictor.components)
    if new := classes[columns.max() + 1 :]:
        columns = np.full(max(classes) + 1, -1, np.int32)
        columns[classes] = np.arange(len(classes))
        components = class_table([*components[:-1], [*components[-1][components[-1] >= 0], *new]])
    shares = pad_rows(pending.weights / fit.totals.sum(), STEP)
    latest = Pending(pad_rows(pending.x, STEP), pad_rows(pending.y, STEP, -1), shares, appended.done.errors)
    known = fit.predictor.known_samples
    return appended.predictor.replace(
        columns=columns, components=components, known_samples=known, pending=latest
    )


def _widened(fit: Fit, width: int) -> Fit:
    """With room for `width` classes."""
    old = fit.predictor
    spheres = old.spheres._replace(
        means=pad_rows(old.spheres.means, width), variances=pad_rows(old.spheres.variances, width)
    )
    noise = fit.noise._replace(means=pad_rows(fit.noise.means, width))
    by_class = {name: pad_rows(getattr(old, name), width) for name in ("boost", "priors")}
    parts = {"spheres": spheres, "discriminants": old.discriminants._replace(means=noise.means)}
    wider = old.replace(weights=pad_rows(old.weights.T, width).T, **parts, **by_class)
    return fit._replace(predictor=wider, totals=pad_rows(fit.totals, width), noise=noise)
