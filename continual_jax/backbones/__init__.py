"""Backbones turn inputs into what a learner sees. They are fitted on the start of the stream, then frozen."""

import dataclasses
import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.backbones import patches
from continual_jax.backbones.cache import cached_rows
from continual_jax.backbones.vision import RECIPES, ImageNetwork
from continual_jax.backbones.weights import load_weights
from continual_jax.devices import on_cpu, parallel, replicate
from continual_jax.limits import MAX_MAGNITUDE, SMALL_SIDE
from continual_jax.nn.layers import MLP, infer
from continual_jax.numerics import PyTree
from continual_jax.numerics.batching import in_threads, joined, map_rows
from continual_jax.numerics.hashing import digest
from continual_jax.settings import BackboneConfig, Config

#: How many of the stream's first samples a backbone is fitted on.
FITTING_SAMPLES = 500
# Part of the feature cache's key: raise it when a network's arithmetic or preprocessing changes.
_REVISION = 1
# Hosts extract their shares apart from each other.
_forward = parallel(infer, local=True)


def choose_backbone(shape: tuple[int, ...], config: Config) -> str:
    """The backbone that `auto` stands for, given the shape of one sample."""
    if config.backbone.name != "auto":
        return config.backbone.name
    if len(shape) != 3 or min(shape[:2]) < 8 or shape[2] not in (1, 3):
        return "identity"
    if config.backbone.fine_tune:
        return config.FINE_TUNED_BACKBONE if shape[2] == 3 else "identity"
    return "patches" if max(shape[:2]) <= SMALL_SIDE else "dinov2_small"


class _Custom(nn.Module):
    """Gives a caller's module inputs of their own shape, and takes no `train` argument from it."""

    module: nn.Module
    shape: tuple[int, ...]

    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        return self.module(x.reshape(len(x), *self.shape)).reshape(len(x), -1)


@dataclasses.dataclass
class Backbone:
    """A fitted backbone.

    Attributes:
      config: its settings, with `auto` resolved.
      shape: the shape of one input.
      state: its arrays, as they are saved. Of pretrained weights it holds only a hash.
      custom: the caller's function or Linen module, which is not saved.
      cache_dir: where a pretrained network's features are kept, if anywhere.
    """

    config: BackboneConfig
    shape: tuple[int, ...]
    state: PyTree
    custom: Any = None
    cache_dir: str | None = None

    @classmethod
    def fit(cls, recipe: Config, x: np.ndarray, custom: Any = None) -> "Backbone":
        """Fits on the first rows of `x`. `custom` is a function, a module or a `(module, variables)` pair."""
        config = dataclasses.replace(recipe.backbone, name=choose_backbone(x.shape[1:], recipe))
        x = x[:FITTING_SAMPLES]
        # What float pixels are divided by. 0 stands for unknown: the model has seen only bytes.
        white = (
            0
            if x.dtype == np.uint8
            else 65535
            if x.dtype == np.uint16
            else 255
            if x.min() >= 0 and 1.5 < x.max() <= 255
            else 1
        )
        custom, given = custom if isinstance(custom, tuple) else (custom, None)
        self = cls(config, x.shape[1:], {"white": np.asarray(white)}, custom)
        if (config.name == "patches" or config.name in RECIPES) and (x.ndim != 4 or min(x.shape[1:3]) < 4):
            raise ValueError(
                f"the {config.name} backbone needs images of 4×4 or more, not shape {self.shape}"
            )
        if config.name in RECIPES and x.shape[3] not in (1, 3):
            raise ValueError(f"the {config.name} backbone needs 1 or 3 channels, not {x.shape[3]}")

        if config.name == "patches":
            self.state["patches"] = patches.fit(self._scaled(x), config, recipe.seed)
        elif config.name == "identity":
            if config.center:
                self.state["origin"] = self._scaled(x).reshape(len(x), -1).mean(0, dtype=np.float64)
        elif given is not None:
            self.state["network"] = jax.device_get({kind: {"module": tree} for kind, tree in given.items()})
        elif self._weights_source:
            self.state["weights"] = np.frombuffer(self._weights_hash.encode(), np.uint8)
        elif self._network is not None:
            self.state["network"] = jax.device_get(
                jax.jit(self._network.init)(jax.random.key(recipe.seed), self._probe)
            )
        if config.name == "custom":
            self.state["probe"] = np.asarray(self._extract(self._probe))
        return self

    def verify(self) -> None:
        """Refuses weights, or a custom backbone, other than those that the model was trained with."""
        if "weights" in self.state and self._weights_hash != self.state["weights"].tobytes().decode():
            raise ValueError(
                f"the weights in {self._weights_source} are not the ones that the model was trained with"
            )
        if "probe" in self.state:
            got, expected = np.asarray(self._extract(self._probe)), self.state["probe"]
            if got.shape != expected.shape or np.abs(got - expected).max() > 0.02 * np.abs(expected).max():
                raise ValueError("this backbone is not the one that the model was trained with")

    @property
    def learns_from_data(self) -> bool:
        return "patches" in self.state or "origin" in self.state

    @property
    def _probe(self) -> np.ndarray:
        return np.linspace(0, 1, math.prod(self.shape), dtype=np.float32).reshape(1, *self.shape)

    @functools.cached_property
    def _network(self) -> nn.Module | None:
        config = self.config
        if config.name in RECIPES:
            size = config.image_size or (224 if RECIPES[config.name].repository else min(*self.shape[:2], 84))
            return ImageNetwork(config.name, self.shape, size, config.augment, config.precision)
        if config.name == "mlp":
            return MLP((config.width,) * 2)
        if config.name == "custom" and not callable(self.custom):
            raise ValueError(
                "the model has a custom backbone: pass its function or Linen module as `backbone`"
            )
        return _Custom(self.custom, self.shape) if isinstance(self.custom, nn.Module) else None

    @property
    def _weights_source(self) -> str | None:
        if self.config.name not in RECIPES or self.config.weights == "random":
            return None
        return self.config.weights or RECIPES[self.config.name].repository

    @functools.cached_property
    def _variables(self) -> PyTree:
        if not self._weights_source or self._network is None:
            return self.state.get("network", {})
        template = jax.eval_shape(self._network.init, jax.random.key(0), self._probe)
        return load_weights(self._weights_source, template)

    @functools.cached_property
    def _on_devices(self) -> PyTree:
        return replicate(self.state.get("patches") or self._variables, local=True)

    @functools.cached_property
    def _weights_hash(self) -> str:
        # Position embeddings are interpolated, so their last bits differ between machines.
        leaves = jax.tree.leaves_with_path(self._variables)
        return digest([leaf for path, leaf in leaves if "pos_embed" not in jax.tree_util.keystr(path)])

    @functools.cached_property
    def _cache_key(self) -> str:
        return digest(
            [_REVISION, repr(self._network), self._variables, self.state["white"], jax.default_backend()]
        )

    @property
    def trunk(self) -> nn.Module | None:
        """The network that a learner must train itself, if the backbone is fine-tuned."""
        return self._network if self.config.fine_tune else None

    @property
    def trunk_variables(self) -> PyTree:
        return None if self.trunk is None else self._variables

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
        if "probe" in self.state:
            return self.state["probe"].shape[1]
        jax.block_until_ready(self._on_devices)  # It is cached, so it must not be made while tracing.
        return jax.eval_shape(self._extract, self._probe).shape[1]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Checked inputs -> `[N,D]` float32 features."""
        if x.shape[1:] != self.shape:
            raise ValueError(f"the model takes samples of shape {self.shape}, got {x.shape[1:]}")
        if self._passes_through:
            x = self._scaled(x).reshape(len(x), -1)
            # Subtracting before the cast keeps the digits of float64 data that lies far from the origin.
            with np.errstate(over="ignore"):
                features = np.subtract(
                    x, self.state.get("origin", 0.0), out=np.empty(x.shape, np.float32), casting="unsafe"
                )
        elif self.cache_dir and self.config.name in RECIPES:
            features = cached_rows(self.cache_dir, self._cache_key, x, self._extract_all)
        else:
            features = self._extract_all(x)
        if not max(-features.min(), features.max()) <= MAX_MAGNITUDE:
            raise ValueError(f"features must be finite and within ±{MAX_MAGNITUDE:g}: scale the inputs down")
        return features

    def _scaled(self, x: np.ndarray) -> np.ndarray:
        """Brings pixels to the range 0 to 1, and leaves vectors alone."""
        if x.ndim != 4:
            return x
        white = 255 if x.dtype == np.uint8 else 65535 if x.dtype == np.uint16 else self.state["white"]
        if not white:
            white = np.where(x.max((1, 2, 3), keepdims=True) > 1.5, 255, 1)
        return np.divide(x, white, dtype=np.float64 if x.dtype == np.float64 else np.float32)

    def _extract_all(self, x: np.ndarray) -> np.ndarray:
        def extract(batch: np.ndarray) -> jax.Array:
            return self._extract(self._scaled(batch).astype(np.float32, copy=False))

        devices, name = jax.local_device_count(), self.config.name
        if not on_cpu() or devices > 1 or (name not in RECIPES and name != "patches"):
            return map_rows(extract, x, 256 * devices)
        # On a CPU small batches stay in cache.
        size = 128 if name == "patches" else 8
        batches = [x[start : start + size] for start in range(0, len(x), size)]
        smallest = size if len(x) > size else 1
        return joined(in_threads(lambda batch: map_rows(extract, batch, size, smallest), batches))

    def _extract(self, x: np.ndarray) -> jax.Array:
        if "patches" in self.state:
            return patches.apply(self.config.mirror, self._on_devices, x)
        if self._network is None:
            return jnp.asarray(self.custom(x), jnp.float32).reshape(len(x), -1)
        return _forward(self._network, self._on_devices, x)
