"""Hashes the code behind a figure, so that the page can mark the figures of code that has changed."""

import ast
import functools
import hashlib
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_BACKBONES = "continual_jax/backbones/*", "continual_jax/numerics/*"
_SHARED = (
    *_BACKBONES,
    *(
        f"continual_jax/{name}"
        for name in ("method", "model", "predictor", "scores", "settings", "data/dataset")
    ),
    *(f"continual_jax/run/{name}" for name in ("evaluation", "loop", "metrics", "streams")),
)
_LAYERS = ("continual_jax/nn/*",)
# These decide only the runs that have an image network.
_NETWORKS = (
    *(f"continual_jax/backbones/{n}" for n in ("adapters", "publisher", "resnet", "vi*", "weights")),
    "continual_jax/nn/convolution",
    "gkde_jax/adaptation",
)
_RIDGE = (
    "gkde_jax/config",
    "gkde_jax/ridge/*",
    "continual_jax/anytime",
    "continual_jax/prequential",
    "continual_jax/corrections",
)
_EXPANSION = tuple(f"oddl_jax/{name}" for name in ("config", "expansion", "memory", "selection"))
_ROUTING = tuple(f"oddl_jax/{name}" for name in ("drift", "events", "learner", "prototypes", "router"))
_SOURCES = {
    "backbones": _BACKBONES,
    "adaptation": (),
    "gkde": (*_SHARED, *_RIDGE, "gkde_jax/method"),
    "oddl": (*_SHARED, *_RIDGE, *_EXPANSION, *_ROUTING),
    "paper gkde": (*_SHARED, *_LAYERS, "gkde_jax/*"),
    "paper oddl": (
        *_SHARED,
        *_LAYERS,
        *_EXPANSION,
        *(f"oddl_jax/{name}" for name in ("paper", "ne*", "theory", "tracking")),
    ),
    "river": ("benchmarks/results/river_learners",),
    "scikit-learn": ("benchmarks/results/shapes",),
    "simple scores": ("benchmarks/results/trust",),
    "avalanche": ("benchmarks/speed/avalanche_lib",),
}


@functools.cache
def code_hash(method: str, network: bool = False, root: Path = _ROOT) -> str:
    """A hash of the modules that decide a method's figures. Comments and layout have no effect."""

    def files(patterns: tuple[str, ...]) -> set[Path]:
        return {path for pattern in patterns for path in root.glob(f"{pattern}.py")}

    own = files(_SOURCES.get(method, (*_SHARED, *_LAYERS, "continual_jax/baselines/*")))
    paths = sorted(own | files(_NETWORKS + _LAYERS) if network else own - files(_NETWORKS))
    return hashlib.sha256("".join(map(_code, paths)).encode()).hexdigest()[:12]


def _code(path: Path) -> str:
    return _outline(ast.parse(path.read_text(encoding="utf-8")))


def _outline(node: object) -> str:
    """A syntax tree without its docstrings. `ast.dump` and `ast.unparse` differ between Python's versions."""
    if isinstance(node, list):
        return "".join(map(_outline, node))
    if not isinstance(node, ast.AST):
        return repr(node)
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    if isinstance(node, ast.Constant) and node.value == "":  # Python 3.12 leaves these in f-strings.
        return ""
    fields = "".join(f"{name}={_outline(value)}," for name, value in ast.iter_fields(node) if value != [])
    return f"{type(node).__name__}({fields})"
