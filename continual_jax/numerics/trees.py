"""Pytrees as they are saved: nested dictionaries of NumPy arrays, and their hashes."""

import functools
import hashlib
import operator

import jax
import numpy as np
from flax import traverse_util

from continual_jax.numerics import PyTree


def digest(tree: PyTree) -> str:
    """A hash of a tree's structure, and of its arrays' types, shapes and values."""
    hasher = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(tree):
        array = np.asarray(leaf)
        hasher.update(
            f"{jax.tree_util.keystr(path, simple=True, separator='/')}:{array.dtype}{array.shape}".encode()
        )
        hasher.update(array.ravel().view(np.uint8).data)
    return hasher.hexdigest()[:24]


def as_dictionaries(tree: PyTree) -> dict:
    """Any pytree's arrays on the host, nested by their field names, keys and positions."""
    leaves = jax.tree.leaves_with_path(tree)
    return traverse_util.unflatten_dict({_names(path): np.asarray(leaf) for path, leaf in leaves})


def from_dictionaries(template: PyTree, saved: dict) -> PyTree:
    """The inverse of `as_dictionaries`. Only the structure of `template` counts, and not its shapes."""
    return jax.tree.map_with_path(
        lambda path, _: functools.reduce(operator.getitem, _names(path), saved), template
    )


def _names(path: tuple) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((step,), simple=True) for step in path)
