"""What is compared, with whom, and the ratio that we aim for."""

from typing import NamedTuple

from benchmarks.speed.worker import Side

_PEERS = {"pytorch": "PyTorch", "pytorch_oddl": "PyTorch", "scikit_learn": "scikit-learn"}
_PEERS["avalanche_lib"] = "Avalanche"
# Compiling every case would take most of the benchmark's time.
_COMPILED_WORK = ("paper_oddl", "fine_tuning")
_COMPILED_SHAPES = ((128, 10, 1500, 64), (2000, 20, 1500, 64), (100, 1000))


class Entry(NamedTuple):
    """One of our ways to do the work, and the ratio that it aims for."""

    title: str
    target: float = 2
    options: tuple[tuple[str, str], ...] = ()


class Case(NamedTuple):
    """`name` is a function in both `ours` and the `peer` module.

    `result` says what they return: the `same` values, each its own `accuracy`, or nothing comparable.
    """

    entries: list[Entry]
    name: str
    arguments: tuple
    peer: str = "pytorch"
    result: str = ""

    def our_sides(self) -> list[Side]:
        return [Side("ours", self.name, self.arguments, dict(entry.options)) for entry in self.entries]

    def peer_sides(self, compiled: bool) -> dict[str, Side]:
        eager = Side(self.peer, self.name, self.arguments, {})
        more = compiled and (self.name in _COMPILED_WORK or self.arguments in _COMPILED_SHAPES)
        return {_PEERS[self.peer]: eager} | (
            {"`torch.compile`": eager._replace(options={"compiled": True})} if more else {}
        )


def cases(mnist: str, accelerator: bool) -> list[Case]:
    more, task = (16, 10_000) if accelerator else (1, 512)
    networks = [("resnet18", 64, 128), ("vit_tiny", 32, 224), ("dinov2_small", 8, 224), ("vit_b16", 4, 224)]
    commands = [
        Entry(f"`{method}-train` on Split MNIST", target, (("method", method),))
        for method, target in [("oddl", 3), ("gkde", 6)]
    ]

    def shaped(title: str, name: str, targets: dict[tuple, float], *rest: str) -> list[Case]:
        return [
            Case([Entry(f"{title}, {' × '.join(f'{n:,}' for n in shape)}", target)], name, shape, *rest)
            for shape, target in targets.items()
        ]

    losses = {(128, 10, 1500, 64): 2, (2000, 20, 1500, 64): 5, (37, 7, 333, 19): 2, (1001, 3, 4099, 130): 2}
    features = {(5, 10, 10_000, 512): 2, (7, 91, 30_000, 385): 2}
    return [
        *shaped("KDE loss and gradient", "loss_and_gradient", losses, "pytorch", "same"),
        *shaped(
            "KDE scoring",
            "scoring",
            {(128, 10, 1500, 64): 80, (999, 3, 2501, 33): 80},
            "scikit_learn",
            "same",
        ),
        *shaped(
            "Bank inference", "bank_inference", {(100, 1): 3, (100, 1000): 3, (37, 77): 3}, "pytorch", "same"
        ),
        Case(
            [Entry("Paper ODDL, the Split MNIST stream")], "paper_oddl", (mnist,), "pytorch_oddl", "accuracy"
        ),
        Case(commands, "whole_command", (mnist,), "avalanche_lib", "accuracy"),
        *shaped("GKDE on features", "learn_features", features, "avalanche_lib", "accuracy"),
        *shaped("`patches`", "patches", {(2048 * more, 28, 1): 2, (1000 * more, 37, 3): 2}),
        *(
            Case(
                [Entry(f"`{name}`, {count * more} images at {side} px")],
                "extraction",
                (name, count * more, side),
            )
            for name, count, side in networks
        ),
        Case([Entry(f"Fine-tuning ResNet-18, {task:,} images at 32 px")], "fine_tuning", (task, 32)),
    ]
