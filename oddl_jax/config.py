"""ODDL's settings."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from continual_jax.settings import Config, setting
from gkde_jax import GKDEConfig, PoolConfig

_PAPER: dict[str, Any] = {
    "threshold": 0.2,
    "memory_size": 2000,
    "round_size": 50,
    "evict": 200,
    "selection": "random",
}
_PAPER |= {"backbone.center": False, "backbone.fine_tune": True}
_PERMUTED = {"stream.scenario": "permuted", "stream.num_tasks": 10, "stream.samples_per_task": 1000}


def _colour(tasks: int, memory: int, threshold: float) -> dict[str, Any]:
    return _PAPER | {"stream.num_tasks": tasks, "memory_size": memory, "threshold": threshold, "latent": 200}


@dataclasses.dataclass(frozen=True)
class ExpansionConfig(Config):
    """The memory and the expansion test, which both forms of ODDL have."""

    threshold: float = setting(0.45, "λ: the discrepancy at which the mixture grows.", above=0)
    memory_size: int = setting(64, "Samples in the memory.", least=2, most=1_000_000)
    round_size: int = setting(16, "Samples that arrive between updates.", least=1)
    evict: int = setting(32, "Samples that leave a full memory, and so the gap between tests.", least=1)
    selection: str = setting(
        "oldest",
        "Which samples leave. diverse is ODDL-S; balanced is ODDL-S within the largest classes.",
        choices=("oldest", "random", "diverse", "balanced"),
    )
    max_components: int = setting(
        256, "At this many, the last one keeps learning; 1 is a single model.", least=1, most=4096
    )

    @property
    def expansion(self) -> "ExpansionConfig":
        """Just these settings, so that another seed or stream compiles nothing anew."""
        names = ExpansionConfig.__annotations__
        return ExpansionConfig(**{name: getattr(self, name) for name in names})

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.round_size <= self.evict <= self.memory_size:
            raise ValueError(
                f"evict must be from round_size, {self.round_size}, to memory_size, {self.memory_size}"
            )


@dataclasses.dataclass(frozen=True)
class PaperODDLConfig(ExpansionConfig):
    """ODDL as published. Make it with `create`, which applies the paper's memory and λ."""

    discrepancy: str = setting(
        "class_distance",
        "The loss in Eq. 17: the gap between class numbers, or disagreement with the routed pair.",
        choices=("class_distance", "routed"),
    )
    generated: int = setting(512, "Samples drawn from each VAE for a test.", least=1)
    hidden: int = setting(400, "Units in each hidden layer.", least=1)
    latent: int = setting(50, "The VAE's latent dimensions.", least=1)
    steps: int = setting(10, "Gradient steps in a round.", least=1)
    batch_size: int = setting(64, "Memory samples in a gradient step.", least=1)
    learning_rate: float = setting(1e-3, "Adam's step size.", above=0)
    track_risks: bool = setting(False, "Logs the paper's risks and bounds. It keeps raw samples to do so.")

    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "paper": _PAPER,
        "paper-mnist": _PAPER | {"stream.num_tasks": 5},
        "paper-permuted-mnist": _PAPER | _PERMUTED | {"threshold": 1.5},
        "paper-cifar10": _colour(5, 1000, 0.35),
        "paper-cifar100": _colour(20, 5000, 2.0),
        "paper-mini-imagenet": _colour(20, 10_000, 1.2) | {"stream.image_side": 84},
    }
    FINE_TUNED_BACKBONE = "slim_resnet18"


@dataclasses.dataclass(frozen=True)
class ODDLConfig(ExpansionConfig):
    """Default ODDL. `ODDLConfig.create("paper")` gives a `PaperODDLConfig`."""

    pool: PoolConfig = dataclasses.field(default_factory=PoolConfig)
    buffer_size: int = setting(2048, "Evicted samples that gather before they become anchors.", least=1)

    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "default": {},
        "stream": {**GKDEConfig.PRESETS["stream"], "buffer_size": 256},
    }
    PAPER = PaperODDLConfig
    ADAPTS = True
