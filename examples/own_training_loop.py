"""The KDE loss in your own Flax and Optax loop."""

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

from gkde_jax import kde_log_density, kde_loss

x, y = load_digits(return_X_y=True)
x_train, y_train, x_test, y_test = x[:1400] / 16, y[:1400], x[1400:] / 16, y[1400:]
examples = np.stack([x_train[y_train == c][:50] for c in range(10)])  # [classes, anchors, pixels]


def unit_length(z):
    return z / jax.numpy.linalg.norm(z, axis=-1, keepdims=True)


network = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(16), unit_length])
optimizer = optax.adam(1e-3)
params = network.init(jax.random.key(0), x_train)
state = optimizer.init(params)


@jax.jit
def step(params, state, x, y):
    anchors = network.apply(params, examples)  # Outside `loss`, so they carry no gradient.

    def loss(params):
        return kde_loss(network.apply(params, x), y, anchors, 0.3, form="posterior").mean()

    updates, state = optimizer.update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, updates), state


for rows in np.random.default_rng(0).integers(1400, size=(300, 128)):
    params, state = step(params, state, x_train[rows], y_train[rows])

densities = kde_log_density(network.apply(params, x_test), network.apply(params, examples), 0.3)
accuracy = np.mean(densities.argmax(1) == y_test)
print(f"Accuracy: {accuracy:.1%}")
