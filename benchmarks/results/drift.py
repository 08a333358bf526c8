"""Default ODDL on a stream whose labels change their meaning, and later get it back."""

from typing import Any

import numpy as np

from continual_jax.data import Dataset
from oddl_jax import ODDLClassifier

AFTER_CHANGE, AFTER_RETURN = 300, 150
#: Each variant's settings, and whether it starts again at each change.
VARIANTS = {
    "ODDL": ({}, False),
    "`max_components=1`": ({"max_components": 1}, False),
    "Fresh model": ({}, True),
}


def shuffled(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    order = np.random.default_rng(0).permutation(len(data.y_train))
    return data.x_train[order], data.y_train[order]


def drift_study(data: Dataset, variant: str, changed_rows: int) -> dict[str, Any]:
    """The classes must be numbered from 0."""
    (x, y), (config, told) = shuffled(data), VARIANTS[variant]
    change, same = len(y) // 2, np.arange(y.max() + 1)
    back = change + changed_rows
    phases = {
        "before": (0, change, change, same),
        "changed": (change, change + AFTER_CHANGE, back, np.roll(same, 1)),
        "returned": (back, back + AFTER_RETURN, back + AFTER_RETURN, same),
    }
    figures: dict[str, Any] = {}
    model = ODDLClassifier(config=config)
    for name, (start, test, end, meaning) in phases.items():
        model = ODDLClassifier(config=config) if told else model
        model.partial_fit(x[start:test], meaning[y[start:test]])
        figures[name] = model.score(data.x_test, meaning[data.y_test])
        if end > test:
            model.partial_fit(x[test:end], meaning[y[test:end]])
    events = [f"{event.kind} at {event.position:,}" for event in model.events_]
    return figures | {"change": change, "back": back, "events": events, "components": model.n_components_}
