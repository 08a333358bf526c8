"""Calibration and novelty detection of a default estimator."""

import numpy as np
from sklearn.metrics import roc_auc_score

from continual_jax.data import Dataset
from continual_jax.estimator import ContinualClassifier

_BINS = 15


def calibration(model: ContinualClassifier, data: Dataset) -> dict[str, float]:
    """The expected calibration error after five tasks, and the AUROC for the fifth's classes before it."""
    *tasks, last = np.array_split(np.unique(data.y_train), 5)
    for classes in [*tasks, last]:
        if classes is last:
            auroc = roc_auc_score(~np.isin(data.y_test, last), model.score_samples(data.x_test))
        rows = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(data.y_train, classes)))
        model.partial_fit(data.x_train[rows], data.y_train[rows])
    confidence, right = model.predict_proba(data.x_test).max(1), model.predict(data.x_test) == data.y_test
    gaps = np.bincount(np.int32(confidence * _BINS).clip(0, _BINS - 1), confidence - right)
    return {"error": float(np.abs(gaps).sum() / len(right)), "auroc": float(auroc)}
