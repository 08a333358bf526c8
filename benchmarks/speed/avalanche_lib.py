"""Avalanche's strategies, with no logging and no metrics to slow them.

  python -m benchmarks.speed.avalanche_lib replay mnist.npz 0

prints the accuracy on Split MNIST, with that seed, of `cope`, `replay`, or `standardised-replay`, whose
inputs are scaled as in our own baseline.
"""

import subprocess
import sys
import warnings
from collections.abc import Callable

import numpy as np
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.training import Naive, StreamingLDA
from avalanche.training.plugins import CoPEPlugin, EvaluationPlugin, ReplayPlugin
from avalanche.training.storage_policy import ReservoirSamplingBuffer
from torch import nn

from benchmarks.speed import inputs
from benchmarks.speed.pytorch import DEVICE, Work, tensor

MEMORY, BATCH, HIDDEN, PROTOTYPE = 2000, 10, 400, 100
# Avalanche resets the filters, and warns about its own calls at every step.
warnings.showwarning = lambda *_: None


def _experiences(tasks: list[tuple[np.ndarray, np.ndarray]]) -> list:
    """Each task as an experience. A class's samples keep their order."""
    x, y = (torch.from_numpy(np.concatenate(column)) for column in zip(*tasks, strict=True))
    dataset = torch.utils.data.TensorDataset(x, y)
    dataset.targets = y.tolist()
    return list(nc_benchmark(dataset, dataset, len(tasks), task_labels=False, shuffle=False).train_stream)


def _quiet() -> dict:
    return {"criterion": nn.CrossEntropyLoss(), "device": DEVICE, "evaluator": EvaluationPlugin(loggers=[])}


@torch.no_grad()
def _accuracy(score: Callable[[torch.Tensor], torch.Tensor], x: np.ndarray, y: np.ndarray) -> float:
    return float(np.mean(score(tensor(x)).argmax(1).cpu().numpy() == y))


def online_accuracy(method: str, mnist: str, seed: int) -> float:
    """Learns Split MNIST ten samples at a time, and tests after each task, as our commands do."""
    torch.manual_seed(seed)
    splits = inputs.split_mnist(mnist, seed)
    if method == "standardised-replay":
        centre = splits[0][0].mean(0)
        spread = (splits[0][0] - centre).std()
        splits = [((x - centre) / spread, y) for x, y in splits]
    *tasks, test = splits
    layers = [nn.Linear(784, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(HIDDEN, PROTOTYPE if method == "cope" else 10)).to(DEVICE)
    if method == "cope":
        plugin = CoPEPlugin(MEMORY, 10, PROTOTYPE)
        optimiser = torch.optim.SGD(model.parameters(), 0.05)
    else:
        plugin = ReplayPlugin(MEMORY, BATCH, BATCH, storage_policy=ReservoirSamplingBuffer(MEMORY))
        optimiser = torch.optim.Adam(model.parameters(), 3e-4, fused=True)
    strategy = Naive(model=model, optimizer=optimiser, train_mb_size=BATCH, plugins=[plugin], **_quiet())

    def score(x: torch.Tensor) -> torch.Tensor:
        return model(x) @ torch.cat([plugin.p_mem[c] for c in range(10)]).T if method == "cope" else model(x)

    for experience in _experiences(tasks):
        strategy.train(split_online_stream([experience], BATCH, shuffle=False, access_task_boundaries=False))
        accuracy = _accuracy(score, *test)
    return accuracy


def whole_command(mnist: str) -> Work:
    command = [sys.executable, "-m", __spec__.name, "replay", mnist, "0"]
    return lambda: float(subprocess.check_output(command, text=True).split()[-1])


def learn_features(*shape: int) -> Work:
    *tasks, test = inputs.feature_tasks(*shape)
    experiences, (_, classes, samples, d) = _experiences(tasks), shape

    def work() -> float:
        # It inverts a matrix for each batch, so a batch is a whole task.
        sizes = {"input_size": d, "num_classes": classes, "train_mb_size": samples}
        strategy = StreamingLDA(slda_model=nn.Identity(), **sizes, **_quiet())
        strategy.train(experiences)
        return _accuracy(strategy.predict, *test)

    return work


if __name__ == "__main__":
    print(online_accuracy(sys.argv[1], sys.argv[2], int(sys.argv[3])))
