"""The score of a test-then-train run, in a size that does not grow with the stream."""

import dataclasses
from typing import Any

import numpy as np

_BINS, _WINDOW_BINS, _LEAST_WINDOW = 1000, 20, 100


@dataclasses.dataclass
class Tally:
    """It is saved in the manifest, in the same step as the model."""

    #: A hash of the whole stream.
    data: str
    samples: int
    #: How many samples have the label of the one before.
    repeats: int
    done: int = 0
    seconds: float = 0.0
    #: The right answers in each stretch of `_width` samples.
    hits: list[int] = dataclasses.field(default_factory=lambda: [0] * _BINS)

    @property
    def _width(self) -> int:
        return -(-self.samples // _BINS)

    def add(self, right: np.ndarray, seconds: float) -> None:
        bins = (self.done + np.flatnonzero(right)) // self._width
        self.hits = (np.bincount(bins, minlength=_BINS) + self.hits).tolist()
        self.done, self.seconds = self.done + len(right), self.seconds + seconds

    def summary(self) -> dict[str, Any]:
        edges = np.append(np.arange(0, self.samples, self._width), self.samples)
        totals, bins = np.cumsum([0, *self.hits]), max(_WINDOW_BINS, -(-_LEAST_WINDOW // self._width))
        ends = np.arange(min(bins, len(edges) - 1), len(edges))
        starts = (ends - bins).clip(0)
        rolling = (totals[ends] - totals[starts]) / (edges[ends] - edges[starts])
        return {
            "accuracy": sum(self.hits) / self.samples,
            "repeat_accuracy": self.repeats / self.samples,
            "samples": self.samples,
            "seconds": self.seconds,
            "rows_per_second": self.samples / self.seconds,
            "rolling": {
                "window": min(bins * self._width, self.samples),
                "positions": edges[ends].tolist(),
                "accuracy": rolling.round(5).tolist(),
            },
        }
