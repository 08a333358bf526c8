"""ODDL's settings."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from continual_jax.settings import Config, setting
from gkde_jax import PoolConfig


@dataclasses.dataclass
class ODDLConfig(Config):
    """`pool` and `buffer_size` apply to KDE components, and the fields after them to neural ones."""

    components: str = setting("kde", "neural is a classifier and a VAE each.", choices=("kde", "neural"))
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

    pool: PoolConfig = dataclasses.field(default_factory=PoolConfig)
    buffer_size: int = setting(2048, "Evicted samples that gather before they become anchors.", least=1)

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

    PAPER: ClassVar[Mapping[str, Any]] = {
        "components": "neural",
        "threshold": 0.2,
        "memory_size": 2000,
        "round_size": 50,
        "evict": 200,
        "selection": "random",
        "backbone.center": False,
        "backbone.fine_tune": True,
    }

    BENCHMARKS: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "mnist": {"stream.num_tasks": 5},
        "permuted-mnist": {
            "stream.scenario": "permuted",
            "stream.num_tasks": 10,
            "stream.samples_per_task": 1000,
            "threshold": 1.5,
        },
        "cifar10": {"stream.num_tasks": 5, "memory_size": 1000, "threshold": 0.35, "latent": 200},
        "cifar100": {"stream.num_tasks": 20, "memory_size": 5000, "threshold": 2.0, "latent": 200},
        "mini-imagenet": {
            "stream.num_tasks": 20,
            "stream.image_side": 84,
            "memory_size": 10_000,
            "threshold": 1.2,
            "latent": 200,
        },
    }

    def check(self) -> None:
        if not self.round_size <= self.evict <= self.memory_size:
            raise ValueError(
                f"evict must be from round_size, {self.round_size}, to memory_size, {self.memory_size}"
            )
        if self.backbone.fine_tune and self.components == "kde":
            raise ValueError("backbone.fine_tune needs components=neural")
        if self.track_risks and self.components == "kde":
            raise ValueError("track_risks needs components=neural: the bounds are for frozen components")
