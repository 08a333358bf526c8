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


INTENTS = {
    "password": "reset my password; I can't log in; my account is locked; the login page rejects me; "
    "I lost my passcode; how do I change my password; send me a new PIN; help me sign in; "
    "my password stopped working; I don't remember my login details; "
    "unlock my account; the password is wrong; I need a new password; I'm locked out; "
    "email me a reset link; why can't I sign in",
    "refund": "give me my money back; I'd like to return this; how do I claim a refund; undo this charge; "
    "when will I be reimbursed; I was billed twice; it broke, so refund me; cancel and repay me; "
    "my refund hasn't come; can I get the payment back; "
    "refund my last order; I want to send it back; please reverse the payment; you owe me a refund; "
    "credit my card again; what is your refund policy",
    "delivery": "track my parcel; where is my order; when does it ship; the courier never came; "
    "move the delivery to Friday; my package is late; has it been sent yet; it hasn't arrived; "
    "what is the tracking number; how long does shipping take; "
    "when will my parcel arrive; is my order on its way; I missed the delivery; the package is lost; "
    "ship it to another address; who delivers it",
}
model = GKDEClassifier(backbone=encode)
for intent, listed in INTENTS.items():  # Each could come on another day.
    texts = listed.split("; ")
    model.partial_fit(tokens(texts), [intent] * len(texts))

queries = ["I forgot my password", "I want a refund", "where is my package", "who painted the Mona Lisa"]
unknown = model.is_novel(tokens(queries), rate=0.1)  # About a tenth of real requests are flagged too.
answers = np.where(unknown, "unknown", model.predict(tokens(queries))).tolist()
print(dict(zip(queries, answers, strict=True)))
