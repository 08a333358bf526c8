"""A model as one ONNX file. The graph is a trace of its predictor, so it has no arithmetic of its own."""

import json

import jax
import numpy as np
from etils import epath

from continual_jax.backbones import Backbone
from continual_jax.data.cells import NUMBER
from continual_jax.model import Model
from continual_jax.predictor import ModelPredictor
from continual_jax.storage.files import write_bytes

_OUTPUTS = "probabilities", "novelty"
_TOLERANCE = 1e-3
_RATES = 0.01, 0.02, 0.05, 0.1, 0.2


@jax.enable_x64(False)  # The graph is float32, whatever the caller uses.
def export_onnx(model: Model, path: epath.PathLike) -> None:
    """Writes the model without its raw samples, once onnxruntime has agreed with it on some probes."""
    path = epath.Path(path).expanduser()
    if path.is_dir():
        raise ValueError(f"{path} is a folder: name the file to write, such as model.onnx")
    try:
        from continual_jax.storage import onnx_graph
    except ImportError as error:
        raise ImportError(f'export_onnx needs the onnx extra: pip install ".[onnx]" ({error})') from error
    model = model.without_samples()
    predictor = ModelPredictor(*model.predictor, np.argsort(model.labels))
    _refuse_categories(predictor.backbone)
    probes = _probes(predictor.backbone)
    try:
        content = onnx_graph.convert(
            predictor.backbone.apply,
            predictor.probabilities_and_novelty,
            probes[0],
            _OUTPUTS,
            _metadata(model),
        )
        _verify(onnx_graph.run(content, probes), predictor, probes)
    except Exception as error:  # The tracer, the converter and the runtime each have many kinds.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ValueError(
            f"this model ({model.method.name}, preset={model.config.preset}, "
            f"backbone={model.backbone.config.name}) cannot be exported to ONNX: {cause:.300}"
        ) from error
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(path, content)


def _refuse_categories(backbone: Backbone) -> None:
    if columns := backbone.columns:
        for name, kind in zip(columns.names, columns.kinds, strict=True):
            if kind != NUMBER:
                raise ValueError(
                    f"this model cannot be exported to ONNX: its column {name!r} takes text, which is "
                    "hashed outside the graph. Train on numbers, such as those of a OneHotEncoder"
                )


def _probes(backbone: Backbone) -> np.ndarray:
    """A few inputs of the type that the file takes, which for images is that of the first ones."""
    noise = np.random.default_rng(0).random((3, *backbone.shape))
    if pixels := backbone.pixels:
        values = pixels.black + noise * (pixels.whites[pixels.native] or 1)
        return np.asarray(values).astype(("uint8", "uint16", "float32")[pixels.native])
    centre = backbone.record.get("fill", backbone.record.get("origin", 0))
    return np.asarray(centre + (noise - 0.5) * [[0], [0.01], [1]], np.float32)


def _metadata(model: Model) -> dict[str, str]:
    backbone = model.backbone
    facts = {"labels": np.sort(model.labels).tolist(), "holds_raw_samples": model.holds_raw_samples}
    if limits := {rate: -least for rate in _RATES if (least := model.least_familiarity(rate)) is not None}:
        facts["novelty_limits"] = limits
    if backbone.columns and backbone.columns.named:
        facts["columns"] = backbone.columns.names
    if backbone.pixels:
        facts["resize"] = "squash" if backbone.squashes else "crop"
    return {name: json.dumps(value) for name, value in facts.items()}


def _verify(outputs: list[np.ndarray], predictor: ModelPredictor, probes: np.ndarray) -> None:
    got, expected = np.column_stack(outputs), np.column_stack(_outputs(predictor, probes))
    # A probe may be far from the data, where distances, and so their rounding, grow as the novelty does.
    if not (abs(got - expected) <= _TOLERANCE * (1 + abs(expected[:, -1:]) / 10)).all():
        raise ValueError(f"onnxruntime's answers differ from the model's by {abs(got - expected).max():.2g}")


@jax.jit
def _outputs(predictor: ModelPredictor, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return predictor.probabilities_and_novelty(predictor.backbone.apply(x))
