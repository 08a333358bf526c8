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
    """A network's variables, and Adam's step count and moments."""

    variables: PyTree
    step: jax.Array
    first_moment: PyTree
    second_moment: PyTree


@functools.partial(jax.jit, static_argnums=0)
def init_state(module: nn.Module, key: jax.Array, x: Array, trunk_variables: PyTree = None) -> TrainState:
    """Initialises `module`. Its `trunk` submodule starts from `trunk_variables`, where there are any."""
    variables: PyTree = module.init(key, x)
    for collection, values in (trunk_variables or {}).items():
        variables[collection]["trunk"] = values
    zeros = [jax.tree.map(jnp.zeros_like, variables["params"]) for _ in range(2)]
    return TrainState(variables, jnp.zeros((), jnp.int32), *zeros)


def adam_step(
    module: nn.Module,
    state: TrainState,
    key: jax.Array,
    x: jax.Array,
    loss_of_output: Callable[[Any], jax.Array],
    learning_rate: float,
    weight_decay: float | None = None,
) -> tuple[TrainState, jax.Array]:
    """One data-parallel Adam step. The module's `noise` stream gets `key`, folded with the step."""
    x = split_batch(x)
    rngs = {"noise": jax.random.fold_in(key, state.step)}

    def objective(params: PyTree) -> tuple[jax.Array, PyTree]:
        variables = {**state.variables, "params": params}
        output, statistics = module.apply(variables, x, train=True, rngs=rngs, mutable=["batch_stats"])
        return loss_of_output(output), statistics

    params = state.variables["params"]
    (loss, statistics), grads = jax.value_and_grad(objective, has_aux=True)(params)
    if weight_decay is not None:
        grads = optax.tree.add_scale(grads, weight_decay, params)
    updates, adam = optax.scale_by_adam().update(grads, optax.ScaleByAdamState(*state[1:]))
    params = optax.tree.add_scale(params, -learning_rate, updates)
    return keep_whole((TrainState({**state.variables, **statistics, "params": params}, *adam), loss))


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
