"""Learns from an image folder, saves the model, and later adds a class without the old images."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from continual_jax.data import load_dataset
from gkde_jax import GKDEClassifier

with tempfile.TemporaryDirectory() as root:
    digits = load_digits()  # Stands in for your own folders: monday/zero, monday/one, friday/two.
    for i in np.flatnonzero(digits.target < 3):
        folder = Path(root, ["monday/zero", "monday/one", "friday/two"][digits.target[i]])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(digits.images[i] * 15)).save(folder / f"{i}.png")

    monday = load_dataset(f"{root}/monday")
    GKDEClassifier().fit(monday.x_train, monday.y_train).save(f"{root}/model")

    friday = load_dataset(f"{root}/friday")
    model = GKDEClassifier.load(f"{root}/model").partial_fit(friday.x_train, friday.y_train)
    old, new = model.score(monday.x_test, monday.y_test), model.score(friday.x_test, friday.y_test)
    print(f"Classes {model.classes_}: {old:.1%} on the old ones, {new:.1%} on the new one")
