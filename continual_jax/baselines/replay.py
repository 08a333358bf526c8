"""Experience replay from a reservoir (Chaudhry et al., 2019)."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from continual_jax.baselines.finetune import FineTune, NetworkConfig
from continual_jax.numerics import PyTree
from continual_jax.numerics.batching import reservoir_slots
from continual_jax.settings import setting


@dataclasses.dataclass(frozen=True)
class ReplayConfig(NetworkConfig):
    memory_size: int = setting(2000, "Samples in the reservoir.", least=1)
    replay_size: int = setting(10, "Stored samples in a gradient step.", least=1)


class Replay(FineTune):
    name = "replay"
    config_type = ReplayConfig

    def init(self, dimension: int, num_classes: int) -> PyTree:
        size = self.config.memory_size
        reservoir = {"x": np.zeros((size, dimension), np.float32), "y": np.full(size, -1, np.int32)}
        return super().init(dimension, num_classes) | reservoir

    def changes(self, state: PyTree, x: np.ndarray, y: np.ndarray) -> PyTree:
        stored_x, stored_y, size = state["x"].copy(), state["y"].copy(), self.config.memory_size

        def batches(seen: int) -> Iterator[tuple]:
            rng = np.random.default_rng([self.config.seed, 6, seen])
            for new_x, new_y in self.batches(x, y):
                rows = rng.integers(max(1, min(seen, size)), size=self.config.replay_size)
                yield np.concatenate([new_x, stored_x[rows]]), np.concatenate([new_y, stored_y[rows]])
                slots = reservoir_slots(rng, seen, (new_y >= 0).sum(), size)
                kept, seen = np.flatnonzero(slots < size), seen + len(slots)
                stored_x[slots[kept]], stored_y[slots[kept]] = new_x[kept], new_y[kept]

        return self.train(self.scaling(state, x), batches(state["counts"].sum())) | {
            "x": stored_x,
            "y": stored_y,
        }
