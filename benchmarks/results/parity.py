"""Trains each paper's networks here and in PyTorch, from the same weights and batches.

Adam amplifies rounding, so PyTorch in float64 is the reference, and its own float32 shows what to expect.
It needs the peers extra.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from flax import traverse_util
from torch import nn
from torch.nn import functional

from benchmarks.speed.pytorch import paper_loss
from benchmarks.speed.pytorch_images import create_network
from continual_jax.backbones import Backbone
from continual_jax.nn.optimise import adam, init_state, shuffled_batches
from gkde_jax import GKDEConfig
from gkde_jax.task import Encoder, draw_anchor_rows, train_task
from oddl_jax import ODDLConfig, PaperODDL
from oddl_jax.memory import Memory, sample
from oddl_jax.neural import train_steps

_BATCH, _SAMPLES = 32, 160
_SUFFIXES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


class Outcome(NamedTuple):
    """The losses along the way, then batch norm's final means and variances, and the final outputs."""

    losses: Any
    statistics: Any
    embeddings: Any


def _by_torch_name(variables: Any) -> Iterator[tuple[str, np.ndarray]]:
    """With underscores for dots."""
    for (*_, layer, name), value in traverse_util.flatten_dict(variables).items():
        yield name if layer == "network" else f"{layer}_{_SUFFIXES.get(name, name)}", np.array(value)


def _load(module: nn.Module, variables: Any) -> nn.Module:
    given = dict(_by_torch_name(variables))
    for name, tensor in module.cpu().state_dict().items():
        if tensor.is_floating_point():
            value = torch.from_numpy(given.pop(name.replace(".", "_")))
            if tensor.ndim == 4:
                value = value.view(*tensor.shape[2:], -1, len(tensor)).permute(3, 2, 0, 1)
            tensor.copy_(value.T if value.ndim == 2 else value)
    assert not given, given.keys()
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.register_forward_hook(_undo_bessel)
    return module


def _undo_bessel(layer: nn.BatchNorm2d, inputs: tuple, _: Any) -> None:
    """Flax's running variance is divided by n, and PyTorch's by n - 1."""
    if layer.training:
        x = inputs[0].detach()
        layer.running_var.data -= layer.momentum * x.var((0, 2, 3)) / x[:, 0].numel()


def _statistics(named: Any) -> np.ndarray:
    values = {name.replace(".", "_"): np.ravel(value) for name, value in named if "running" in name}
    return np.concatenate([[], *(values[name] for name in sorted(values))])


def _images(backbone: Backbone, x: Any, dtype: torch.dtype) -> torch.Tensor:
    mean, std = backbone.network.conventions[:2]
    return torch.tensor((np.reshape(x, (-1, *backbone.shape)) - mean) / std, dtype=dtype).permute(0, 3, 1, 2)


def _gaps(ours: Outcome, theirs: Callable[[torch.dtype], Outcome]) -> dict[str, float]:
    """Norms of the differences from the reference, relative to its own."""
    reference = theirs(torch.float64)
    return {
        f"{side}_{name}": float(np.linalg.norm(np.subtract(got, expected)) / np.linalg.norm(expected))
        for side, outcome in [("our", ours), ("their", theirs(torch.float32))]
        for name, got, expected in zip(Outcome._fields, outcome, reference, strict=True)
        if len(expected)
    }


def gkde(images: np.ndarray, y: np.ndarray, name: str, steps: int, rate: float) -> dict[str, float]:
    """A task of two classes, whose anchors are drawn anew after every five steps."""
    settings = {"backbone.name": name, "backbone.image_size": 32, "backbone.augment": False}
    settings |= {"batch_size": _BATCH, "epochs": steps * _BATCH // _SAMPLES, "num_anchors": 100}
    settings |= {"learning_rate": rate}
    config = GKDEConfig.create("paper", settings)
    rows = np.concatenate([np.flatnonzero(y == label)[: _SAMPLES // 2] for label in (0, 1)])
    backbone = Backbone.fit(config, images[rows])
    x, y, encoder = backbone.prepare(images[rows]), y[rows], Encoder(backbone.network, 32, True)
    key = jax.random.fold_in(jax.random.key(config.seed), 0)
    start = init_state(encoder, adam(config.learning_rate), key, x[:1], backbone.variables).variables
    model, losses = train_task(encoder, backbone.variables, config, x, y, 0)

    def theirs(dtype: torch.dtype) -> Outcome:
        trunk = _load(create_network(name, 32), {kind: tree["trunk"] for kind, tree in start.items()})
        head = _load(
            nn.ModuleDict({"head": nn.Linear(trunk.num_features, 32)}), {"head": start["params"]["head"]}
        )
        network, pixels = nn.Sequential(trunk, head["head"]).to(dtype), _images(backbone, x, dtype)
        optimiser = torch.optim.Adam(
            network.parameters(), config.learning_rate, weight_decay=config.weight_decay
        )
        rng, losses = np.random.default_rng([config.seed, 4, 0]), []

        @torch.no_grad()
        def anchors() -> torch.Tensor:
            z = functional.normalize(network.eval()(pixels))[draw_anchor_rows(rng, y, 2, config.num_anchors)]
            rng.standard_normal(z.shape, np.float32)  # The anchors' noise, which has no weight.
            return z

        for _ in range(config.epochs):
            fixed = anchors()
            for batch, _ in shuffled_batches(rng, len(y), _BATCH):
                z = functional.normalize(network.train()(pixels[batch]))
                losses.append(
                    _descend(optimiser, paper_loss(z, torch.tensor(y[batch]), fixed, config.bandwidth))
                )
        by_epoch = np.reshape(losses, (config.epochs, -1)).mean(1)
        return Outcome(by_epoch, _statistics(trunk.state_dict().items()), anchors().numpy())

    return _gaps(Outcome(losses, _statistics(_by_torch_name(model.variables)), model.anchors), theirs)


def _descend(optimiser: torch.optim.Optimizer, loss: torch.Tensor) -> float:
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    return loss.item()


class _VAE(nn.Module):
    """For 32 × 32 colour images. Dense layers see the channels last."""

    def __init__(self, params: Any, latent: int) -> None:
        super().__init__()

        def convolutions(size: int, stride: int, *widths: tuple[int, int]) -> dict[str, nn.Module]:
            return {f"Conv_{i}": nn.Conv2d(*pair, size, stride, 1) for i, pair in enumerate(widths)}

        down = convolutions(4, 2, (3, 32), (32, 64), (64, 128)) | {"layers_1": nn.Linear(2048, 2 * latent)}
        up = {"Dense_0": nn.Linear(latent, 2048)} | convolutions(3, 1, (128, 256), (64, 128), (32, 12))
        self.down, self.up = (
            _load(nn.ModuleDict(down), params["encoder"]),
            _load(nn.ModuleDict(up), params["decoder"]),
        )

    def forward(self, x: torch.Tensor, noise: Any) -> torch.Tensor:
        """The ELBO of `[B,H,W,3]` pixels."""
        (*down, posterior), (first, *up), h = self.down.values(), self.up.values(), x.permute(0, 3, 1, 2)
        for layer in down:
            h = layer(h).relu()
        mean, log_variance = posterior(h.permute(0, 2, 3, 1).flatten(1)).chunk(2, 1)
        h = first(mean + (log_variance / 2).exp() * noise).view(-1, 4, 4, 128).permute(0, 3, 1, 2)
        for layer in up:
            h = functional.pixel_shuffle(
                layer(h.relu()).unflatten(1, (4, -1)).transpose(1, 2).flatten(1, 2), 2
            )
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2
        return -(h.sigmoid().permute(0, 2, 3, 1) - x).square().sum((1, 2, 3)) - divergence


def oddl(images: np.ndarray, y: np.ndarray, name: str, steps: int, rate: float) -> dict[str, float]:
    """One component on a memory of all classes. Its "embeddings" are its logits, and its ELBOs over 100."""
    config = ODDLConfig.create(
        "paper-cifar10", {"backbone.name": name, "backbone.augment": False, "learning_rate": rate}
    )
    rows = np.linspace(0, len(y) - 1, _SAMPLES).astype(int)
    backbone = Backbone.fit(config, images[rows])
    memory = Memory(backbone.prepare(images[rows]), y[rows].astype(np.int32), np.int32(_SAMPLES))
    method, key = PaperODDL(config, backbone), jax.random.key(0)
    network, first = method.network(backbone.dimension, 10), method.init(backbone.dimension, 10)
    start = first.evaluator.variables
    state, _, losses = train_steps(
        network, _BATCH, steps, first.evaluator, first.seen, memory, key, config.learning_rate
    )

    def draws(step: int) -> list[np.ndarray]:
        batch_key, noise_key = (jax.random.fold_in(k, step) for k in jax.random.split(key))
        own = network.apply(start, rngs={"noise": noise_key}, method=lambda m: m.vae.make_rng("noise"))
        noise = jax.random.normal(own, (_BATCH, config.latent))
        return [np.array(a) for a in (*sample(jax.device_put(memory), batch_key, _BATCH), noise)]

    def theirs(dtype: torch.dtype) -> Outcome:
        trunk = _load(create_network(name, 32), {kind: tree["trunk"] for kind, tree in start.items()})
        head = _load(nn.ModuleDict({"logits": nn.Linear(160, 10)}), start["params"]["Classifier_0"])["logits"]
        parts, losses = (
            nn.ModuleList([trunk, head, vae := _VAE(start["params"]["vae"], config.latent)]).to(dtype),
            [],
        )
        optimiser = torch.optim.Adam(parts.parameters(), config.learning_rate)

        def outputs(x: np.ndarray, noise: Any) -> tuple[torch.Tensor, torch.Tensor]:
            pixels = torch.tensor(x, dtype=dtype).view(-1, *backbone.shape)
            return head(trunk(_images(backbone, x, dtype))), vae(pixels, torch.tensor(noise, dtype=dtype))

        for x, labels, noise in map(draws, range(steps)):
            logits, elbo = outputs(x, noise)
            losses.append(
                _descend(
                    optimiser, functional.cross_entropy(logits, torch.tensor(labels).long()) - elbo.mean()
                )
            )
        parts.eval()
        logits, elbo = (a.detach() for a in outputs(memory.x, 0))
        return Outcome(losses, _statistics(trunk.state_dict().items()), np.c_[logits, elbo / 100])

    logits, elbo = jax.jit(network.apply)(state.variables, memory.x)
    return _gaps(
        Outcome(losses, _statistics(_by_torch_name(state.variables)), np.c_[logits, elbo / 100]), theirs
    )
