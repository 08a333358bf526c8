"""Learns from photos of any size, adds a class the next day, and serves a model that rejects unknown ones."""

import json
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps
from sklearn.datasets import load_digits

from gkde_jax import GKDEClassifier

with tempfile.TemporaryDirectory() as root:
    digits, names = (
        load_digits(),
        ["zero", "one", "two", "three", "four"],
    )  # They stand in for your own photos.
    for i in np.flatnonzero(digits.target < 5)[:250]:
        photo = Image.fromarray(np.uint8(digits.images[i] * 15)).resize((100 + i % 30, 110))
        photo.save(f"{root}/{names[digits.target[i]]}-{i}.jpg")
    zeros, ones, (unseen, *twos), _, (stranger, *_) = (sorted(Path(root).glob(f"{name}-*")) for name in names)

    # Without a config, photos are read at 256 × 256 and go through a pretrained ViT.
    model = GKDEClassifier(config={"stream.image_side": 8, "backbone.filters": 8})
    model.fit(zeros + ones, ["zero"] * len(zeros) + ["one"] * len(ones)).save(f"{root}/model")

    model = GKDEClassifier.load(f"{root}/model").partial_fit(twos, ["two"] * len(twos))
    model.export_onnx(f"{root}/model.onnx")

    # The server needs only onnxruntime and NumPy, and something that decodes photos.
    session = onnxruntime.InferenceSession(f"{root}/model.onnx")
    metadata = {name: json.loads(text) for name, text in session.get_modelmeta().custom_metadata_map.items()}
    _, height, width, channels = session.get_inputs()[0].shape
    answers = []
    for path in (unseen, stranger):
        with Image.open(path) as file:
            photo = ImageOps.exif_transpose(file).convert("RGB" if channels == 3 else "L")
        pixels = np.reshape(ImageOps.fit(photo, (width, height)), (1, height, width, channels))
        probabilities, novelty = session.run(None, {"inputs": pixels})
        known = novelty[0] <= metadata["novelty_limits"]["0.05"]
        answers.append(metadata["labels"][probabilities.argmax()] if known else "unknown")
        print(f"{path.name} is {answers[-1]}")
