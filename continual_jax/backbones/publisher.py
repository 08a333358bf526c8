"""How the publisher of pretrained weights prepares an image, from the config of timm or transformers."""

import json
from pathlib import Path
from typing import Any, NamedTuple

_RESAMPLING = {
    1: "lanczos3",
    2: "linear",
    3: "cubic",
    "bilinear": "linear",
    "bicubic": "cubic",
    "lanczos": "lanczos3",
}
CONFIGS = "config.json", "preprocessor_config.json"


class Conventions(NamedTuple):
    """What the weights do not tell.

    Attributes:
      crop: the share of the side that is kept.
      squash: whether an oblong image is squashed to a square. Otherwise its ends are cut off.
      epsilon: that of a transformer's layer norms.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop: float = 1.0
    resampling: str = "cubic"
    squash: bool = False
    epsilon: float = 1e-6

    @classmethod
    def from_list(cls, values: list) -> "Conventions":
        return cls(tuple(values[0]), tuple(values[1]), *values[2:])


def read_conventions(folder: Path) -> Conventions | None:
    """From the config files in `folder`, or None if they say nothing of the preprocessing."""
    try:
        paths = [folder / name for name in CONFIGS]
        configs: list[dict] = [json.loads(path.read_bytes()) if path.exists() else {} for path in paths]
        model, processor = configs
        if model.get("hidden_act", "gelu") != "gelu" or model.get("hidden_size", 64) != 64 * model.get(
            "num_attention_heads", model.get("hidden_size", 64) / 64
        ):
            raise ValueError("its activation or its number of attention heads is not this backbone's")
        if "mean" in (timm := model.get("pretrained_cfg", model)):
            resampling, squash = (
                _RESAMPLING[timm.get("interpolation", "bicubic")],
                timm.get("crop_mode") == "squash",
            )
            return Conventions.from_list(
                [timm["mean"], timm["std"], timm.get("crop_pct", 0.875), resampling, squash]
            )
        return _from_transformers(processor, model.get("layer_norm_eps", 1e-6)) if processor else None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot use the config in {folder}: {error}") from None


def _from_transformers(processor: dict[str, Any], epsilon: float) -> Conventions:
    def side(size: Any) -> int:
        return size.get("shortest_edge") or size["height"] if isinstance(size, dict) else size

    size, normalise = processor.get("size", 224), processor.get("do_normalize", True)
    mean, std = (
        processor.get(f"image_{key}", 0.5) if normalise else off for key, off in [("mean", 0), ("std", 1)]
    )
    crop = side(processor["crop_size"]) / side(size) if processor.get("do_center_crop") else 1.0
    squash = not isinstance(size, dict) or "height" in size
    channels = [value if isinstance(value, list) else [value] * 3 for value in (mean, std)]
    return Conventions.from_list(
        [*channels, min(crop, 1), _RESAMPLING[processor.get("resample", 2)], squash, epsilon]
    )
