"""Corrects a model without its old data: drops or renames classes, takes samples back, or adds another."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from continual_jax.backbones.extraction import host_features
from continual_jax.data import Inputs, in_batches
from continual_jax.data.checks import as_labels, label_key
from continual_jax.method import Correctable
from continual_jax.model import Model
from continual_jax.numerics.batching import pad_rows
from continual_jax.run import taught

# A class's weight is a float32 sum, so it may differ by this share from that of its samples.
_ROUNDING = 1e-5


def forget(model: Model, labels: Any) -> Model:
    """The model without these classes."""
    labels = [labels] if isinstance(labels, str) or not np.iterable(labels) else list(labels)
    return _without(_settled(model), _numbers(model, as_labels(labels, len(labels), "labels")))


def rename(model: Model, mapping: Mapping[Any, Any]) -> Model:
    """All are renamed at once, so two labels can swap. Classes that end with one label are joined."""
    _method(model)
    names = model.labels.tolist()
    for number, name in zip(
        _numbers(model, as_labels(list(mapping), len(mapping), "mapping")), mapping.values(), strict=True
    ):
        names[number] = name
    renamed = as_labels(names, len(names), "the renamed model")
    firsts: dict[Any, int] = {}
    homes = [firsts.setdefault(label_key(name), i) for i, name in enumerate(renamed.tolist())]
    record = taught.renamed(model.taught, model.labels, renamed)
    if len(firsts) == len(names):
        return model.but(
            labels=renamed, taught=record, fitted=model.fitted, notes=model.notes._replace(draft=None)
        )
    kept, numbers = np.unique(homes, return_inverse=True)
    return _renumbered(_settled(model).but(taught=record), numbers, renamed[kept])


def unlearn(model: Model, x: Inputs, y: np.ndarray, weights: np.ndarray) -> Model:
    """The model without samples that it was taught. A class that has none left is dropped."""
    model, real = _settled(model), np.flatnonzero(weights)
    ids = taught.sample_ids(x, y)[real] if len(model.taught) else model.taught
    x, numbers, weights = x[real], _numbers(model, y[real]), weights[real]
    totals = _totals(model)
    left = totals - np.bincount(numbers, weights, len(totals))
    if (short := left < -_ROUNDING * totals).any():
        number = short.argmax()
        raise ValueError(
            f"cannot take back {totals[number] - left[number]:g} samples of {model.labels[number].item()!r}: "
            f"the model has only {totals[number]:g}"
        )
    emptied = (left <= _ROUNDING * totals) & (totals > 0)
    _keep_some(totals, ~emptied)
    if not weights.any():
        return model
    features = host_features(model.backbone.for_learning, in_batches(model.backbone.view(x)))
    state = _method(model).unlearn(model.state, features, numbers, weights)
    record = model.taught[~np.isin(taught.ids_in(model.taught), ids)]
    return _without(_with_state(model, state, model.labels, record), np.flatnonzero(emptied))


def merge(model: Model, other: Model) -> Model:
    """One model of all that both have learned, with the settings of the first."""
    if type(other.method) is not type(model.method):
        kinds = (f"{m.method.name} with preset={m.config.preset}" for m in (model, other))
        raise ValueError("cannot merge a model of {} and one of {}".format(*kinds))
    model, other = _settled(model), _settled(other)
    shift = model.backbone.shift_from(other.backbone)
    # A few samples may be at both sites by chance.
    shared = np.isin(taught.ids_in(other.taught), taught.ids_in(model.taught)).sum()
    if 2 * shared > min(len(model.taught), len(other.taught)):
        raise ValueError(
            f"both models were taught the same {shared:,} samples, which would count twice: "
            "start each site with --backbone_from, and not --model"
        )
    model = model.with_labels(other.labels)
    numbers = model.class_numbers(other.labels)
    state = _method(model).merge(model.state, other.state, numbers, shift)
    return _with_state(
        model, state, model.labels, np.r_[model.taught, taught.renumbered(other.taught, numbers)]
    )


def _method(model: Model) -> Correctable:
    if not isinstance(model.method, Correctable):
        raise ValueError(
            f"corrections are for default GKDE and default ODDL, not {model.method.name} "
            f"with preset={model.config.preset}"
        )
    return model.method


def _settled(model: Model) -> Model:
    """With its backbone fitted for good, and every sample in its state."""
    _method(model)
    return (model.end_task() if model.opening else model).caught_up


def _numbers(model: Model, labels: np.ndarray) -> np.ndarray:
    if ((numbers := model.class_numbers(labels)) < 0).any():
        raise ValueError(f"the model has no class {labels[numbers.argmin()].item()!r}")
    return numbers


def _totals(model: Model) -> np.ndarray:
    return pad_rows(_method(model).class_weights(model.state), len(model.labels))


def _keep_some(totals: np.ndarray, kept: np.ndarray) -> None:
    if not totals[kept].any():
        raise ValueError("that would leave the model with no samples: start a new one")


def _without(model: Model, dropped: np.ndarray) -> Model:
    kept = ~np.isin(np.arange(len(model.labels)), dropped)
    if kept.all():
        return model
    _keep_some(_totals(model), kept)
    return _renumbered(model, np.where(kept, kept.cumsum() - 1, -1), model.labels[kept])


def _renumbered(model: Model, numbers: np.ndarray, labels: np.ndarray) -> Model:
    state = _method(model).relabel(model.state, numbers)
    return _with_state(model, state, labels, taught.renumbered(model.taught, numbers))


def _with_state(model: Model, state: Any, labels: np.ndarray, record: np.ndarray) -> Model:
    state = model.method.grow(state, model.backbone.dimension, len(labels))
    return model.but(state=state, labels=labels, taught=record)
