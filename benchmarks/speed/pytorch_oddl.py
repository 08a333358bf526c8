"""Paper ODDL in PyTorch, with the networks and the settings of `--preset=paper`."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.speed import inputs
from benchmarks.speed.pytorch import DEVICE, Work, tensor

MEMORY, ROUND, EVICT, STEPS, BATCH, GENERATED, THRESHOLD = 2000, 50, 200, 10, 64, 512, 0.2
HIDDEN, LATENT = 400, 50


def _mlp(features: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(features, HIDDEN), nn.ReLU(inplace=True), nn.Linear(HIDDEN, outputs))


class Component(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.classifier, self.encoder, self.decoder = _mlp(784, 10), _mlp(784, 2 * LATENT), _mlp(LATENT, 784)
        self.register_buffer("unseen", torch.full((10,), -1e30))
        self.to(DEVICE)
        self.optimiser = torch.optim.Adam(self.parameters(), 1e-3, fused=True)

    def classify(self, x: torch.Tensor) -> torch.Tensor:
        return (self.classifier(x) + self.unseen).argmax(1)

    def elbo(self, x: torch.Tensor, noise: bool = False) -> torch.Tensor:
        mean, log_variance = self.encoder(x).chunk(2, 1)
        z = mean + (log_variance / 2).exp() * torch.randn_like(mean) if noise else mean
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2
        return -(self.decoder(z).sigmoid() - x).square().sum(1) - divergence

    def loss(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(self.classifier(x) + self.unseen, y) - self.elbo(x, True).mean()


@torch.no_grad()
def _least_discrepancy(frozen: list[Component], evaluator: Component, x: torch.Tensor) -> float:
    on_memory, estimates = evaluator.classify(x), []
    for component in frozen:
        own = component.decoder(torch.randn(GENERATED, LATENT, device=DEVICE)).sigmoid()
        source = (component.classify(own) - evaluator.classify(own)).abs().float().mean()
        estimates.append((source - (component.classify(x) - on_memory).abs().float().mean()).abs())
    return float(torch.stack(estimates).min())


def paper_oddl(mnist: str, compiled: bool = False) -> Work:
    *tasks, (x_test, y_test) = [(tensor(x), tensor(y)) for x, y in inputs.split_mnist(mnist)]
    stream_x, stream_y = (torch.cat(column) for column in zip(*tasks, strict=True))
    loss = torch.compile(Component.loss) if compiled else Component.loss
    torch.set_flush_denormal(True)  # As XLA does. Adam's moments for blank pixels would slow every step.

    def work() -> float:
        torch.manual_seed(0)
        frozen, evaluator = [], Component()
        x, y, size = stream_x[:MEMORY].clone(), stream_y[:MEMORY].clone(), 0
        for new_x, new_y in zip(stream_x.split(ROUND), stream_y.split(ROUND), strict=True):
            x[size : size + ROUND], y[size : size + ROUND], size = new_x, new_y, size + ROUND
            evaluator.unseen[new_y] = 0
            for rows in torch.randint(size, (STEPS, BATCH), device=DEVICE):
                evaluator.optimiser.zero_grad()
                loss(evaluator, x[rows], y[rows]).backward()
                evaluator.optimiser.step()
            if size < MEMORY:
                continue
            if not frozen:
                frozen, size = [Component()], 0
                frozen[0].load_state_dict(evaluator.state_dict())
            elif _least_discrepancy(frozen, evaluator, x) >= THRESHOLD:
                frozen, evaluator, size = [*frozen, evaluator], Component(), 0
            else:
                kept, size = torch.randperm(MEMORY, device=DEVICE)[EVICT:], MEMORY - EVICT
                x[:size], y[:size] = x[kept], y[kept]
        with torch.no_grad():
            members = frozen + [evaluator] * (size > 0)
            routes = torch.stack([member.elbo(x_test) for member in members]).argmax(0, keepdim=True)
            answers = torch.stack([member.classify(x_test) for member in members]).gather(0, routes)
            return float((answers[0] == y_test).float().mean())

    return work
