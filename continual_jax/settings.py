"""The settings that every method shares, and the means to declare and check settings."""

import dataclasses
import math
import numbers
import operator
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

T = TypeVar("T")

SCENARIOS = ("split", "ordered", "permuted", "blurry", "recurring", "imbalanced")
BACKBONES = (
    "auto",
    "identity",
    "mlp",
    "patches",
    "resnet18",
    "slim_resnet18",
    "vit_b16",
    "vit_tiny",
    "dinov2_small",
    "dinov2_base",
)


def setting(
    default: T,
    description: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    choices: Sequence[str] | None = None,
) -> T:
    """A dataclass field with its help text and allowed values."""
    rules = {"least": least, "above": above, "most": most, "choices": choices}
    return dataclasses.field(default=default, metadata={"description": description, **rules})


@dataclasses.dataclass(frozen=True)
class StreamConfig:
    """How a data set becomes a stream."""

    scenario: str = setting("split", "How tasks differ.", choices=SCENARIOS)
    num_tasks: int | None = setting(None, "Tasks; none means 5, or one a class if fewer.", least=1)
    first_task: int | None = setting(None, "Classes in the first task; by default 5 tasks follow.", least=1)
    increment: int | None = setting(None, "Classes that each task adds, in place of num_tasks.", least=1)
    task_ids: str = setting("", "The column or array with your own tasks, or folders, or none.")
    class_order: str = setting("", "Every class, comma-separated, in order of arrival; empty is sorted.")
    order_seed: int | None = setting(None, "Shuffles the class order, as iCaRL and PyCIL do.", least=0)
    samples_per_task: int | None = setting(None, "Keeps at most this many training samples a task.", least=1)
    tests_per_task: int | None = setting(None, "Keeps at most this many test samples a task.", least=1)
    blur: float = setting(0.1, "blurry: the share of samples moved to a random task.", least=0, most=1)
    cycles: int = setting(2, "recurring: how often each task comes, with fresh samples.", least=1)
    imbalance: float = setting(10.0, "imbalanced: the largest class's size over the smallest's.", least=1)
    validation: float = setting(0.0, "Evaluates on this share of the training data.", least=0, most=0.9)
    holdout: float = setting(0.2, "The test share of a folder or a table without splits.", least=0, most=0.9)
    label: str = setting("", "A table's column of labels; empty is the last.")
    categories: str = setting("", "A table's columns, comma-separated, whose numbers are categories.")
    ignore: str = setting("", "A table's columns, comma-separated, to leave out.")
    image_side: int | None = setting(
        None, "Reads image files at this side; none suits them.", least=4, most=1024
    )
    evaluations: int = setting(20, "The most rows of the accuracy matrix that are measured.", least=1)
    evaluate_every: int | None = setting(None, "Also tests after every so many training samples.", least=1)


@dataclasses.dataclass(frozen=True)
class BackboneConfig:
    """How inputs become features."""

    name: str = setting("auto", "auto chooses from the data.", choices=(*BACKBONES, "custom"))
    fine_tune: bool = setting(False, "Trains a copy of the network in each task model or component.")
    adapt: bool | None = setting(None, "Adapts pretrained weights to the first task; none if the method can.")
    adapt_samples: int = setting(4096, "The most images that it adapts on.", least=1)
    adapt_loss: str = setting("kde", "The loss that it adapts with.", choices=("kde", "softmax"))
    weights: str = setting("", "A hub repository, a folder or a file; random for none; empty for the usual.")
    image_size: int | None = setting(
        None, "The side that a network sees; none suits the data.", least=16, most=1024
    )
    augment: bool = setting(True, "Shifts and mirrors images while a network is fine-tuned.")
    precision: str = setting(
        "mixed",
        "Of an image network. mixed is float32, but a ViT's products are bfloat16 for images that it learns.",
        choices=("mixed", "float32", "bfloat16"),
    )
    white: float | None = setting(
        None, "Divides all pixels, unchecked; none suits the first images.", above=0
    )
    center: bool = setting(True, "identity: subtracts the mean of the stream's first samples.")
    width: int = setting(400, "mlp: units in each of the two layers.", least=1)
    layers: int | None = setting(None, "patches: none means 2 for colour and 1 for grey.", least=1, most=2)
    filters: int | None = setting(None, "patches: the last layer's filters; none suits the images.", least=1)
    channels: int = setting(512, "patches, one layer: the most components that a cell keeps.", least=1)
    patch_size: int = setting(6, "patches, one layer: a filter's side, at most half the image's.", least=2)
    grid: int = setting(3, "patches, one layer: pooling cells along each side.", least=1)
    mirror: bool = setting(False, "patches: averages with the mirror image. Suits photographs, not text.")

    def flat(self) -> dict[str, Any]:
        """The settings that make another model use this backbone as it is."""
        return {f"backbone.{name}": value for name, value in vars(self).items() if name != "adapt"}


@dataclasses.dataclass(frozen=True)
class Config:
    """The whole recipe for a run. Each method adds its own fields."""

    seed: int = setting(0, "Seeds the stream, the backbone and the learner.", least=0, most=2**31 - 1)
    stream: StreamConfig = StreamConfig()
    backbone: BackboneConfig = BackboneConfig()

    #: Each preset's settings by dotted name. The first preset names this kind of config.
    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = {"default": {}}
    #: The config of the method as published, if this is the config of its default.
    PAPER: ClassVar[type["Config"] | None] = None
    #: What `auto` means for colour images when the backbone is fine-tuned. None if it cannot be.
    FINE_TUNED_BACKBONE: ClassVar[str | None] = None
    #: Whether the method has an `adaptation`.
    ADAPTS: ClassVar[bool] = False

    @classmethod
    def kinds(cls) -> dict[str, type["Config"]]:
        """The config class of each preset."""
        return {preset: kind for kind in (cls, cls.PAPER) if kind for preset in kind.PRESETS}

    @property
    def preset(self) -> str:
        return next(iter(self.PRESETS))

    @classmethod
    def create(cls, preset: str = "default", overrides: Mapping[str, Any] | None = None) -> Any:
        """A checked config: a preset, then `overrides` by dotted name, such as `{"backbone.grid": 3}`."""
        if preset not in cls.kinds():
            raise ValueError(f"preset must be one of {', '.join(cls.kinds())}, got {preset!r}")
        kind = cls.kinds()[preset]
        values, known = {**kind.PRESETS[preset], **(overrides or {})}, dict(fields(kind))
        for name in sorted(values.keys() - known.keys()):
            owner = next(
                (other for other, config in cls.kinds().items() if name in dict(fields(config))), None
            )
            hint = f"it belongs to preset={owner}, and preset={preset} has no use for it"
            raise ValueError(f"cannot set {name}: {hint}" if owner else f"there is no setting {name!r}")
        values = {name: _checked(name, known[name], value) for name, value in values.items()}
        if values.get("stream.scenario") == "permuted" and values.get("backbone.name", "auto") == "auto":
            values["backbone.name"] = "identity"  # Shuffled pixels have no neighbours.
        return _build(kind, values)

    def __post_init__(self) -> None:
        if self.backbone.fine_tune and not self.FINE_TUNED_BACKBONE:
            raise ValueError("backbone.fine_tune needs a method that trains networks, such as preset=paper")
        if self.backbone.adapt and not self.ADAPTS:
            raise ValueError("backbone.adapt is for default GKDE and default ODDL")

    def flat(self) -> dict[str, Any]:
        """Every setting by its dotted name, as `create` takes them."""
        return {name: operator.attrgetter(name)(self) for name, _ in fields(type(self))}


def fields(kind: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field]]:
    """Yields each setting's dotted name and its field."""
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.type):
            yield from fields(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


def _build(kind: Any, values: Mapping[str, Any], prefix: str = "") -> Any:
    def value(field: dataclasses.Field) -> Any:
        name, nested = prefix + field.name, dataclasses.is_dataclass(field.type)
        return _build(field.type, values, f"{name}.") if nested else values.get(name, field.default)

    return kind(**{field.name: value(field) for field in dataclasses.fields(kind)})


def parse(name: str, field: dataclasses.Field, text: str) -> Any:
    """A setting's value from its text on a command line."""
    kind, *optional = typing.get_args(field.type) or (field.type,)
    if optional and text.lower() == "none":
        return None
    try:
        if kind is bool:
            return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
        return (
            int(text) if kind is float and text.isdigit() else kind(text)
        )  # As typed, for a sweep's folders.
    except (KeyError, ValueError):
        raise ValueError(f"{name} must be of type {kind.__name__}, got {text!r}") from None


def _checked(name: str, field: dataclasses.Field, value: Any) -> Any:
    kind, *optional = typing.get_args(field.type) or (field.type,)
    if value is None and optional:
        return None
    if not isinstance(value, {int: numbers.Integral, float: numbers.Real}.get(kind, kind)):
        raise ValueError(f"{name} must be of type {kind.__name__}, got {value!r}")
    value, rules = kind(value), field.metadata
    if kind is float and not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    if rules["choices"] and value not in rules["choices"]:
        raise ValueError(f"{name} must be one of {', '.join(rules['choices'])}, got {value!r}")
    if rules["least"] is not None and value < rules["least"]:
        raise ValueError(f"{name} must be at least {rules['least']}, got {value}")
    if rules["above"] is not None and value <= rules["above"]:
        raise ValueError(f"{name} must be greater than {rules['above']}, got {value}")
    if rules["most"] is not None and value > rules["most"]:
        raise ValueError(f"{name} must be at most {rules['most']}, got {value}")
    return value
