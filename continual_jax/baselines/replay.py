"""Experience replay from a reservoir (Chaudhry et al., 2019)."""

import dataclasses

import numpy as np

from continual_jax.baselines.finetune import FineTune, NetworkConfig
from continual_jax.numerics import PyTree
from continual_jax.settings import setting


@dataclasses.dataclass
class ReplayConfig(NetworkConfig):
    memory_size: int = setting(2000, "Samples in the reservoir.", least=1)
    replay_size: int = setting(10, "Stored samples in a gradient step.", least=1)


class Replay(FineTune):
    name = "replay"
    config_type = ReplayConfig
    holds_raw_samples = True

    def start(self, x: np.ndarray) -> PyTree:
        size = self.config.memory_size
        return super().start(x) | {
            "x": np.zeros((size, x.shape[1]), np.float32),
            "y": np.full(size, -1, np.int32),
        }

    def batches(self, x: np.ndarray, y: np.ndarray) -> PyTree:
        seen = int(self.state["counts"].sum())
        rng = np.random.default_rng([self.config.seed, 6, seen])
        stored_x, stored_y = self.state["x"], self.state["y"] = self.state["x"].copy(), self.state["y"].copy()
        for new_x, new_y in super().batches(x, y):
            rows = rng.integers(max(1, min(seen, len(stored_y))), size=self.config.replay_size)
            yield np.concatenate([new_x, stored_x[rows]]), np.concatenate([new_y, stored_y[rows]])
            for i in np.flatnonzero(new_y >= 0):
                slot = seen if seen < len(stored_y) else rng.integers(seen + 1)
                if slot < len(stored_y):
                    stored_x[slot], stored_y[slot] = new_x[i], new_y[i]
                seen += 1
