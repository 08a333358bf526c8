"""Your own method: Gaussian naive Bayes, learned from running sums.

continual-baseline --method=examples.own_method.NaiveBayes --config.smoothing=0.2
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from continual_jax.method import Method
from continual_jax.predictor import Predictor
from continual_jax.settings import Config, setting


@dataclasses.dataclass(frozen=True)
class BayesConfig(Config):
    smoothing: float = setting(0.1, "Added to every variance, in units of their mean.", above=0)


class Sums(NamedTuple):
    counts: jax.Array  # [C]
    sums: jax.Array  # [C,D]
    squares: jax.Array  # [C,D]


class Gaussians(Predictor):
    log_priors: jax.Array
    means: jax.Array
    variances: jax.Array

    def logits(self, x):
        terms = (x[:, None] - self.means) ** 2 / self.variances + jnp.log(self.variances)
        return self.log_priors - terms.sum(2) / 2


class NaiveBayes(Method):
    name = "naive-bayes"
    config_type = BayesConfig

    def init(self, dimension, num_classes):
        return Sums(jnp.zeros(num_classes), *jnp.zeros((2, num_classes, dimension)))

    def update(self, state, x, y):
        return Sums(state.counts.at[y].add(1), state.sums.at[y].add(x), state.squares.at[y].add(x**2)), {}

    def predictor(self, state):
        means, squares = (total / jnp.maximum(state.counts, 1)[:, None] for total in state[1:])
        variances = jnp.maximum(squares - means**2, 0)
        return Gaussians(jnp.log(state.counts), means, variances + self.config.smoothing * variances.mean())
