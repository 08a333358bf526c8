"""Test-then-train: each sample is predicted, and then learned."""

import collections
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from continual_jax.anytime import Batch, Follower
from continual_jax.devices import library_settings
from continual_jax.model import Model
from continual_jax.numerics.blas import one_blas_thread
from continual_jax.run.signals import stop_if_asked

# Learning needs no predictor, so it runs ahead while this many are fitted. Each holds a state.
_WORKERS = 2


def test_then_train(model: Model, x: Any, y: np.ndarray, fresh: bool) -> tuple[np.ndarray, Model]:
    """What a loop over single samples gives, with all the samples between two refits in one step.

    Returns:
      Each sample's predicted class number, and the model after them all. A `fresh` model, which has learned
      nothing, gives -1 for the first.
    """
    model, ones, answers = model.with_labels(y), np.ones(len(y), np.float32), np.full(len(y), -1)
    samples, done = Batch(x, model.class_numbers(y), ones), int(fresh)
    model = model.teach(x[:1], y[:1], ones[:1]) if fresh else model

    @library_settings()  # They hold for one thread only.
    def answer(before: Model, after: Model | None, rows: slice) -> Follower:
        if after is None or after.waiting is None:
            answers[rows] = next(before.scores(x[rows])).predict()
            return before.on_schedule.follower
        follower = (before.notes.follower or before.method.follower(before.state)).after(after.waiting, True)
        answers[rows] = follower.answers[rows.start - rows.stop :]
        return follower

    jobs: collections.deque[Future] = collections.deque()
    with one_blas_thread(), ThreadPoolExecutor(_WORKERS) as workers:
        while done < len(y):
            stop_if_asked()
            before = model.on_schedule.noted
            after, rows = _until_refit(model, before, samples, done)
            jobs.append(workers.submit(answer, before, after, rows))
            if len(jobs) > _WORKERS:
                jobs.popleft().result()
            model = (
                after.on_schedule
                if after and not model.opening
                else model.teach(x[rows], y[rows], ones[rows])
            )
            done = rows.stop
        followers = [job.result() for job in jobs]
    if followers and model.state is before.state:  # The next call goes on from here.
        model = model.but(notes=model.notes._replace(follower=followers[-1]))
    return answers, model


def _until_refit(model: Model, current: Model, samples: Batch, start: int) -> tuple[Model | None, slice]:
    """The rows that come before the next refit, and `current` with them waiting. None for a single row."""
    held = len(current.waiting.y) if current.waiting else 0
    end = min(len(samples.y), start + current.refits[0][-1].arrived - held)
    if model.opening:
        end = min(end, start + max(1, model.opening_size - len(model.opening.y)))
    if end == start + 1:
        return None, slice(start, end)
    after = current.queued(samples.rows(start, end))
    if (sooner := start + after.refits[0][0].arrived - held) < end:  # The method has found a change.
        end, after = sooner, current.queued(samples.rows(start, sooner))
    return after, slice(start, end)
