"""GKDE's settings."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from continual_jax.settings import Config, setting
from gkde_jax.loss import LOSS_FORMS

_PAPER: dict[str, Any] = {"backbone.center": False, "backbone.fine_tune": True}
_MANY_CLASSES = _PAPER | {"embedding_dim": 64, "bandwidth": 0.3, "num_anchors": 1500}


@dataclasses.dataclass(frozen=True)
class PoolConfig:
    """The kernel classifier that both defaults use, in which all tasks pool their anchors."""

    anchors_per_class: int = setting(256, "The most anchors that a class keeps.", least=1, most=4096)
    max_anchors: int = setting(6144, "Past this total, classes keep fewer, down to 2.", least=1, most=32768)
    keep_samples: bool = setting(
        False, "Leaves samples unmerged while they fit max_anchors, until an export."
    )
    kernel: str = setting(
        "gaussian", "laplace has heavy tails, so its width matters less.", choices=("gaussian", "laplace")
    )
    shrinkage: float | None = setting(None, "Of the bandwidth matrix; none adapts.", least=1e-4, most=1)
    sharpness: float | None = setting(None, "Anchor spread over twice H; none adapts.", above=0)
    ridge: float | None = setting(
        None, "On the weights; a large one gives the plain KDE; none adapts.", least=0
    )
    balance: float | None = setting(
        None, "The power of rarity that scales a class; none adapts.", least=0, most=1
    )
    spheres: float | None = setting(None, "The weight of a round Gaussian a class; none adapts.", least=0)
    refit_each_until: int = setting(4, "Up to this many samples, an estimator refits after each.", least=0)
    refit_growth: float = setting(1.0, "Then it refits when the stream has grown by this share,", above=0)
    refit_every: int = setting(512, "or by this many samples.", least=1, most=4096)
    correctors: bool = setting(False, "Corrects predictions by the latest errors. For time-ordered data.")

    @property
    def laplace(self) -> bool:
        return self.kernel == "laplace"


# For time-ordered data, where each sample is predicted and then learned.
_STREAM: dict[str, Any] = {
    "pool.correctors": True,
    "pool.max_anchors": 512,
    "pool.keep_samples": True,
    # With these there is little to search for, so a refit is quick.
    "pool.kernel": "laplace",
    "pool.shrinkage": 0.2,
    "pool.sharpness": 0.25,
    "pool.balance": 0.0,
    "pool.spheres": 0.0,
    "pool.refit_each_until": 0,
    "pool.refit_growth": 2.0,
    "pool.refit_every": 864,  # With the warm-up, just short of 1,024: such strides thrash a cache.
}


@dataclasses.dataclass(frozen=True)
class PaperGKDEConfig(Config):
    """GKDE as published."""

    embedding_dim: int = setting(32, "d, the output of each task's own head.", least=1)
    bandwidth: float = setting(0.5, "h, the kernel's standard deviation.", above=0)
    num_anchors: int = setting(500, "n, the anchors drawn for each class.", least=1)
    anchor_noise: float = setting(0.0, "Noise added to anchors, in units of the bandwidth.", least=0)
    unit_embeddings: bool = setting(True, "Scales embeddings to length 1.")
    loss: str = setting("paper", "The form of the KDE loss.", choices=LOSS_FORMS)
    epochs: int = setting(10, "Passes over each task; 1 is strictly online.", least=1)
    batch_size: int = setting(128, "Samples in a training step.", least=1)
    learning_rate: float = setting(5e-4, "Adam's step size.", above=0)
    weight_decay: float = setting(1e-4, "The L2 penalty.", least=0)

    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "paper": _PAPER,
        "paper-cifar10": _PAPER | {"stream.num_tasks": 5},
        "paper-cifar100": _MANY_CLASSES | {"stream.num_tasks": 10},
        "paper-tinyimagenet": _MANY_CLASSES | {"stream.num_tasks": 100},
    }
    FINE_TUNED_BACKBONE = "resnet18"


@dataclasses.dataclass(frozen=True)
class GKDEConfig(Config):
    """Default GKDE. `GKDEConfig.create("paper")` gives a `PaperGKDEConfig`."""

    pool: PoolConfig = PoolConfig()

    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = {"default": {}, "stream": _STREAM}
    PAPER = PaperGKDEConfig
    ADAPTS = True
