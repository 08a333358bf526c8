"""Backbones turn inputs into what a learner sees. They are fitted on the start of the stream, then frozen."""

import dataclasses
import functools
import math

import flax.linen as nn
import jax
import numpy as np

from continual_jax.arrays import PyTree, map_rows
from continual_jax.backbones import patches
from continual_jax.networks import MLP, forward
from continual_jax.settings import BackboneConfig

#: How many of the stream's first samples a backbone is fitted on.
FITTING_SAMPLES = 500


def choose_backbone(shape: tuple[int, ...], config: BackboneConfig) -> str:
    """The backbone that `auto` stands for, given the shape of one sample."""
    if config.name != "auto":
        return config.name
    return "patches" if len(shape) == 3 and min(shape[:2]) >= 8 and not config.fine_tune else "identity"


@dataclasses.dataclass
class Backbone:
    """A fitted backbone.

    Attributes:
      config: its settings, with `auto` resolved.
      shape: the shape of one input.
      state: its arrays, as they are saved.
    """

    config: BackboneConfig
    shape: tuple[int, ...]
    state: PyTree

    @classmethod
    def fit(cls, config: BackboneConfig, x: np.ndarray, seed: int) -> "Backbone":
        config = dataclasses.replace(config, name=choose_backbone(x.shape[1:], config))
        x = x[:FITTING_SAMPLES]
        # What float pixels are divided by. 0 stands for unknown: the model has seen only bytes.
        white = 0 if x.dtype == np.uint8 else 255 if x.min() >= 0 and 1.5 < x.max() <= 255 else 1
        self = cls(config, x.shape[1:], {"white": np.asarray(white)})
        x = self._scaled(x)
        if config.name == "patches":
            if x.ndim != 4 or min(x.shape[1:3]) < 4:
                raise ValueError(f"the patches backbone needs images of 4×4 or more, not shape {self.shape}")
            self.state["patches"] = patches.fit(x, config, seed)
        elif config.name == "mlp":
            self.state["network"] = jax.device_get(self._network.init(jax.random.key(seed), x[:1]))
        elif config.center:
            self.state["origin"] = x.reshape(len(x), -1).mean(0, dtype=np.float64)
        return self

    @property
    def _network(self) -> nn.Module:
        return MLP((self.config.width,) * 2)

    @property
    def trunk(self) -> nn.Module | None:
        """The network that a learner must train itself, if the backbone is fine-tuned."""
        return self._network if self.config.fine_tune and "network" in self.state else None

    @property
    def trunk_variables(self) -> PyTree:
        return None if self.trunk is None else self.state["network"]

    @property
    def gives_pixels(self) -> bool:
        """Whether the features are an image's pixels, from 0 to 1."""
        return len(self.shape) == 3 and self._passes_through and "origin" not in self.state

    @property
    def _passes_through(self) -> bool:
        return self.config.name == "identity" or self.trunk is not None

    @functools.cached_property
    def dimension(self) -> int:
        """The length of a feature vector."""
        if self._passes_through:
            return math.prod(self.shape)
        return jax.eval_shape(self._extract, jax.ShapeDtypeStruct((1, *self.shape), np.float32)).shape[1]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Checked inputs -> `[N,D]` float32 features."""
        if x.shape[1:] != self.shape:
            raise ValueError(f"the model takes samples of shape {self.shape}, got {x.shape[1:]}")
        if not self._passes_through:
            return map_rows(lambda batch: self._extract(np.asarray(self._scaled(batch), np.float32)), x)
        x = self._scaled(x).reshape(len(x), -1)
        # Subtracting before the cast keeps the digits of float64 data that lies far from the origin.
        return np.subtract(
            x, self.state.get("origin", 0), out=np.empty(x.shape, np.float32), casting="unsafe"
        )

    def _scaled(self, x: np.ndarray) -> np.ndarray:
        """Brings pixels to the range 0 to 1, and leaves vectors alone."""
        if x.ndim != 4:
            return x
        white = 255 if x.dtype == np.uint8 else self.state["white"]
        if not white:
            white = np.where(x.max((1, 2, 3), keepdims=True) > 1.5, 255, 1)
        return np.divide(x, white, dtype=np.float64 if x.dtype == np.float64 else np.float32)

    def _extract(self, x: np.ndarray) -> jax.Array:
        if "patches" in self.state:
            return patches.apply(self.state["patches"], x, self.config.mirror)
        return forward(self._network, self.state["network"], x)
