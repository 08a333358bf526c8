"""The gradient step that every trained network in the library takes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from continual_jax.devices import keep_whole, split_batch
from continual_jax.numerics import Array, PyTree


class TrainState(NamedTuple):
    """A network's variables, the steps taken, and the optimiser's own state."""

    variables: PyTree
    step: jax.Array
    optimiser: optax.OptState


@functools.cache
def adam(learning_rate: float, weight_decay: float = 0.0) -> optax.GradientTransformation:
    """Adam with an L2 penalty. Equal settings give the same object, so `jit` can take it as static."""
    optimiser = optax.adam(learning_rate)
    return optax.chain(optax.add_decayed_weights(weight_decay), optimiser) if weight_decay else optimiser


@functools.partial(jax.jit, static_argnums=(0, 1))
def init_state(
    module: nn.Module, optimiser: optax.GradientTransformation, key: jax.Array, x: Array, trunk: PyTree = None
) -> TrainState:
    """Initialises `module`. Its `trunk` submodule starts from the given variables, where there are any."""
    variables: PyTree = module.init(key, x)
    for collection, values in (trunk or {}).items():
        variables[collection]["trunk"] = values
    return TrainState(variables, jnp.zeros((), jnp.int32), optimiser.init(variables["params"]))


def train_step(
    module: nn.Module,
    optimiser: optax.GradientTransformation,
    state: TrainState,
    key: jax.Array,
    x: jax.Array,
    loss_of_output: Callable[[Any], jax.Array],
) -> tuple[TrainState, jax.Array]:
    """One data-parallel step of any Optax optimiser. The `noise` stream gets `key`, folded with the step."""
    x, params = split_batch(x), state.variables["params"]
    rngs = {"noise": jax.random.fold_in(key, state.step)}

    def objective(params: PyTree) -> tuple[jax.Array, PyTree]:
        variables = {**state.variables, "params": params}
        output, statistics = module.apply(variables, x, train=True, rngs=rngs, mutable=["batch_stats"])
        return loss_of_output(output), statistics

    (loss, statistics), grads = jax.value_and_grad(objective, has_aux=True)(params)
    updates, moments = optimiser.update(grads, state.optimiser, params)
    variables = {**state.variables, **statistics, "params": optax.apply_updates(params, updates)}
    return keep_whole((TrainState(variables, state.step + 1, moments), loss))


def shuffled_batches(
    rng: np.random.Generator, size: int, batch_size: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """One epoch's rows, with a mask. A short last batch is filled with real rows, for batch norm's sake."""
    padded = -(-size // batch_size) * batch_size
    rows, real = np.resize(rng.permutation(size), padded), np.arange(padded) < size
    return zip(rows.reshape(-1, batch_size), real.reshape(-1, batch_size), strict=True)


def check_finite(values: Any) -> None:
    """Stops training that has diverged."""
    if not np.isfinite(values).all():
        raise ValueError("training diverged: lower the learning rate, or scale the inputs down")
