"""Low-rank adapters (Hu et al., 2022): a pair of thin matrices whose product is added to a layer's kernel."""

import contextlib
import re
from collections.abc import Callable
from typing import Any, Protocol

import flax.linen as nn
import numpy as np
from flax import traverse_util
from rich.console import Console
from rich.progress import track

from continual_jax.numerics import PyTree

# A transformer's attention, or a ResNet's 3×3 convolutions.
_LAYERS = re.compile(r"attn_|_conv\d")


def untrained(variables: PyTree, rank: int, rng: np.random.Generator) -> PyTree:
    """Adapters that change nothing, by their layers' names."""
    adapters = {}
    for (*_, layer, name), kernel in sorted(traverse_util.flatten_dict(variables).items()):
        if name == "kernel" and _LAYERS.search(layer):
            # The query, the key and the value share one kernel.
            inputs, width = kernel.size // kernel.shape[-1], 3 * rank if layer.endswith("qkv") else rank
            adapters[layer] = {
                "down": rng.standard_normal((inputs, width), np.float32) * inputs**-0.5,
                "up": np.zeros((width, kernel.shape[-1]), np.float32),
            }
    return adapters


def merged(variables: PyTree, adapters: PyTree) -> PyTree:
    """The variables with the adapters added in, so that extraction costs no more than it did."""
    flat = traverse_util.flatten_dict(variables)
    for layer, pair in adapters.items():
        key = "params", "network", layer, "kernel"
        flat[key] = flat[key] + (pair["down"] @ pair["up"]).reshape(flat[key].shape)
    return traverse_util.unflatten_dict(flat)


def applied(adapters: PyTree) -> contextlib.AbstractContextManager:
    """Runs the adapters beside their layers. Unlike `merged`, their gradient needs none of a whole kernel."""

    def with_adapter(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        layer, result = context.module, call(*args, **kwargs)
        if context.method_name != "__call__" or layer.name not in adapters:
            return result
        down, up = adapters[layer.name]["down"], adapters[layer.name]["up"]
        # A dense layer's own product may be made for its kernel.
        plain = {"dot_general": None} if isinstance(layer, nn.Dense) else {}
        thin = layer.clone(parent=None, name=None, features=len(up), use_bias=False, **plain)
        kernel = down.reshape(*layer.variables["params"]["kernel"].shape[:-1], -1)
        return result + thin.apply({"params": {"kernel": kernel}}, *args) @ up

    return nn.intercept_methods(with_adapter)


class Adaptation(Protocol):
    """A pass that trains adapters. Its state is a pytree of arrays."""

    #: What the adapters are for, which may see images at another side than the frozen backbone does.
    backbone: Any
    steps: int

    @property
    def identity(self) -> str:
        """A hash of all that the adapters depend on."""

    def init(self) -> Any: ...

    def update(self, state: Any, step: int) -> Any: ...

    def adapters(self, state: Any) -> PyTree:
        """Those of a state, or for None the untrained ones."""


#: Takes an adaptation through all its steps, and gives the adapters.
Driver = Callable[[Adaptation], PyTree]


def with_progress_bar(adaptation: Adaptation) -> PyTree:
    """A `Driver`. The bar shows only in a terminal or a notebook."""
    state, console = adaptation.init(), Console(stderr=True)
    hidden = not (console.is_terminal or console.is_jupyter)
    for step in track(range(adaptation.steps), "Adapting", console=console, transient=True, disable=hidden):
        state = adaptation.update(state, step)
    return adaptation.adapters(state)
