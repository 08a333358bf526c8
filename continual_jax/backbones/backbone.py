"""A fitted backbone: how it is made, applied and saved."""

import dataclasses
import functools
import json
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from continual_jax.backbones import adapters, patches
from continual_jax.backbones.catalogue import Function, build_network, choose_backbone, weights_source
from continual_jax.backbones.origin import unless_wild
from continual_jax.backbones.pixels import PixelScale, Spread
from continual_jax.backbones.publisher import Conventions, read_conventions
from continual_jax.backbones.tabular import as_vectors, fit_columns, vector_length
from continual_jax.backbones.vision import RECIPES, ImageNetwork
from continual_jax.backbones.vit import ViT
from continual_jax.backbones.weights import load_weights, locate_weights, weights_hash
from continual_jax.data.cells import CATEGORY_UNIT
from continual_jax.data.columns import Columns, Rows, name_key
from continual_jax.data.images import Images
from continual_jax.devices import has_bfloat16
from continual_jax.numerics import Array, PyTree
from continual_jax.numerics.trees import as_dictionaries, digest
from continual_jax.settings import BackboneConfig, Config

#: How many of the stream's first samples a backbone is fitted on.
FITTING_SAMPLES = 500
# Part of the feature cache's key: raise it when a network's arithmetic or preprocessing changes.
_REVISION = 3


class Backbone(struct.PyTreeNode):
    """A pytree whose `apply` gives features.

    Attributes:
      config: its settings, with `auto` resolved.
      shape: the shape of one input.
      dimension: the length of a feature vector.
      network: what `catalogue.build_network` gave.
      variables: the network's arrays, on the device.
      record: what is saved. Of pretrained weights that is a hash, their conventions, their revision,
        the side that the network sees, and any adapters.
      columns: those of the table or the data frame that it was fitted on.
    """

    config: BackboneConfig = struct.field(pytree_node=False)
    shape: tuple[int, ...] = struct.field(pytree_node=False)
    dimension: int = struct.field(pytree_node=False)
    network: Any = struct.field(pytree_node=False)
    variables: PyTree
    record: PyTree
    columns: Columns | None = struct.field(pytree_node=False, default=None)

    @classmethod
    def fit(cls, recipe: Config, x: Any, custom: Any = None, weights: Any = None) -> "Backbone":
        """Fits on the first rows of `x`. `custom` is a function, a module or a `(module, variables)` pair."""
        x, shape = x[:FITTING_SAMPLES], x.shape[1:]
        config = dataclasses.replace(recipe.backbone, name=choose_backbone(shape, recipe))
        custom, given = custom if isinstance(custom, tuple) else (custom, None)
        record: PyTree = {}
        columns, shares = None, None if weights is None else np.asarray(weights[: len(x)], np.float64)
        if isinstance(x, Rows):
            columns, record["fill"] = fit_columns(x, shares)
            x = as_vectors(x.values, columns, record["fill"])
        network = build_network(config, x.shape[1:], custom)
        if len(shape) == 3:
            record["pixels"] = scale = PixelScale.fit(x, config.white, stretch=config.name != "custom")
            x = np.asarray(scale.apply(x))
        if config.name == "patches":
            record["patches"] = patches.fit(x, config, recipe.seed)
        elif network is None and config.center:
            vectors = x.reshape(len(x), -1).astype(np.float64)
            record["origin"] = unless_wild(np.average(vectors, 0, shares), vectors)
        elif given is not None:
            record["network"] = jax.device_get({kind: {"module": tree} for kind, tree in given.items()})
        elif weights_source(config):
            record["side"] = network.size
        elif isinstance(network, nn.Module):
            record["network"] = jax.device_get(
                jax.jit(network.init)(jax.random.key(recipe.seed), _probe(x.shape[1:]))
            )
        return cls.restore(config, shape, as_dictionaries(record), custom, columns)

    @classmethod
    def restore(
        cls,
        config: BackboneConfig,
        shape: tuple[int, ...],
        record: PyTree,
        custom: Any,
        columns: Columns | None = None,
    ) -> "Backbone":
        """Refuses weights, or a custom backbone, other than those that `record` describes."""
        inner = (vector_length(columns),) if columns else shape
        network = build_network(config, inner, custom[0] if isinstance(custom, tuple) else custom)
        variables, probe = record.get("patches", record.get("network", {})), _probe(inner)
        if source := weights_source(config):
            network, variables, record = _pretrained(network, source, record, probe)
        if config.name == "custom":
            got = np.asarray(network.apply(variables, probe))
            record = {"probe": got} | record
            if not _alike(got, record["probe"]):
                raise ValueError("this backbone is not the one that the model was trained with")
        self = cls(config, shape, math.prod(inner), network, jax.device_put(variables), record, columns)
        if self.passes_through:
            return self
        output = got if isinstance(network, Function) else jax.eval_shape(network.apply, variables, probe)
        return self.replace(dimension=output.shape[1])

    def revised(self, **entries: Any) -> "Backbone":
        """A pretrained backbone with another `side`, or with `adapters`."""
        return self.restore(self.config, self.shape, as_dictionaries(self.record | entries), None)

    @functools.cached_property
    def for_learning(self) -> "Backbone":
        """For samples that are learned. Predictions never use it, so all machines agree on them."""
        recipe = RECIPES.get(self.config.name)
        frozen_vit = recipe and isinstance(recipe.network, ViT) and not self.fine_tuned
        if not (frozen_vit and self.config.precision == "mixed" and has_bfloat16()):
            return self
        # Rounding the kernels once, and not in each call, saves a quarter of the time.
        variables = jax.tree.map_with_path(
            lambda path, leaf: np.asarray(leaf, jnp.bfloat16) if path[-1].key == "kernel" else leaf,
            self.variables,
        )
        return self.replace(
            network=self.network.clone(precision="bfloat16"), variables=jax.device_put(variables)
        )

    @property
    def learns_from_data(self) -> bool:
        # A custom network is not saved, so it cannot be fitted again.
        return self.config.name != "custom" and bool({"patches", "origin", "fill"} & self.record.keys())

    @property
    def fine_tuned(self) -> bool:
        """Whether the method trains the network itself."""
        return self.config.fine_tune and isinstance(self.network, nn.Module)

    @property
    def passes_through(self) -> bool:
        """Whether the features are the flattened inputs."""
        return self.network is None or self.fine_tuned

    @property
    def gives_pixels(self) -> bool:
        """Whether the features are an image's pixels, from 0 to 1."""
        return len(self.shape) == 3 and self.passes_through and "origin" not in self.record

    @functools.cached_property
    def fingerprint(self) -> str | None:
        """A hash of all that the features depend on, if they cost enough to be worth a cache on disk."""
        if self.passes_through or self.config.name not in RECIPES:
            return None
        scale = [self.record["pixels"][name] for name in ("whites", "black")]
        return digest([_REVISION, repr(self.network), self.variables, scale, jax.default_backend()])

    def shift_from(self, other: "Backbone") -> np.ndarray:
        """What to add to `other`'s features to get these. It raises unless that is all they differ by."""

        def facts(backbone: Backbone) -> dict[str, Any]:
            scale, columns = backbone.pixels, backbone.columns
            network = None if backbone.config.name == "custom" else repr(backbone.network)
            return {
                "kind": backbone.config.name,
                "inputs' shape": backbone.shape,
                "columns": columns and (tuple(map(name_key, columns.names)), columns.kinds),
                "scale of pixels": scale and digest([scale.whites, scale.black]),
                "settings": (network, backbone.dimension),
                "weights": digest(backbone.variables),
            }

        ours, theirs = facts(self), facts(other)
        different = [name for name in ours if ours[name] != theirs[name]]
        if not different and not _alike(*(b.record.get("probe", np.zeros(1)) for b in (self, other))):
            different = ["outputs"]
        if different:
            raise ValueError(
                f"the models' backbones differ in their {different[0]}. To start both from one backbone, "
                "give backbone=model.backbone_, or --backbone_from"
            )
        return np.subtract(*(b.record.get("origin", 0) for b in (other, self)), dtype=np.float64)

    @property
    def pixels(self) -> PixelScale | None:
        saved = self.record.get("pixels")
        return saved and PixelScale(**saved | {"first": Spread(**saved["first"])})

    @property
    def squashes(self) -> bool:
        """Whether an image of other proportions is squashed to `shape`, and not cropped."""
        return isinstance(self.network, ImageNetwork) and self.network.conventions.squash

    def view(self, x: Any) -> Any:
        """Image files as this backbone wants them decoded. Anything else is returned as it is."""
        return dataclasses.replace(x, squash=self.squashes) if isinstance(x, Images) else x

    def described(self, x: np.ndarray) -> Any:
        """Inputs with their columns, if they are a table's, to fit another backbone on."""
        return Rows(x, self.columns) if self.columns else x

    def checked(self, x: Any) -> Any:
        """Refuses inputs of another shape, or images on another scale. Traced values cannot be checked."""
        if x.shape[1:] != self.shape:
            raise ValueError(f"the model takes samples of shape {self.shape}, got {x.shape[1:]}")
        if isinstance(x, Rows):
            if not self.columns and not (x.values < CATEGORY_UNIT).all():
                raise ValueError("the model began with an array, so it takes no categories or gaps")
            return x.values
        if self.pixels and not any(isinstance(a, jax.core.Tracer) for a in (x, self.pixels.whites)):
            self.pixels.check(np.asarray(x))
        return x

    def prepare(self, x: Array) -> Array:
        """The network's inputs, or the features if it `passes_through`. NumPy stays on the host."""
        x = self.pixels.apply(x) if self.pixels else x
        if self.columns:
            x = as_vectors(x, self.columns, self.record["fill"])
        if self.passes_through:
            x = x.reshape(len(x), -1)
            # Subtracting before the cast keeps the digits of float64 data that lies far from the origin.
            # It also makes a copy, so the caller may reuse its array while the device is still at work.
            x = x - self.record.get("origin", np.float32(0))
        with np.errstate(over="ignore"):
            return x.astype(np.float32, copy=False)

    def apply(self, x: Array) -> Array:
        """`[N,D]` float32 features. It is traceable, unless a custom function is not."""
        x = self.prepare(self.checked(x))
        return x if self.passes_through else self.network.apply(self.variables, x)


def _pretrained(network: ImageNetwork, source: str, record: PyTree, probe: np.ndarray) -> tuple[Any, ...]:
    """The network with its publisher's conventions, its variables, and a record that pins both."""
    recipe, known = RECIPES[network.recipe], "publisher" in record
    usual, network = source == recipe.repository, network.clone(size=int(record.get("side", network.size)))
    saved, revision = json.loads(record["publisher"].tobytes()) if known else (None, recipe.revision * usual)
    path, revision = locate_weights(source, revision, configs=not (known or usual))
    template = jax.eval_shape(network.init, jax.random.key(0), probe)
    # Format 1 recorded no side, and its models keep the position embeddings that they had.
    variables = load_weights(path, template, strict=not known, antialias="side" in record)
    found = weights_hash(variables)
    if not np.array_equal(found, record.get("weights", found)):
        raise ValueError(f"the weights in {source} are not the ones that the model was trained with")
    conventions = Conventions.from_list(saved) if saved else None if usual else read_conventions(path.parent)
    if conventions is None and recipe.weights_hash not in (b"", found.tobytes()):
        raise ValueError(
            f"publishers of {network.recipe} scale images differently, and {path.parent} has no config: "
            "put timm's config.json or transformers' preprocessor_config.json beside the weights"
        )
    conventions = conventions or recipe.conventions
    record = {"weights": found, "publisher": encode([conventions, revision])} | record
    return (
        network.clone(conventions=conventions),
        adapters.merged(variables, record.get("adapters", {})),
        record,
    )


def _alike(got: np.ndarray, expected: np.ndarray) -> bool:
    # 2% allows for an accelerator's rounding.
    return got.shape == expected.shape and np.abs(got - expected).max() <= 0.02 * np.abs(expected).max()


def encode(value: Any) -> np.ndarray:
    """JSON as an array, which a part can hold."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def _probe(shape: tuple[int, ...]) -> np.ndarray:
    return np.linspace(0, 1, math.prod(shape), dtype=np.float32).reshape(1, *shape)
