"""What is compared, and with whom."""

from typing import NamedTuple

from benchmarks.speed.worker import Side

_OTHER_PEERS = {"scikit_learn": "scikit-learn", "avalanche_lib": "Avalanche"}


class Entry(NamedTuple):
    """One of our ways to do the work."""

    title: str
    options: tuple[tuple[str, str], ...] = ()


class Case(NamedTuple):
    """`name` is a function in both `ours` and the `peer` module.

    `result` says what they return: the `same` values, each its own `accuracy`, or nothing comparable.
    """

    entries: list[Entry]
    name: str
    arguments: tuple
    peer: str = "pytorch_images"
    result: str = ""
    #: Whether it is among those that a GPU gets through in a few minutes.
    brief: bool = False

    def our_sides(self) -> list[Side]:
        return [Side("ours", self.name, self.arguments, dict(entry.options)) for entry in self.entries]

    def peer_sides(self) -> dict[str, Side]:
        plain = Side(self.peer, self.name, self.arguments, {})
        if self.peer in _OTHER_PEERS:
            return {_OTHER_PEERS[self.peer]: plain}
        return {"PyTorch, eager": plain, "`torch.compile`": plain._replace(options={"compiled": True})}


def _shaped(title: str, name: str, shapes: list[tuple], *rest: str, brief: bool = False) -> list[Case]:
    return [
        Case([Entry(f"{title}, {' × '.join(f'{n:,}' for n in shape)}")], name, shape, *rest, brief=brief)
        for shape in shapes
    ]


def _networks(title: str, name: str, *runs: tuple, brief: bool = False) -> list[Case]:
    return [
        Case(
            [Entry(", ".join([f"{title} `{network}`", f"{count:,} images at {side} px", *rest]))],
            name,
            (network, count, side, *rest),
            brief=brief,
        )
        for network, count, side, *rest in runs
    ]


def cases(mnist: str, accelerator: bool) -> list[Case]:
    more = 16 if accelerator else 1
    commands = [
        Entry(f"`{method}-train` on Split MNIST", (("method", method),)) for method in ("oddl", "gkde")
    ]
    loss, bank = ("KDE loss and gradient", "loss_and_gradient"), ("Bank inference", "bank_inference")
    features = [(5, 10, 10_000, 512), (7, 91, 30_000, 385)]
    return [
        *_shaped(*loss, [(200, 12, 1100, 50), (1500, 30, 900, 100)], "pytorch", "same", brief=True),
        *_shaped(*loss, [(37, 7, 333, 19), (1001, 3, 4099, 130)], "pytorch", "same"),
        *_shaped("KDE scoring", "scoring", [(128, 10, 1500, 64), (999, 3, 2501, 33)], "scikit_learn", "same"),
        *_shaped(*bank, [(100, 1000)], "pytorch", "same", brief=True),
        *_shaped(*bank, [(100, 1), (37, 77)], "pytorch", "same"),
        *_shaped("One layer of `patches`", "patches", [(2048 * more, 28, 1), (1000 * more, 37, 3)]),
        *_shaped("Two layers of `patches`", "two_layers", [(512 * more, 32)], brief=True),
        *_networks("Extracting with", "extraction", ("dinov2_small", 32 * more, 140, "mixed"), brief=True),
        *_networks(
            "Extracting with",
            "extraction",
            ("dinov2_small", 8 * more, 224, "float32"),
            ("vit_b16", 8 * more, 224, "mixed"),
            ("resnet18", 64 * more, 128, "float32"),
        ),
        *_networks("Adapting", "adaptation", ("dinov2_small", 64 * more, 140)),
        *_networks(
            "Fine-tuning", "fine_tuning", ("resnet18", 512 * more, 32), ("slim_resnet18", 512 * more, 32)
        ),
        Case(
            [Entry("Paper ODDL, the Split MNIST stream")], "paper_oddl", (mnist,), "pytorch_oddl", "accuracy"
        ),
        Case(commands, "whole_command", (mnist,), "avalanche_lib", "accuracy"),
        *_shaped("GKDE on features", "learn_features", features, "avalanche_lib", "accuracy"),
    ]
