"""Opens the defaults' pools of format 1.

That format saved no predictor. It merged the waiting samples one at a time and then solved, so this does too.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from continual_jax.method import Parts
from continual_jax.numerics.batching import BLOCK, padded_like
from continual_jax.numerics.moments import Groups, Ranges, add_to_means
from gkde_jax.config import PoolConfig
from gkde_jax.ridge import residuals
from gkde_jax.ridge.confidence import SLOPE, Confidence
from gkde_jax.ridge.fitting import fit
from gkde_jax.ridge.predictor import RidgePredictor
from gkde_jax.ridge.search import Choice
from gkde_jax.ridge.summary import Anchors, Summary, empty_summary

_DEFAULT_RIDGE = 0.3


def migrate(
    parts: Parts, prefix: str, config: PoolConfig, memory: Iterable[tuple] = (), block: int = BLOCK
) -> tuple[Summary, RidgePredictor]:
    """The summary and the predictor. `memory` has more waiting samples, each as `(x, owner, label)`."""
    anchors: dict[tuple[int, int], Any] = {}
    pool, noise, arrivals = parts["pool"], {}, defaultdict(list)
    for name, part in parts.items():
        for label in dict.fromkeys(part["labels"].tolist()) if name.startswith(prefix) else ():
            group, rows, own = (
                (int(name.split("-")[1]), label),
                part["labels"] == label,
                part["residual_labels"] == label,
            )
            anchors[group] = np.float64(part["points"][rows]), np.float64(part["counts"][rows])
            noise[group] = part["residuals"][own], part["residual_terms"][own]
    waiting = [
        *zip(*(pool.get("waiting", {}).get(key, ()) for key in ("x", "owners", "labels")), strict=True),
        *memory,
    ]
    for x, owner, label in waiting:
        arrivals[int(owner), int(label)].append(x)
    for lone in [group for group in arrivals if group not in anchors]:
        homes = [group for group in [*anchors, *arrivals] if group[1] == lone[1] and group != lone]
        if len(arrivals[lone]) == 1 and homes:
            arrivals[min(homes)] += arrivals.pop(lone)

    seen = [x for x, _, _ in waiting]
    ranges = Ranges(np.min([pool["low"], *seen], 0), np.max([pool["high"], *seen], 0))
    dimension, limit, scatter = len(pool["low"]), int(pool["limit"]), pool["scatter"]
    empty: Any = np.zeros((0, dimension)), np.zeros(0)
    keys = sorted({**anchors, **arrivals})
    sizes = [len(anchors.get(group, empty)[1]) + len(arrivals.get(group, ())) // 2 for group in keys]
    while arrivals and limit > 2 and np.minimum(sizes, limit).sum() > config.max_anchors:
        limit = limit * 3 // 4
    for group in keys if arrivals else ():
        (points, mass), x = anchors.get(group, empty), np.reshape(arrivals.get(group, []), (-1, dimension))
        if len(x):
            old = mass.sum(keepdims=True), (mass @ points / max(mass.sum(), 1))[None]
            offsets = np.asarray(add_to_means(*old, x, np.zeros(len(x), int), np.ones(len(x)))[2])
            scatter = scatter + np.float32(offsets.T @ offsets)
        room = max(512 - limit, limit)
        for start in range(0, max(len(x), 1), room):
            new = x[start : start + room]
            points, mass = _merge(np.r_[points, new], np.r_[mass, np.ones(len(new))], limit, ranges.scale)
        anchors[group] = points, mass

    blocks, masses = zip(*(anchors[group] for group in keys), strict=True)
    mass, index = np.concatenate(masses), np.repeat(np.arange(len(keys)), [len(m) for m in masses])
    means = np.array([m @ p / m.sum() for p, m in zip(blocks, masses, strict=True)])
    template = jax.eval_shape(lambda: empty_summary(config, dimension, len(keys), block))
    sums, terms = np.zeros(template.residuals.sums.shape), np.zeros(template.residuals.mass.shape)
    for number, group in enumerate(keys):
        for total, values in zip((sums, terms), noise.get(group, ()), strict=False):
            np.add.at(total, residuals.slot(np.asarray(number), np.arange(len(values))), values)
    summary = Summary(
        Anchors._make([np.concatenate(blocks), mass, np.ones_like(mass), index]),
        Groups._make([*np.array(keys).T, np.bincount(index, mass), means, len(keys)]),
        scatter,
        ranges,
        residuals.Residuals._make([sums, terms, terms]),
        limit,
        mass.sum(),
    )
    summary = padded_like(jax.tree.map(lambda a, b: np.asarray(a, b.dtype), summary, template), template)
    ridge = _DEFAULT_RIDGE if config.ridge is None else config.ridge
    tuned = {name: float(value) for name, value in (parts["tuned"] | {"ridge": ridge}).items()}
    # Its logits were linear in the scores, at any distance.
    linear = Confidence(*np.array([tuned.pop("temperature") / SLOPE, 0, 1e38, 2 * SLOPE], np.float32))
    return summary, fit(summary, config, Choice(**tuned)).predictor.replace(confidence=linear)


def _merge(
    points: np.ndarray, mass: np.ndarray, limit: int, scale: jax.Array
) -> tuple[np.ndarray, np.ndarray]:
    z = (points - points[0]) * np.asarray(scale)
    norms = (z * z).sum(1)
    while (alive := (mass > 0).sum()) > 1 and (alive > limit or (mass == 1).any()):
        i = np.where(mass > 0, mass, np.inf).argmin()
        cost = (norms - 2 * (z @ z[i]) + norms[i]) * mass / (mass + mass[i] if alive > limit else 1)
        j = np.where((mass > 0) & (np.arange(len(mass)) != i), cost, np.inf).argmin()
        for rows in (points, z):
            rows[j] += (rows[i] - rows[j]) * mass[i] / (mass[i] + mass[j])
        mass[j], mass[i], norms[j] = mass[i] + mass[j], 0, z[j] @ z[j]
    return points[mass > 0], mass[mass > 0]
