"""Sorts requests by intent, with a sentence encoder as the backbone. It needs the onnx and test extras."""

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from gkde_jax import GKDEClassifier

ENCODER, LENGTH = "Xenova/all-MiniLM-L6-v2", 24
session = onnxruntime.InferenceSession(hf_hub_download(ENCODER, "onnx/model.onnx"))
tokenizer = Tokenizer.from_file(hf_hub_download(ENCODER, "tokenizer.json"))


def tokens(texts):
    return np.array([[*tokenizer.encode(text).ids, *[0] * LENGTH][:LENGTH] for text in texts])


def encode(batch):
    """A backbone is given float32 rows, which hold token ids exactly."""
    ids = np.int64(batch)
    mask = np.int64(ids > 0)
    (states,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
    sums = (states * mask[..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-9)


def requests(*actions):
    return [form.format(action) for action in actions for form in ("{}", "please {}", "how do I {}?")]


INTENTS = {
    "password": requests(
        "reset my password", "unlock my account", "change my login", "get a new PIN", "sign in again"
    ),
    "refund": requests(
        "get my money back", "return this item", "claim a refund", "undo this charge", "be reimbursed"
    ),
    "delivery": requests(
        "track my parcel", "find my order", "see when it ships", "reach the courier", "move the delivery"
    ),
}
model = GKDEClassifier(backbone=encode)
for intent, texts in INTENTS.items():  # Each could come on another day.
    model.partial_fit(tokens(texts), [intent] * len(texts))

queries = ["I forgot my password", "I want a refund", "where is my package", "who painted the Mona Lisa"]
answers = np.where(model.is_novel(tokens(queries)), "unknown", model.predict(tokens(queries))).tolist()
print(dict(zip(queries, answers, strict=True)))
