"""The scikit-learn interface that `GKDEClassifier` and `ODDLClassifier` share."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from etils import epath
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from continual_jax.data.checks import as_inputs, as_labels
from continual_jax.learner import Learner
from continual_jax.model import Model
from continual_jax.scores import Scores
from continual_jax.store import Store


class ContinualClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that keeps learning.

    Inputs are vectors `[N,D]` or images `[N,H,W]` or `[N,H,W,C]`, as arrays or data frames. Labels are any
    integers or strings, and need not be declared ahead.

    Args:
      preset: `"default"`, or `"paper"` for the method as published.
      backbone: `"auto"` chooses from the data. Otherwise a backbone's name, a function from a batch of
        inputs to features, a Linen module, or a `(Linen module, variables)` pair.
      config: any other settings by dotted name, such as `{"pool.anchors_per_class": 64}`.
      random_state: the seed.

    Attributes:
      classes_: the labels met so far, sorted.
      model_: the underlying `Model`.
    """

    _learner_type: ClassVar[type[Learner]]
    model_: Model

    def __init__(
        self,
        preset: str = "default",
        backbone: Any = "auto",
        config: Mapping[str, Any] | None = None,
        random_state: int | None = 0,
    ) -> None:
        self.preset = preset
        self.backbone = backbone
        self.config = config
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Forgets everything, and learns from `X` and `y`."""
        return self._learn(X, y, first=True, whole=True)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Learns from more samples, of new or known classes. `classes` is accepted and not needed."""
        return self._learn(X, y, first=not hasattr(self, "model_"), whole=False)

    def _learn(self, X: Any, y: Any, first: bool, whole: bool) -> Self:
        x = self._inputs(X, check_columns=not first)
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        if np.asarray(y).shape[1:] == (1,):
            y = column_or_1d(y, warn=True)
        y = as_labels(y, len(x))
        model = self._new_model(x, y) if first else self.model_
        model.teach(x, y, whole)
        if first:
            validate_data(self, X if x.ndim == 2 and hasattr(X, "columns") else x, skip_check_array=True)
        self.model_, self.classes_ = model, np.sort(model.labels)
        return self

    def _new_model(self, x: np.ndarray, y: np.ndarray) -> Model:
        named = isinstance(self.backbone, str)
        overrides = {"seed": self.random_state or 0, "backbone.name": self.backbone if named else "custom"}
        config = self._learner_type.config_type.create(self.preset, overrides | dict(self.config or {}))
        return Model.create(
            self._learner_type, config, x, y[:0], None if named else self.backbone, provisional=True
        )

    def _inputs(self, X: Any, check_columns: bool = True) -> np.ndarray:
        # This gives scikit-learn's own messages for input that is not a table of numbers.
        x = check_array(X, accept_sparse=True, allow_nd=True, ensure_all_finite=False, input_name="X")
        x = as_inputs(x.toarray() if sparse.issparse(x) else x, "X")
        if check_columns and x.ndim == 2 and len(self.model_.backbone.shape) == 1:
            validate_data(self, X if hasattr(X, "columns") else x, reset=False, skip_check_array=True)
        return x

    def _apply(self, X: Any, function: Callable[[Scores], np.ndarray]) -> np.ndarray:
        check_is_fitted(self)
        return np.concatenate([function(scores) for scores in self.model_.scores(self._inputs(X))])

    def predict(self, X: Any) -> np.ndarray:
        """Each sample's label. It does not depend on the rest of the batch."""
        return self._apply(X, lambda scores: self.model_.labels[scores.predict()])

    def predict_proba(self, X: Any) -> np.ndarray:
        """`[N,C]` probabilities, in the order of `classes_`."""
        return self._apply(X, Scores.probabilities)[:, np.argsort(self.model_.labels)]

    def score_samples(self, X: Any) -> np.ndarray:
        """How familiar each sample is. As elsewhere in scikit-learn, lower means more novel."""
        return self._apply(X, lambda scores: np.float64(1) * scores.familiarity)

    @property
    def holds_raw_samples_(self) -> bool:
        """Whether `save` would write any training sample as it was given, or its features."""
        check_is_fitted(self)
        return self.model_.holds_raw_samples

    def save(self, folder: epath.PathLike) -> None:
        """Saves the whole state. If `folder` holds a model, it is replaced in one step."""
        check_is_fitted(self)
        self.model_.save(Store(folder), self._description())

    def export(self, folder: epath.PathLike) -> None:
        """Saves a model that predicts the same, and has no memory of raw samples."""
        check_is_fitted(self)
        self.model_.without_samples().save(Store(folder), self._description())

    def _description(self) -> dict[str, Any]:
        return (
            {"feature_names": self.feature_names_in_.tolist()} if hasattr(self, "feature_names_in_") else {}
        )

    @classmethod
    def load(cls, folder: epath.PathLike, backbone: Any = None) -> Self:
        """Opens what `save`, `export` or a training command wrote.

        `backbone` is the custom backbone that it had, or a new place for its pretrained weights.
        """
        store = Store(folder)
        model = Model.load(store, [cls._learner_type], backbone)
        defaults, settings = type(model.config)().flat(), model.config.flat()
        seed, name = settings.pop("seed"), settings.pop("backbone.name")
        changed = {key: value for key, value in settings.items() if value != defaults[key]}
        self = cls(backbone=backbone if name == "custom" else name, config=changed or None, random_state=seed)
        self.model_, self.classes_, self.n_features_in_ = (
            model,
            np.sort(model.labels),
            model.backbone.shape[0],
        )
        if names := store.manifest().get("feature_names"):
            self.feature_names_in_ = np.array(names, object)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags
