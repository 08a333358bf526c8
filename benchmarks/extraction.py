"""Times frozen feature extraction beside PyTorch, with the same weights. It needs the peers extra.

python benchmarks/extraction.py
"""

import time
from collections.abc import Callable

import numpy as np
import timm
import torch
import transformers

from continual_jax.backbones import Backbone
from continual_jax.backbones.vision import RECIPES
from continual_jax.settings import Config
from continual_launch.command import run_command

#: Each backbone's input side, and how many images are timed.
CASES = [
    ("resnet18", 128, 128),
    ("resnet18", 224, 64),
    ("vit_tiny", 224, 64),
    ("dinov2_small", 224, 32),
    ("vit_b16", 224, 16),
]


def rate(function: Callable[[np.ndarray], object], x: np.ndarray) -> float:
    """Images a second: the best of two passes, after one to warm up."""
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        function(x)
        seconds.append(time.perf_counter() - started)
    return len(x) / min(seconds[1:])


def pytorch_extractor(name: str) -> Callable[[np.ndarray], object]:
    recipe = RECIPES[name]
    if recipe.repository.startswith("timm/"):
        network = timm.create_model(f"hf-hub:{recipe.repository}", pretrained=True, num_classes=0)
    else:
        network = transformers.AutoModel.from_pretrained(recipe.repository)
    network = network.eval().to(memory_format=torch.channels_last)
    mean, std = (255 * torch.tensor(values)[:, None, None] for values in (recipe.mean, recipe.std))

    @torch.inference_mode()
    def extract(x: np.ndarray) -> object:
        return [network((batch.permute(0, 3, 1, 2) - mean) / std) for batch in torch.from_numpy(x).split(8)]

    return extract


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name, side, count in CASES:
        x = np.random.default_rng(0).integers(256, size=(count, side, side, 3), dtype=np.uint8)
        config = Config.create(overrides={"backbone.name": name, "backbone.image_size": side})
        ours, theirs = rate(Backbone.fit(config, x), x), rate(pytorch_extractor(name), x)
        print(
            f"{name:13} {side} px: {ours:6.1f} images/s, PyTorch {theirs:6.1f}, ratio {ours / theirs:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    run_command(main, __doc__)
