"""The discrepancy as a drift detector.

Two classifiers that agree on familiar data go their own ways on unfamiliar data. The discrepancy measures
that change, and needs no labels for the new data.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

from oddl_jax import discrepancy

images, y = load_digits().images, load_digits().target
order = np.random.default_rng(0).permutation(len(y))
x, y = images[order].reshape(-1, 64) / 16, y[order]
pair = [model.fit(x[:800], y[:800]) for model in (LogisticRegression(), KNeighborsClassifier())]
reference = [model.predict(x[800:1200]) for model in pair]

windows = [x[1200:1400], x[1400:1600], x[1600:].reshape(-1, 8, 8).swapaxes(1, 2).reshape(-1, 64)]
scores = [float(discrepancy(reference, [model.predict(window) for model in pair])) for window in windows]
for name, score in zip(["as before", "as before", "transposed"], scores, strict=True):
    print(f"{name}: {score:.2f}{'  drift' if score > 0.15 else ''}")
