"""The density and the bank in PyTorch. `compiled` passes the inner step through `torch.compile`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks.speed import inputs

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

Work = Callable[[], Any]


def tensor(x: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(x)).to(DEVICE)


def compiled_if(compiled: bool, function: Callable) -> Callable:
    return torch.compile(function, dynamic=False) if compiled else function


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


def paper_loss(z: torch.Tensor, y: torch.Tensor, anchors: torch.Tensor, h: float) -> torch.Tensor:
    log_k = _log_density(z, *_kernels(anchors, h), len(anchors), h).clamp_min(-700)
    return (log_k.sum(1) - 2 * log_k.gather(1, y[:, None])[:, 0]).mean() / len(anchors)


def loss_and_gradient(*shape: int, compiled: bool = False) -> Work:
    z, y, anchors = map(tensor, inputs.kde_problem(*shape))
    loss = compiled_if(compiled, paper_loss)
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

    x, score = inputs.normal(tasks, batch, 512), compiled_if(compiled, score)

    @torch.inference_mode()
    def work() -> np.ndarray:
        rows = tensor(x)
        return torch.cat([score(rows, *model) for model in models], 1).argmax(1).cpu().numpy()

    return work
