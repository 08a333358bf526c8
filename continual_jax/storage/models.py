"""A model as a manifest and parts, and the migration from older formats."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from continual_jax.anytime import Batch
from continual_jax.backbones import Backbone
from continual_jax.backbones.backbone import encode
from continual_jax.backbones.pixels import PixelScale, Spread
from continual_jax.backbones.vision import RECIPES
from continual_jax.data.columns import Columns
from continual_jax.method import Method, Parts
from continual_jax.model import Model
from continual_jax.numerics import PyTree
from continual_jax.numerics.trees import as_dictionaries
from continual_jax.settings import BackboneConfig, Config, fields
from continual_jax.storage.store import Store

# The command that made a model of format 1 must still match its config, where a default has changed.
_FORMAT_1_DEFAULTS = {"pool.ridge": 0.3, "backbone.precision": "float32"}


def model_parts(model: Model) -> Parts:
    # The opening is learned afresh when it is complete, so until then the rest only serves predictions.
    learned = model.on_schedule
    parts = {"backbone": learned.backbone.record, **model.method.parts(learned.state)}
    if len(model.taught):
        parts["taught"] = {"ids": model.taught}
    if model.method.saved_predictor:
        parts["predictor"] = model.predictor[1]
    held = {"opening": model.opening, "waiting": learned.waiting}
    return parts | {name: batch for name, batch in held.items() if batch}


def save_model(
    model: Model, store: Store, extra: dict[str, Any] | None = None, known: set[str] | None = None
) -> None:
    description = {
        "method": model.method.name,
        "preset": model.config.preset,
        "holds_raw_samples": model.holds_raw_samples,
        "config": model.config.flat(),
        "backbone": model.backbone.config.name,
        "input_shape": model.backbone.shape,
        "labels": model.labels.tolist(),
        "label_dtype": model.labels.dtype.name if model.labels.dtype.kind != "U" else "str",
    }
    if columns := model.on_schedule.backbone.columns:
        description["columns"] = columns._asdict()
    store.save(description | (extra or {}), model_parts(model), known)


def saved_config(manifest: dict[str, Any], kinds: Iterable[type[Method]]) -> tuple[type[Method], Config]:
    """Which of `kinds` a manifest is for, and its config."""
    kind = next((kind for kind in kinds if kind.name == manifest["method"]), None)
    if kind is None:
        raise ValueError(f"the saved model is of another method, {manifest['method']}")
    values = manifest["config"]
    if manifest["format_version"] > 1:
        return kind, kind.config_type.create(manifest["preset"], values)
    # Format 1 had one config for both forms of a method, and a setting in it that chose between them.
    preset = "paper" if values.get("embedding_dim") or values.get("components") == "neural" else "default"
    config_type = kind.config_type.kinds()[preset]
    values = {name: values[name] for name, _ in fields(config_type) if name in values}
    values = dict(values.items() - _FORMAT_1_DEFAULTS.items())
    return kind, kind.config_type.create(
        preset, values | ({} if config_type.FINE_TUNED_BACKBONE else {"backbone.fine_tune": False})
    )


def load_model(
    store: Store, kinds: Iterable[type[Method]], backbone: Any = None
) -> tuple[Model, dict[str, Any]]:
    """Opens a model of any of the given methods, and returns it with its manifest.

    `backbone` is the custom backbone that it was trained with, or a new place for its pretrained weights.
    """
    manifest, parts = store.load()
    kind, config = saved_config(manifest, kinds)
    if isinstance(backbone, str | os.PathLike):
        config = dataclasses.replace(
            config, backbone=dataclasses.replace(config.backbone, weights=os.fspath(backbone))
        )
    resolved = dataclasses.replace(config.backbone, name=manifest["backbone"])
    shape, old = tuple(manifest["input_shape"]), manifest["format_version"] == 1
    if old and manifest["config"]["backbone.fine_tune"] != resolved.fine_tune and resolved.name != "patches":
        resolved = dataclasses.replace(resolved, name="identity")  # A closed-form baseline saw the inputs.
    record = _backbone_from_format_1(parts["backbone"], resolved, shape) if old else parts["backbone"]
    if (columns := Columns.saved_in(manifest)) and "fill" not in record:  # It is from before gaps were taken.
        record = record | {"fill": record.get("origin", np.zeros(shape))}
    fitted = Backbone.restore(resolved, shape, record, backbone, columns)
    method = kind.for_config(config)(config, fitted)
    held: dict[str, Any] = {
        name: Batch(**{"weights": np.ones(len(parts[name]["y"]), np.float32)} | parts[name])
        for name in ("opening", "waiting")
        if name in parts
    }
    if old:
        parts = as_dictionaries(method.from_format_1(_with_optax_states(parts)))
    head = (
        method.saved_predictor.restore(jax.device_put(parts["predictor"])) if method.saved_predictor else None
    )
    held |= {"taught": parts["taught"]["ids"]} if "taught" in parts else {}
    labels = np.array(manifest["labels"], manifest["label_dtype"])
    state = method.restore(parts, fitted.dimension)
    return Model(method, fitted, state, labels, **held, fitted=head), manifest


def _backbone_from_format_1(record: PyTree, config: BackboneConfig, shape: tuple[int, ...]) -> PyTree:
    """Format 1 had no note of the pixels' range. It always cropped, and read no publisher's config."""
    white = float(record["white"])
    record = {name: value for name, value in record.items() if name != "white"}
    if len(shape) == 3:
        first = Spread(0.0, 255.0, 0) if white in (0, 255) else Spread(np.nan, np.nan, 0)
        native = np.array(0 if white == 0 else 2)
        record["pixels"] = PixelScale(
            np.array([255, 65535, white], np.float32), np.zeros((), np.float32), first, native
        )
    if config.name in RECIPES:
        record["publisher"] = encode([RECIPES[config.name].conventions._replace(squash=False), ""])
    return as_dictionaries(record)


def _with_optax_states(tree: PyTree) -> PyTree:
    """Format 1 kept Adam's moments as fields of its own."""
    if not isinstance(tree, dict):
        return tree
    if "first_moment" not in tree:
        return {name: _with_optax_states(value) for name, value in tree.items()}
    adam = {"count": tree["step"], "mu": tree["first_moment"], "nu": tree["second_moment"]}
    return {"variables": tree["variables"], "step": tree["step"], "optimiser": {"0": adam}}
