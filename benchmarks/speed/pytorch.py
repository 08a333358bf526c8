"""The same work in PyTorch. `compiled` passes the inner step through `torch.compile`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks.speed import inputs

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_TIMM = {"vit_tiny": "vit_tiny_patch16_224", "vit_b16": "vit_base_patch16_224"}
_TIMM["dinov2_small"] = "vit_small_patch14_dinov2"

Work = Callable[[], Any]


def tensor(x: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(x)).to(DEVICE)


def _kernels(anchors: torch.Tensor, h: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Flat anchors, and the part of each one's log-kernel that no query changes."""
    _, n, d = anchors.shape
    flat = anchors.flatten(0, 1)
    return flat, flat.square().sum(1) / (-2 * h * h) - math.log(n) - d / 2 * math.log(2 * math.pi * h * h)


def _log_density(
    z: torch.Tensor, flat: torch.Tensor, bias: torch.Tensor, classes: int, h: float
) -> torch.Tensor:
    sums = torch.addmm(bias, z, flat.T, alpha=h**-2).view(len(z), classes, -1).logsumexp(2)
    return sums - z.square().sum(1, keepdim=True) / (2 * h * h)


def _loss(z: torch.Tensor, y: torch.Tensor, anchors: torch.Tensor, h: float) -> torch.Tensor:
    log_k = _log_density(z, *_kernels(anchors, h), len(anchors), h).clamp_min(-700)
    return (log_k.sum(1) - 2 * log_k.gather(1, y[:, None])[:, 0]).mean() / len(anchors)


def loss_and_gradient(*shape: int, compiled: bool = False) -> Work:
    z, y, anchors = map(tensor, inputs.kde_problem(*shape))
    loss = torch.compile(_loss) if compiled else _loss
    z.requires_grad_()
    return lambda: torch.autograd.grad(loss(z, y, anchors, inputs.BANDWIDTH), z)[0].cpu().numpy()


def bank_inference(tasks: int, batch: int, compiled: bool = False) -> Work:
    models = [
        (tensor(bias), tensor(kernel), *_kernels(tensor(anchors), inputs.BANDWIDTH))
        for kernel, bias, anchors in inputs.bank(tasks)
    ]

    def score(
        x: torch.Tensor, bias: torch.Tensor, kernel: torch.Tensor, *kernels: torch.Tensor
    ) -> torch.Tensor:
        return _log_density(functional.normalize(torch.addmm(bias, x, kernel)), *kernels, 2, inputs.BANDWIDTH)

    x, score = inputs.normal(tasks, batch, 512), torch.compile(score) if compiled else score

    @torch.inference_mode()
    def work() -> np.ndarray:
        rows = tensor(x)
        return torch.cat([score(rows, *model) for model in models], 1).argmax(1).cpu().numpy()

    return work


def _in_batches(function: Callable[[torch.Tensor], torch.Tensor], x: np.ndarray) -> Work:
    @torch.inference_mode()
    def work() -> np.ndarray:
        # On a CPU small batches stay in cache.
        batches = tensor(x).permute(0, 3, 1, 2).split(8 if DEVICE.type == "cpu" else 256)
        return torch.cat([function(batch / 255) for batch in batches]).cpu().numpy()

    return work


def patches(count: int, side: int, channels: int) -> Work:
    """It takes random filters, because their values do not change the work."""
    number = 128 if channels == 1 else 256
    filters = tensor(inputs.normal(0, number, channels, 6, 6)).contiguous(memory_format=torch.channels_last)
    offsets, pooling = tensor(inputs.normal(1, number)), tensor(inputs.normal(2, 9, (side - 5) ** 2)).abs()

    def encode(x: torch.Tensor) -> torch.Tensor:
        mean, square = (functional.avg_pool2d(v.mean(1, keepdim=True), 6, 1) for v in (x, x * x))
        gains = (square - mean * mean + 0.01).rsqrt().view(len(x), -1, 1)
        responses = functional.conv2d(x, filters).permute(0, 2, 3, 1).flatten(1, 2)
        signs = [
            pooling @ torch.addcmul(-1 - s * offsets, responses, gains, value=s).relu_() for s in (1, -1)
        ]
        return torch.cat(signs, 2).sqrt_().flatten(1)

    return _in_batches(encode, inputs.images(count, side, channels))


def _network(name: str, side: int, outputs: int = 0) -> torch.nn.Module:
    import timm  # Slow to import.

    size = {"img_size": side} if name in _TIMM else {}
    network = timm.create_model(_TIMM.get(name, name), num_classes=outputs, **size)
    return network.to(DEVICE, memory_format=torch.channels_last)


def extraction(name: str, count: int, side: int) -> Work:
    return _in_batches(_network(name, side).eval(), inputs.images(count, side, 3))


def fine_tuning(count: int, side: int, compiled: bool = False) -> Work:
    """One epoch of a GKDE task, with anchors drawn before it and after it."""
    network, pixels = _network("resnet18", side, 32), inputs.images(count, side, 3)
    forward = torch.compile(network) if compiled else network

    @torch.no_grad()
    def anchors(x: torch.Tensor) -> torch.Tensor:
        network.eval()
        z = functional.normalize(torch.cat([forward(batch / 255) for batch in x[:1000].split(128)]))
        network.train()
        return z[torch.arange(1000) % len(z)].view(500, 2, -1).transpose(0, 1)

    def work() -> float:
        x, y = tensor(pixels).permute(0, 3, 1, 2), torch.arange(count, device=DEVICE) % 2
        optimiser, fixed = (
            torch.optim.Adam(network.parameters(), 5e-4, weight_decay=1e-4, fused=True),
            anchors(x),
        )
        for rows in torch.randperm(count, device=DEVICE).split(128):
            optimiser.zero_grad()
            _loss(functional.normalize(forward(x[rows] / 255)), y[rows], fixed, 0.5).backward()
            optimiser.step()
        return float(anchors(x).sum())

    return work
