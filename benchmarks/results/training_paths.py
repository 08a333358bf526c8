"""The table that sets each paper's training beside PyTorch's."""

from benchmarks.results.cells import number, table
from benchmarks.results.lab import Lab, Record

#: The method, its network, and its paper's learning rate.
_PATHS = ("gkde", "resnet18", 5e-4), ("gkde", "vit_tiny", 5e-4), ("oddl", "slim_resnet18", 1e-3)
#: Steps, and the share of that rate.
_LENGTHS = (5, 1), (30, 1), (30, 0.02)
_COLUMNS = {"losses": "Losses", "statistics": "Batch norm", "embeddings": "Embeddings"}


def training_paths(lab: Lab) -> str:
    def row(method: str, network: str, steps: int, rate: float) -> list:
        def work() -> Record:
            from benchmarks.results import parity  # Needs PyTorch.

            data = lab.load("cifar10.npz")
            return getattr(parity, method)(data.x_train, data.y_train, network, steps, rate) | {
                "network": True
            }

        key = f"{method} with {network} beside PyTorch, {steps} steps at {rate:g}"
        record = lab.measure(key, f"paper {method}", "cifar10.npz", work) or {}
        cells = (
            " / ".join(number([record], f"{side}_{name}", ".0e") for side in ("our", "their"))
            if f"our_{name}" in record
            else ""
            for name in _COLUMNS
        )
        return [f"{method.upper()}, `{network}`", steps, f"{rate:g}", *cells]

    rows = [row(*path, steps, share * rate) for *path, rate in _PATHS for steps, share in _LENGTHS]
    return table(["Path", "Steps", "Rate", *_COLUMNS.values()], rows)
