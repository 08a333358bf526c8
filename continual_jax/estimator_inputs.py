"""Turns whatever an estimator is given as `X` into checked inputs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, validate_data

from continual_jax.backbones import Backbone
from continual_jax.data.checks import as_inputs
from continual_jax.data.columns import Columns, Rows, name_key
from continual_jax.data.frames import encode_frame, is_frame, without_extras
from continual_jax.data.images import Images
from continual_jax.data.photos import as_images
from continual_jax.limits import MAX_SPARSE_CELLS, check_limit


def first_inputs(X: Any, side: int | None, try_row: Callable[[np.ndarray], Any]) -> Any:
    """For a model that has yet to begin. Photos are left undecoded, since its backbone has a say in that.

    Args:
      X: the inputs.
      side: what to read photos at, if not the size that suits them.
      try_row: raises if the method cannot take a row's features, before a sparse matrix is made dense.
    """
    if isinstance(X := as_images(X, None, side), Images | Rows):
        return X
    if is_frame(X):
        validate_data(BaseEstimator(), X, skip_check_array=True)
        return encode_frame(X)
    if sparse.issparse(x := _numbers(X)):
        try_row(x[:1].toarray())
    return _dense(x)


def later_inputs(estimator: BaseEstimator, X: Any, backbone: Backbone) -> Any:
    """For an estimator that has begun, with this backbone. Photos are left undecoded."""
    columns = backbone.columns
    if columns and (isinstance(X, Rows) or is_frame(X)):
        return _rows(estimator, X, columns)
    known = None if columns and columns.named else backbone.shape
    if type(X) is np.ndarray and X.dtype.kind == "f" and X.size and X.shape[1:] == known:
        return as_inputs(X, "X")  # scikit-learn's checks would take as long as a prediction.
    if isinstance(X := as_images(X, backbone.shape), Images) and len(X):
        return backbone.view(X)
    x = _numbers(backbone.checked(X) if isinstance(X, Rows) else X)
    if x.ndim == 2 and len(backbone.shape) == 1:
        named = X if hasattr(X, "columns") and not isinstance(X, Rows) else x
        validate_data(estimator, named, reset=False, skip_check_array=True)
    return _dense(x)


def decoded(x: Any) -> Any:
    """Photos as an array. Other inputs stay as they are."""
    return as_inputs(x, "X") if isinstance(x, Images) else x


def _rows(estimator: BaseEstimator, X: Any, columns: Columns) -> Rows:
    """A data frame's rows, or those of a loaded table."""
    if isinstance(X, Rows):
        if X.columns.names != columns.names:
            raise ValueError("the table's columns are not the model's: load it with TableOptions(columns=…)")
        return X
    if tuple(X.columns) != columns.names:
        X = without_extras(X, columns)
        if not columns.label or [*map(name_key, X.columns)] != [*map(name_key, columns.names)]:
            validate_data(estimator, X, reset=False, skip_check_array=True)
    return encode_frame(X, columns)


def _numbers(X: Any) -> Any:
    """It gives scikit-learn's own messages for input that is not a table of numbers."""
    return check_array(X, accept_sparse="csr", allow_nd=True, ensure_all_finite=False, input_name="X")


def _dense(x: Any) -> np.ndarray:
    if sparse.issparse(x):
        cells = x.shape[0] * x.shape[1]
        check_limit(cells, MAX_SPARSE_CELLS, "cells of a sparse matrix", "give it in batches")
        x = x.toarray()
    return as_inputs(x, "X")
