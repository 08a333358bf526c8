"""The work on images in PyTorch. `compiled` passes the inner step through `torch.compile`."""

from collections.abc import Callable

import numpy as np
import timm
import torch
from torch import nn
from torch.nn import functional

from benchmarks.speed import inputs
from benchmarks.speed.pytorch import DEVICE, Work, compiled_if, paper_loss, tensor

_VITS = {"vit_tiny": "vit_tiny_patch16_224", "vit_b16": "vit_base_patch16_224"}
_VITS["dinov2_small"] = "vit_small_patch14_dinov2"


def _in_batches(function: Callable[[torch.Tensor], torch.Tensor], x: np.ndarray) -> Work:
    @torch.inference_mode()
    def work() -> np.ndarray:
        # On a CPU small batches stay in cache.
        batches = tensor(x).permute(0, 3, 1, 2).split(8 if DEVICE.type == "cpu" else 256)
        return torch.cat([function(batch / 255) for batch in batches]).cpu().numpy()

    return work


def _random(*shape: int) -> torch.Tensor:
    """Filters' values do not change the work."""
    return tensor(inputs.normal(0, *shape))


def patches(count: int, side: int, channels: int, compiled: bool = False) -> Work:
    number = 128 if channels == 1 else 256
    filters = _random(number, channels, 6, 6).contiguous(memory_format=torch.channels_last)
    offsets, pooling = _random(number), _random(9, (side - 5) ** 2).abs()

    def encode(x: torch.Tensor) -> torch.Tensor:
        mean, square = (functional.avg_pool2d(v.mean(1, keepdim=True), 6, 1) for v in (x, x * x))
        gains = (square - mean * mean + 0.01).rsqrt().view(len(x), -1, 1)
        responses = functional.conv2d(x, filters).permute(0, 2, 3, 1).flatten(1, 2)
        signs = [
            pooling @ torch.addcmul(-1 - s * offsets, responses, gains, value=s).relu_() for s in (1, -1)
        ]
        return torch.cat(signs, 2).sqrt_().flatten(1)

    return _in_batches(compiled_if(compiled, encode), inputs.images(count, side, channels))


def two_layers(count: int, side: int, compiled: bool = False) -> Work:
    first, second = (
        _random(*shape).contiguous(memory_format=torch.channels_last)
        for shape in [(256, 3, 4, 4), (2048, 128, 2, 2)]
    )
    offsets, more_offsets, basis = _random(256), _random(2048), _random(512, 128)
    window, last_pooling = _random(11, side - 3).abs(), _random(4, 10 * 7).abs()
    even, odd = _random(4096, 1104), _random(4096, 48)

    def energies(responses: torch.Tensor, pool: Callable) -> torch.Tensor:
        return torch.cat([pool(r.relu().square()) for r in (responses, -responses)], -1).pow(1 / 3)

    def first_pooling(values: torch.Tensor) -> torch.Tensor:
        return window @ (window @ values.flatten(2)).unflatten(2, (side - 3, -1))

    def encode(x: torch.Tensor) -> torch.Tensor:
        x = torch.cat([x, x.flip(3)]).contiguous(memory_format=torch.channels_last)
        mean, square = (functional.avg_pool2d(v.mean(1, keepdim=True), 4, 1) for v in (x, x * x))
        responses = functional.conv2d(x, first) * (square - mean * mean + 0.01).rsqrt()
        maps = energies(responses.permute(0, 2, 3, 1) - offsets, first_pooling)[:, :, :8] @ basis
        responses = functional.conv2d(maps.permute(0, 3, 1, 2), second, more_offsets).permute(0, 2, 3, 1)
        plain, mirrored = energies(responses.flatten(1, 2), last_pooling.matmul).chunk(2)
        return torch.cat([(plain + mirrored) @ even, (plain - mirrored) @ odd], 2).flatten(1)

    return _in_batches(compiled_if(compiled, encode), inputs.images(count, side, 3))


def create_network(name: str, side: int, outputs: int = 0) -> nn.Module:
    if name == "slim_resnet18":
        network = timm.create_model("resnet18", num_classes=outputs, channels=(20, 40, 80, 160))
        network.conv1, network.bn1 = nn.Conv2d(3, 20, 3, 1, 1, bias=False), nn.BatchNorm2d(20)
        network.maxpool, network.layer1[0] = nn.Identity(), timm.models.resnet.BasicBlock(20, 20)
    else:
        size = {"img_size": side} if name in _VITS else {}
        network = timm.create_model(_VITS.get(name, name), num_classes=outputs, **size)
    return network.to(DEVICE, memory_format=torch.channels_last)


def _mixed(network: nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
    """With bfloat16 products, where the processor has them. Frozen kernels are rounded once, as ours are."""
    if DEVICE.type == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return network
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and not layer.weight.requires_grad:
            layer.bfloat16()
    return torch.autocast(DEVICE.type, torch.bfloat16)(network.forward)


def extraction(name: str, count: int, side: int, precision: str, compiled: bool = False) -> Work:
    network = create_network(name, side).eval().requires_grad_(False)
    forward = _mixed(network) if precision == "mixed" else network
    return _in_batches(compiled_if(compiled, forward), inputs.images(count, side, 3))


class _Adapted(nn.Module):
    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.layer, self.down = layer, nn.Linear(layer.in_features, rank, bias=False)
        self.up = nn.Linear(rank, layer.out_features, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x) + self.up(self.down(x))


def adaptation(name: str, count: int, side: int, compiled: bool = False) -> Work:
    network, pixels = create_network(name, side).requires_grad_(False), inputs.images(count, side, 3)
    for block in network.blocks:
        block.attn.qkv, block.attn.proj = _Adapted(block.attn.qkv, 24), _Adapted(block.attn.proj, 8)
    forward = compiled_if(compiled, _mixed(network.to(DEVICE)))
    optimiser = torch.optim.Adam([p for p in network.parameters() if p.requires_grad], fused=True)
    ring = tensor(inputs.unit_vectors(0, inputs.ADAPTED_CLASSES, 32, network.num_features))

    def work() -> float:
        labels = torch.arange(32, device=DEVICE) % len(ring)
        for batch in tensor(pixels).permute(0, 3, 1, 2).split(32):
            optimiser.zero_grad()
            z = functional.normalize(forward(batch / 255))
            loss = functional.cross_entropy((10 * ring @ z.T).logsumexp(1).T, labels)
            loss.backward()
            optimiser.step()
            ring[labels, 0] = z.detach()
        return loss.item()

    return work


def fine_tuning(name: str, count: int, side: int, compiled: bool = False) -> Work:
    """One epoch of a GKDE task, with anchors drawn before it and after it."""
    network, pixels = create_network(name, side, 32), inputs.images(count, side, 3)
    forward = compiled_if(compiled, network)

    @torch.no_grad()
    def anchors(x: torch.Tensor) -> torch.Tensor:
        network.eval()
        z = functional.normalize(torch.cat([forward(batch / 255) for batch in x[:1000].split(128)]))
        network.train()
        return z[torch.arange(1000) % len(z)].view(500, 2, -1).transpose(0, 1)

    def work() -> float:
        x, y = tensor(pixels).permute(0, 3, 1, 2), torch.arange(count, device=DEVICE) % 2
        optimiser = torch.optim.Adam(network.parameters(), 5e-4, weight_decay=1e-4, fused=True)
        fixed = anchors(x)
        for rows in torch.randperm(count, device=DEVICE).split(128):
            optimiser.zero_grad()
            paper_loss(functional.normalize(forward(x[rows] / 255)), y[rows], fixed, 0.5).backward()
            optimiser.step()
        return float(anchors(x).sum())

    return work
