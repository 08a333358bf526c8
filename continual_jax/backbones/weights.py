"""Pretrained weights, from the `safetensors` files of timm and transformers."""

import contextlib
import math
import re
from pathlib import Path

import jax
import numpy as np
from flax import traverse_util
from safetensors import SafetensorError
from safetensors.numpy import load_file

from continual_jax.backbones.publisher import CONFIGS
from continual_jax.numerics import PyTree
from continual_jax.numerics.trees import digest

_FILE = "model.safetensors"
# Turns transformers' names into timm's, in order.
_RENAMES = {
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.": "",
    r"^encoder\.layer\.": "blocks.",
    r"attention\.attention\.": "attn.",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"^layernorm": "norm",
    r"layer_scale(\d)\.lambda1|ls(\d)\.gamma": r"ls\1\2",
}
# Tensors that play no part in the features: classification heads, and what only training needs.
_UNUSED = re.compile(r"^(fc|head|pre_logits|classifier|pooler)_|^mask_token$|num_batches_tracked$")
_SUFFIXES = {
    "kernel": "_weight",
    "scale": "_weight",
    "bias": "_bias",
    "mean": "_running_mean",
    "var": "_running_var",
}


def load_weights(path: Path, template: PyTree, strict: bool = True, antialias: bool = True) -> PyTree:
    """Fills `template`, the shapes of a network's variables, from a file. If `strict`, it holds no more.

    Without `antialias`, position embeddings are resized as the file's own library does it.
    """
    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise ValueError(f"cannot read the weights in {path}: {error}") from None
    antialias = antialias or not any("embeddings." in name for name in tensors)
    for pattern, replacement in _RENAMES.items():
        tensors = {re.sub(pattern, replacement, name): value for name, value in tensors.items()}
    for name in [name for name in tensors if ".query." in name]:
        thirds = [tensors.pop(name.replace("query", part), np.zeros(0)) for part in ("query", "key", "value")]
        tensors[name.replace("query", "qkv")] = np.concatenate(thirds)
    tensors = {name.replace(".", "_"): value for name, value in tensors.items()}

    variables = {}
    for key, wanted in traverse_util.flatten_dict(template).items():
        name = key[-2] + _SUFFIXES[key[-1]] if key[-1] in _SUFFIXES else key[-1]
        value = tensors.pop(name, np.zeros(0)).astype(np.float32)
        if key[-1] == "kernel" and value.ndim > 1:
            value = value.transpose(*range(2, value.ndim), 1, 0)
            value = value.reshape(-1, value.shape[-1]) if wanted.ndim == 2 else value
        if (
            name == "pos_embed"
            and value.ndim == 3
            and math.sqrt(value.shape[1] - 1) % 1 == 0
            and value.shape != wanted.shape
        ):
            value = _resize_positions(value, math.isqrt(wanted.shape[1] - 1), antialias)
        if value.shape != wanted.shape:
            raise ValueError(
                f"the weights in {path} do not fit this backbone: it needs {name}, {wanted.shape}"
            )
        variables[key] = np.ascontiguousarray(value)
    if strict and (leftovers := [name for name in tensors if not _UNUSED.search(name)]):
        raise ValueError(
            f"the weights in {path} are of another network: this backbone has no {min(leftovers)}"
        )
    return traverse_util.unflatten_dict(variables)


def weights_hash(variables: PyTree) -> np.ndarray:
    """As bytes. It leaves out the position embeddings, whose interpolation differs between machines."""
    leaves = jax.tree.leaves_with_path(variables)
    text = digest([leaf for path, leaf in leaves if "pos_embed" not in jax.tree_util.keystr(path)])
    return np.frombuffer(text.encode(), np.uint8)


def locate_weights(source: str, revision: str = "", configs: bool = False) -> tuple[Path, str]:
    """The file for a path or a hub repository, which may end in `@REVISION`, and the hub's commit for it.

    With `configs`, the publisher's config files are fetched to its folder too.
    """
    path = Path(source).expanduser()
    if path.exists():
        return path / _FILE if path.is_dir() else path, ""
    import huggingface_hub  # Slow to import.

    def fetch(name: str, revision: str) -> Path:
        cached = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision or None)
        return Path(
            cached
            if isinstance(cached, str)
            else huggingface_hub.hf_hub_download(repository, name, revision=revision or None)
        )

    repository, _, asked = source.partition("@")
    try:
        path = fetch(_FILE, revision or asked)
    except Exception as error:  # The hub's client raises many kinds.
        raise ValueError(
            f"the weights {source} are not a local path, and the hub did not give them: {error}"
        ) from None
    for name in CONFIGS if configs else ():
        with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):  # timm has only the first.
            fetch(name, path.parent.name)
    return path, path.parent.name


def _resize_positions(positions: np.ndarray, side: int, antialias: bool) -> np.ndarray:
    """Bicubic interpolation. timm antialiases. transformers does not, which costs DINOv2 much at 112 px."""
    old = math.isqrt(positions.shape[1] - 1)
    grid = positions[0, 1:].reshape(old, old, -1)
    if antialias:
        grid = np.asarray(jax.image.resize(grid, (side, side, grid.shape[2]), "cubic"))
    else:
        centres = (np.arange(side) + 0.5) * old / side - 0.5
        taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
        t = np.abs(taps - centres[:, None])
        keys = np.where(t < 1, (1.25 * t - 2.25) * t * t + 1, -0.75 * (t - 1) * (t - 2) ** 2)
        matrix = (keys[..., None] * (taps.clip(0, old - 1)[..., None] == np.arange(old))).sum(1)
        grid = np.einsum("ai,bj,ijd->abd", matrix, matrix, grid, optimize=True)
    return np.concatenate([positions[:, :1], grid.reshape(1, side * side, -1)], 1, dtype=np.float32)
