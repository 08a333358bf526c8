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
    shrinkage: float | None = setting(None, "Of the bandwidth matrix; none adapts.", least=1e-4, most=1)
    sharpness: float | None = setting(None, "Anchor spread over twice H; none adapts.", above=0)
    ridge: float = setting(0.3, "On the anchor weights. A large one gives the plain KDE.", least=0)
    balance: float | None = setting(
        None, "The power of rarity that scales a class; none adapts.", least=0, most=1
    )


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

    PAPER = PaperGKDEConfig
