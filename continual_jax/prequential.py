"""Test-then-train: each sample is predicted, and then learned."""

from typing import Any

import numpy as np

from continual_jax.anytime import Batch
from continual_jax.model import Model
from continual_jax.run.signals import stop_if_asked


def test_then_train(model: Model, x: Any, y: np.ndarray, fresh: bool) -> tuple[np.ndarray, Model]:
    """What a loop over single samples gives, with all the samples between two refits in one step.

    Returns:
      Each sample's predicted class number, and the model after them all. A `fresh` model, which has learned
      nothing, gives -1 for the first.
    """
    model, ones, answers = model.with_labels(y), np.ones(len(y), np.float32), np.full(len(y), -1)
    samples, done = Batch(x, model.class_numbers(y), ones), int(fresh)
    model = model.teach(x[:1], y[:1], ones[:1]) if fresh else model
    while done < len(y):
        stop_if_asked()
        current = model.on_schedule.noted
        held = len(current.waiting.y) if current.waiting else 0
        end = min(len(y), done + current.refits[0][-1].arrived - held)
        if model.opening:
            end = min(end, done + max(1, model.opening_size - len(model.opening.y)))
        if alone := end == done + 1:
            answers[done] = next(model.scores(x[done:end])).predict()[0]
        else:
            ahead = current.queued(samples.rows(done, end))
            if (sooner := done + ahead.refits[0][0].arrived - held) < end:  # The method has found a change.
                end, ahead = sooner, current.queued(samples.rows(done, sooner))
            assert ahead.waiting
            follower = (ahead.notes.follower or ahead.method.follower(ahead.state)).after(ahead.waiting, True)
            answers[done:end] = follower.answers[held:]
            if end == len(y) and len(ahead.refits[0]) == 1:
                ahead = ahead.but(notes=ahead.notes._replace(follower=follower))
        model = (
            model.teach(x[done:end], y[done:end], ones[done:end])
            if alone or model.opening
            else ahead.on_schedule
        )
        done = end
    return answers, model
