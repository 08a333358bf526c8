"""The scikit-learn interface that `GKDEClassifier` and `ODDLClassifier` share."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from etils import epath
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import column_or_1d

from continual_jax import corrections, prequential
from continual_jax.anytime import Batch
from continual_jax.backbones import Backbone
from continual_jax.backbones.extraction import host_features
from continual_jax.data import in_batches
from continual_jax.data.checks import as_labels, as_weights, with_stranger
from continual_jax.devices import library_settings, unpinned
from continual_jax.estimator_inputs import decoded, first_inputs, later_inputs
from continual_jax.method import Method
from continual_jax.model import Model
from continual_jax.predictor import ModelPredictor
from continual_jax.scores import Scores
from continual_jax.settings import Config
from continual_jax.storage.models import load_model, save_model
from continual_jax.storage.onnx_file import export_onnx
from continual_jax.storage.store import Store


class _Fitted(NamedTuple):
    """All that an estimator has learned. It is replaced in one assignment."""

    model: Model
    #: The estimator's parameters when it began.
    parameters: tuple
    #: The checksums of what it has loaded from each folder, or saved there. Saving changes only this.
    checksums: dict[str, set[str]]


class ContinualClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that keeps learning.

    Inputs are vectors `[N,D]`, images `[N,H,W]` or `[N,H,W,C]`, data frames, which may have text categories
    and gaps, or photos of any size as paths, Pillow images or arrays. Labels are any integers or strings,
    and need not be declared ahead. After any exception or interrupt it is the old model or the new one, and
    any number of threads may predict while one learns.

    Args:
      preset: `"default"`, `"stream"` for time-ordered data, or `"paper"` for the method as published.
      backbone: `"auto"` chooses from the data. Otherwise a backbone's name, a function from a batch of
        inputs to features, a Linen module, a `(Linen module, variables)` pair, or another's `backbone_`.
      config: any other settings by dotted name, such as `{"pool.anchors_per_class": 64}`.
      random_state: the seed.
    """

    #: A subclass that sets this makes an estimator of any `Method`.
    method_type: ClassVar[type[Method]]
    _fitted: _Fitted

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

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    @property
    def _current(self) -> _Fitted:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet: call fit or partial_fit")
        return self._fitted

    @property
    def model_(self) -> Model:
        return self._current.model

    @property
    def classes_(self) -> np.ndarray:
        """The labels met so far, sorted."""
        return np.sort(self.model_.labels)

    @property
    def n_features_in_(self) -> int:
        return self.model_.backbone.shape[0]

    @property
    def feature_names_in_(self) -> np.ndarray:
        columns = self.model_.backbone.columns
        if not (columns and columns.named):
            raise AttributeError("the estimator was not fitted on named columns")
        return np.array(columns.names, object)

    @property
    def predictor_(self) -> ModelPredictor:
        """The model as it stands, as a pytree with a traceable `log_proba`."""
        model = self.model_
        # It may be read while the caller is tracing, and a new thread is not.
        with ThreadPoolExecutor(1) as thread:
            backbone, head = thread.submit(library_settings()(lambda: unpinned(model.predictor))).result()
        return ModelPredictor(backbone, head, np.argsort(model.labels))

    @property
    def backbone_(self) -> Backbone:
        """The fitted backbone. Estimators that are given it as their `backbone` can be merged."""
        with library_settings():
            return self.model_.on_schedule.backbone

    @property
    def holds_raw_samples_(self) -> bool:
        """Whether a training sample, or its features, could be read from what `save` writes."""
        return self.model_.holds_raw_samples

    def __dir__(self) -> list[str]:
        # Tools that list attributes also read them, and reading `predictor_` fits it.
        return [name for name in super().__dir__() if name != "predictor_"]

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Forgets everything, and learns from `X` and `y`. A weight of k counts as k copies of a sample."""
        return self._learn(None, X, y, sample_weight, whole=True)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learns from more samples, of new or known classes.

        `classes` adds labels to `classes_` ahead of their samples, with a probability of 0 until those come.
        """
        return self._learn(self._continued(), X, y, sample_weight, whole=False, classes=classes)

    @library_settings()
    def test_then_train(self, X: Any, y: Any) -> np.ndarray:
        """Predicts each sample and then learns it, as a loop of `predict` and `partial_fit` would.

        An unfitted estimator has no answer for the first sample, and gives a value that is not a label.
        """
        old = self._continued()
        x, y = self._labelled(old, X, y)
        fitted, x = self._begun(old, Batch(x, y, np.ones(len(y), np.float32)), first=1)
        answers, model = prequential.test_then_train(fitted.model, x, y, not old)
        predictions = (model.labels if old else with_stranger(model.labels))[answers]
        self._fitted = fitted._replace(model=model)
        return predictions

    def forget(self, labels: Any) -> Self:
        """Drops a class, or several."""
        return self._correct(corrections.forget, labels)

    def rename(self, mapping: Mapping[Any, Any]) -> Self:
        """Gives classes new labels, all at once. Those that end with the same label are joined."""
        return self._correct(corrections.rename, mapping)

    def unlearn(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Takes back samples, given with the labels and weights that they were learned with."""
        x, y = self._labelled(self._current, X, y)
        return self._correct(
            corrections.unlearn, x, y, as_weights(1 if sample_weight is None else sample_weight, len(y))
        )

    def merge(self, other: "ContinualClassifier") -> Self:
        """Adds all that `other` has learned, with the same method and backbone. `other` stays as it is."""
        if not isinstance(other, ContinualClassifier) or other is self:
            raise ValueError(f"merge takes another fitted {type(self).__name__}")
        return self._correct(corrections.merge, other.model_)

    @library_settings()
    def _correct(self, correction: Callable[..., Model], *arguments: Any) -> Self:
        old = self._current
        self._fitted = old._replace(model=correction(old.model, *arguments))
        return self

    def _continued(self) -> _Fitted | None:
        old = getattr(self, "_fitted", None)
        if old and old.parameters != self._parameters:
            self._refuse_new_settings(old)
        return old

    @property
    def _parameters(self) -> tuple:
        backbone = self.backbone[0] if isinstance(self.backbone, tuple) else self.backbone
        backbone = backbone.config if isinstance(backbone, Backbone) else backbone
        return self.preset, backbone, dict(self.config or {}), self.random_state

    def _refuse_new_settings(self, old: _Fitted) -> None:
        was, now = (
            {"preset": config.preset} | config.flat() for config in (old.model.config, self._config())
        )
        changed = [
            name
            for name, value in now.items()
            if was.get(name, value) != value and not name.startswith("stream.")
        ]
        if now["backbone.name"] == "custom" and old.parameters[1] != self._parameters[1]:
            changed.append("backbone")
        if changed:
            raise ValueError(
                f"{changed[0]} has changed since this model began to learn: set it back, or call fit"
            )

    @library_settings()
    def _learn(
        self, old: _Fitted | None, X: Any, y: Any, sample_weight: Any, whole: bool, classes: Any = None
    ) -> Self:
        x, y = self._labelled(old, X, y)
        weights = np.ones(len(y), np.float32) if sample_weight is None else as_weights(sample_weight, len(y))
        kept = slice(None) if weights.all() else weights > 0
        if not old and not weights.any():
            raise ValueError("sample_weight is zero for every sample")
        y, weights = y[kept], weights[kept]
        fitted, x = self._begun(old, Batch(x[kept], y, weights)) if len(y) else (self._current, x)
        model = fitted.model
        if sample_weight is not None and not model.method.weighted:
            raise ValueError(f"sample_weight is for the defaults, and preset={self.preset} has no use for it")
        if classes is not None:
            model = model.with_labels(as_labels(classes, len(classes), "classes"))
        self._fitted = fitted._replace(model=model.teach(x, y, weights, whole) if len(y) else model)
        return self

    def _labelled(self, old: _Fitted | None, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        if old or isinstance(self.backbone, Backbone):
            x = later_inputs(self, X, old.model.backbone if old else self.backbone)
        else:
            side = self._config().stream.image_side
            x = first_inputs(X, side, lambda row: self._start(Batch(row, np.zeros(1), np.ones(1))))
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        return x, as_labels(column_or_1d(y, warn=True) if np.asarray(y).shape[1:] == (1,) else y, len(x))

    def _begun(self, old: _Fitted | None, batch: Batch, first: int | None = None) -> tuple[_Fitted, Any]:
        """`old`, or a new model that starts on the `first` rows, and the inputs decoded as it wants them."""
        x = decoded(batch.x)
        fitted = old or self._start(batch._replace(x=x).rows(0, first))
        backbone = fitted.model.backbone
        return fitted, decoded(backbone.view(batch.x)) if backbone.squashes and not old else x

    def _config(self) -> Config:
        name = self.backbone if isinstance(self.backbone, str) else "custom"
        overrides = {"seed": self.random_state or 0, "backbone.name": name, **(self.config or {})}
        if isinstance(self.backbone, Backbone):
            overrides |= self.backbone.config.flat()
        return self.method_type.config_type.create(self.preset, overrides)

    def _start(self, first: Batch) -> _Fitted:
        custom = None if isinstance(self.backbone, str) else self.backbone
        model = Model.start(self.method_type, self._config(), first, custom)
        return _Fitted(model, self._parameters, {})

    @library_settings()
    def _apply(
        self, X: Any, function: Callable[[Scores, np.ndarray], np.ndarray], model: Model | None = None
    ) -> np.ndarray:
        model = model or self.model_
        x = later_inputs(self, X, model.backbone)
        return np.concatenate([function(scores, model.labels) for scores in model.scores(x)])

    def predict(self, X: Any) -> np.ndarray:
        """Each sample's label. It does not depend on the rest of the batch."""
        return self._apply(X, lambda scores, labels: labels[scores.predict()])

    def predict_proba(self, X: Any) -> np.ndarray:
        """`[N,C]` probabilities, in the order of `classes_`."""
        return self._apply(X, lambda scores, labels: scores.probabilities(len(labels))[:, np.argsort(labels)])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy. Labels are compared as the model compares them."""
        predicted = self.predict(X)
        numbers = [self.model_.class_numbers(labels) for labels in (predicted, as_labels(y, len(predicted)))]
        return float(np.average(numbers[0] == numbers[1], weights=sample_weight))

    def score_samples(self, X: Any) -> np.ndarray:
        """How familiar each sample is. As elsewhere in scikit-learn, lower means more novel."""
        return self._apply(X, lambda scores, _: scores.familiarity.astype(np.float64))

    @library_settings()
    def is_novel(self, X: Any, rate: float = 0.05) -> np.ndarray:
        """Whether each sample is unlike all that was learned. About `rate` of known ones are flagged too."""
        model = self.model_
        if (least := model.least_familiarity(rate)) is None:
            raise ValueError(f"is_novel is for the defaults: with preset={self.preset}, use score_samples")
        return self._apply(X, lambda scores, _: scores.familiarity < least, model)

    @library_settings()
    def embed(self, X: Any) -> np.ndarray:
        """`[N,D]` vectors in the space in which the model compares samples. Learning changes that space."""
        model = self.model_
        x, (backbone, head) = later_inputs(self, X, model.backbone), model.predictor
        return np.concatenate([head.embed(host_features(backbone, [batch])) for batch in in_batches(x)])

    def save(self, folder: epath.PathLike) -> None:
        """Saves the whole state. If `folder` holds a model, it is replaced in one step.

        The save is refused if another has saved there since this estimator loaded or saved that folder.
        """
        self._save(folder, lambda model: model)

    def export(self, folder: epath.PathLike) -> None:
        """Saves the model after a refit, with no memory of raw samples."""
        self._save(folder, Model.without_samples)

    @library_settings()
    def export_onnx(self, path: epath.PathLike) -> None:
        """Writes the model that `export` saves as one ONNX file, which gives `probabilities` and `novelty`.

        It needs the `onnx` extra. Meanwhile the converter patches JAX, so no other thread may use that.
        """
        export_onnx(self.model_, path)

    @library_settings()
    def _save(self, folder: epath.PathLike, prepare: Callable[[Model], Model]) -> None:
        (model, _, checksums), store = self._current, Store(folder)
        save_model(prepare(model), store, known=checksums.setdefault(str(store.folder), set()))

    @classmethod
    @library_settings()
    def load(cls, folder: epath.PathLike, backbone: Any = None) -> Self:
        """Opens what `save`, `export` or a training command wrote.

        `backbone` is the custom backbone that it had, or a new place for its pretrained weights.
        """
        store = Store(folder)
        model, manifest = load_model(store, [cls.method_type], backbone)
        preset, settings = model.config.preset, model.config.flat()
        seed, name = settings.pop("seed"), settings.pop("backbone.name")
        defaults = model.config.create(preset).flat()
        changed = {key: value for key, value in settings.items() if value != defaults[key]}
        self = cls(preset, backbone if name == "custom" else name, changed or None, seed)
        self._fitted = _Fitted(model, self._parameters, {str(store.folder): {manifest["checksum"]}})
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags
