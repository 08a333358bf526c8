"""Prints what a saved model holds."""

from typing import Any

import jax
import numpy as np
from rich.filesize import decimal

from continual_jax.data.columns import Columns
from continual_jax.method import Parts
from continual_jax.storage.models import saved_config
from continual_jax.storage.store import Store
from continual_launch.methods import METHODS
from continual_launch.terminal import print_table
from gkde_jax.ridge.method import RidgeMethod


def print_model(store: Store) -> None:
    manifest, parts = store.load()
    labels, columns = manifest["labels"], Columns.saved_in(manifest)
    preset, settings, sizes = manifest.get("preset"), manifest["config"], None
    if manifest["method"] in METHODS:
        kind, config = saved_config(manifest, METHODS.values())
        preset = config.preset
        defaults, method = config.create(preset).flat(), kind.for_config(config)(config)
        settings = {name: value for name, value in config.flat().items() if value != defaults[name]}
        if isinstance(method, RidgeMethod) and manifest["format_version"] > 1:
            sizes = _class_sizes(method, parts, len(labels))
    facts = {
        "Method": manifest["method"],
        "Preset": preset,
        "Settings": ", ".join(f"{name}={value}" for name, value in settings.items()) or "the preset's",
        "Backbone": manifest["backbone"],
        "Input shape": " × ".join(map(str, manifest["input_shape"])),
        "Classes": f"{len(labels):,}",
        "Holds raw samples": "yes" if manifest["holds_raw_samples"] else "no",
        "Samples that --model skips": f"{len(parts['taught']['ids']) if 'taught' in parts else 0:,}",
        "Format": manifest["format_version"],
    }
    print_table(["Model", ""], facts.items())
    if columns:
        print_table(["Column", "Kind"], zip(columns.names, columns.kinds, strict=True))
    if sizes is None:
        print_table(["Class"], ([label] for label in sorted(labels)))
    else:
        rows = sorted(zip(labels, sizes, strict=True))
        print_table(["Class", "Samples"], ([label, f"{size:,.7g}"] for label, size in rows))
    print_table(["Part", "In memory"], ([name, _size(part)] for name, part in parts.items()))


def _class_sizes(method: RidgeMethod, parts: Parts, count: int) -> np.ndarray:
    """Each class's weight of samples: those of its groups, and those that wait for a refit."""
    state = method.merged(method.restore(parts, 1))  # Only the state's structure depends on the dimension.
    groups = jax.device_get(getattr(state, "summary", state).groups)
    sizes = np.bincount(groups.labels, groups.mass, count)
    if waiting := parts.get("waiting"):
        sizes += np.bincount(waiting["y"], waiting["weights"], count)
    return sizes


def _size(part: Any) -> str:
    return decimal(sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(part)))
