"""Content hashes."""

import hashlib

import jax
import numpy as np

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
