"""Predictors: pytrees of fitted arrays, which turn samples into class probabilities."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from continual_jax.backbones import Backbone
from continual_jax.data.checks import channels_last
from continual_jax.devices import with_auto_axes
from continual_jax.numerics import Array
from continual_jax.numerics.batching import map_rows
from continual_jax.scores import Scores


class Predictor(struct.PyTreeNode):
    """A fitted classifier of features. A subclass declares its arrays as fields, and writes `logits`."""

    def logits(self, x: Array) -> jax.Array:
        """`[B,D]` -> `[B,C]` log-probabilities by class number, up to a constant a row. It must be traceable.

        A class that has not been learned has `-inf`.
        """
        raise NotImplementedError

    def logits_and_familiarity(self, x: Array) -> tuple[jax.Array, jax.Array]:
        """Those of `scores`, but traceable. A subclass that has its own `scores` needs its own of this."""
        if type(self).scores is not Predictor.scores:
            raise NotImplementedError(f"{type(self).__name__} has no traceable novelty score")
        return (logits := self.logits(x)), logits.max(1)

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> "Predictor":
        """From its fields as they were saved, which are nested dictionaries."""
        return cls(**saved)

    def scores(self, x: np.ndarray) -> Scores:
        """The logits on the host, with what each component said. By default there is one component."""
        logits = map_rows(lambda batch: _logits(self, batch), x)
        return Scores.from_logits(logits, np.flatnonzero(np.isfinite(logits).any(0))[None])

    def least_familiarity(self, rate: float) -> float | None:
        """What that share of new samples of known classes fall below, if the method can tell."""
        return None

    def embed(self, x: np.ndarray) -> np.ndarray:
        """The samples in the space in which they are compared."""
        return x

    def generate(self, count: int) -> np.ndarray | None:
        """`[K,count,D]` samples from each component's VAE, if components have one."""
        return None


_logits = jax.jit(lambda predictor, x: predictor.logits(x))


class ModelPredictor(struct.PyTreeNode):
    """A whole model: its backbone, its method's predictor, and each sorted label's class number."""

    backbone: Backbone
    head: Predictor
    numbers: Array

    def log_proba(self, x: Array) -> jax.Array:
        """`[N,C]` log-probabilities in the order of `classes_`, under `jit`, `vmap` and `grad` too.

        One sample without its batch axis gives `[C]`.
        """
        shape = self.backbone.shape
        # `[1,H,W]` is a batch of one grey image.
        if lone := x.shape in (shape, shape[:2]) or (shape[-1] == 3 and x.shape == (3, *shape[:2])):
            x = x[None]
        x = channels_last(x)
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            log_proba = with_auto_axes(ModelPredictor._log_proba, x)(self, x)
        return log_proba[0] if lone else log_proba

    def _log_proba(self, x: Array) -> jax.Array:
        return self._by_label(self.head.logits(self.backbone.apply(x)))

    def probabilities_and_novelty(self, features: Array) -> tuple[jax.Array, jax.Array]:
        """`[N,C]` and `[N]`, from what `backbone.apply` gives. It is traceable."""
        logits, familiarity = self.head.logits_and_familiarity(features)
        return jnp.exp(self._by_label(logits)), -familiarity

    def _by_label(self, logits: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(jnp.take(logits, self.numbers, axis=1, mode="fill", fill_value=-np.inf))
