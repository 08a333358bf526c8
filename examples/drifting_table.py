"""Predicts each row of a table before learning it, while the labels change their meaning and change back."""

import numpy as np
import pandas as pd

from oddl_jax import ODDLClassifier

rng, rows = np.random.default_rng(0), 1800
size = rng.integers(3, size=rows)
orders = pd.DataFrame(
    {
        "kilograms": rng.normal(2 + 4 * size, 0.7),
        "price": rng.normal(20 + 30 * size, 8),
        "region": rng.choice(["north", "south", None], rows),
    }
)
# For the middle third, each size of order goes to another carrier.
shifted = np.arange(rows) // 600 == 1
carriers = np.array(["bike", "van", "truck"])[(size + shifted) % 3]

model = ODDLClassifier(preset="stream")
right = model.test_then_train(orders, carriers) == carriers
print("Accuracy in each third:", right.reshape(3, -1).mean(1).round(2))
for event in model.events_:
    print(f"Row {event.position}: {event.kind}")
