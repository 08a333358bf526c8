"""Tells splits, classes and wrappers apart in a tree of folders, and refuses what is ambiguous."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Iterator

from etils import epath

Labelled = list[tuple[epath.Path, str]]

# Where there are several test splits, the earlier role is preferred.
_ROLES = {
    "train": "train(ing)?",
    "test": "test(ing)?",
    "validation": "val|valid|validation|eval|evaluation|dev|holdout",
    "unlabelled": "pred|predict|predictions?|inference|unlabell?ed",
}
_FILLER = "(jpeg)?images|imgs?|image|photos|pictures|files|data|(data)?sets?|split|classes|categories"
_DUMMY_CLASS = f"unknown|0|{_FILLER}|{_ROLES['test']}|{_ROLES['unlabelled']}"


@dataclasses.dataclass(frozen=True, eq=False)
class Folder:
    """A folder's images, and those of its subfolders that hold any, in order."""

    path: epath.Path
    name: str
    entries: list["Folder | epath.Path"]

    @functools.cached_property
    def folders(self) -> list["Folder"]:
        return [entry for entry in self.entries if isinstance(entry, Folder)]

    @functools.cached_property
    def files(self) -> list[epath.Path]:
        return [entry for entry in self.entries if not isinstance(entry, Folder)]

    @functools.cached_property
    def names(self) -> set[str]:
        return {folder.name for folder in self.folders}

    def images(self) -> Iterator[epath.Path]:
        for entry in self.entries:
            yield from entry.images() if isinstance(entry, Folder) else [entry]

    def chain(self) -> list["Folder"]:
        """This folder, its only subfolder, that one's only subfolder, and so on."""
        return [self, *self.folders[0].chain()] if len(self.folders) == 1 else [self]

    def may_hold_classes(self) -> bool:
        """Whether it has several subfolders, and no more images of its own than could be strays."""
        return len(self.folders) > 1 and all(len(self.files) < len([*f.images()]) for f in self.folders)


def find_splits(root: Folder) -> tuple[Labelled, Labelled | None]:
    """The training files and the test files, with their classes. The latter are `None` without splits."""
    chain = root.chain()
    roles = _roles(chain[-1].folders)
    trains, others = ([folder for folder, role in roles.items() if role == kind] for kind in ("train", None))
    if not trains or (others and all(_unwrapped(train).files for train in trains)):
        # Any folder called train is a class here, unless it is the only one.
        train = next((folder for folder in chain[1:] if _parse(folder.name) == ("train", "")), None)
        return (_labelled(train), []) if train else (_labelled(root), None)
    if len(trains) > 1:
        raise ValueError(f"{trains[0].path} and {trains[1].path} both look like the training split: keep one")

    labelled = _labelled(trains[0])
    classes = {label for _, label in labelled}
    test = _test_split([f for role in ("test", "validation") for f in roles if roles[f] == role], classes)
    if unclear := [other for other in others if not test or _unwrapped(other).names & classes]:
        raise ValueError(
            f"{trains[0].path} could be a split, or a class beside {unclear[0].name}: move {unclear[0].name} "
            f"away if it is a split, or rename {trains[0].name} if it is a class"
        )
    return labelled, test


def task_folders(root: Folder) -> list[Folder]:
    """The folders that are the tasks if there are any, and otherwise the classes."""
    return _unwrapped(_splits(root).get("train", root)).folders


def find_task_splits(root: Folder) -> dict[str, tuple[Labelled, Labelled | None]]:
    """`find_splits` for each task of `TASK/CLASS`, `TASK/SPLIT/CLASS` or `SPLIT/TASK/CLASS`."""
    if not (splits := _splits(root)):
        return {name: find_splits(task) for name, task in _tasks_in(root).items()}
    if others := [folder for folder in root.chain()[-1].folders if folder not in splits.values()]:
        raise ValueError(f"{others[0].path} stands beside the splits, but is not one of them: move it away")
    tested = [splits[role] for role in ("test", "validation") if role in splits and not splits[role].files]
    trains, tests = (
        {name: _labelled(task) for split in chosen for name, task in _tasks_in(split).items()}
        for chosen in ([splits["train"]], tested[:1])
    )
    return {name: (trains.get(name, []), tests.get(name, [])) for name in trains | tests}


def _splits(root: Folder) -> dict[str, Folder]:
    """The splits by their roles, if one is for training."""
    splits = {role: folder for folder, role in _roles(root.chain()[-1].folders).items() if role}
    return splits if "train" in splits else {}


def _tasks_in(folder: Folder) -> dict[str, Folder]:
    folder = _unwrapped(folder)
    if strays := [path for inner in (folder, *folder.folders) for path in inner.files]:
        raise ValueError(f"{strays[0]} lacks a task or a class: with task folders, it goes in TASK/CLASS/")
    return {task.name: task for task in folder.folders}


def _words(name: str) -> list[str]:
    """`TrainSet2`, `train_set` and `trainset` are all train and set."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(f"({'|'.join(_ROLES.values())})(?={_FILLER})", r"\1 ", spaced)
    return re.findall(r"[^\W\d_]+", spaced)


def _parse(name: str) -> tuple[str | None, str]:
    """The role that a name suggests, and the rest of the name without filler: `seg_train` is train, seg."""
    words = [word for word in _words(name) if not re.fullmatch(_FILLER, word)]
    for role, pattern in _ROLES.items():
        if len(rest := [word for word in words if not re.fullmatch(pattern, word)]) < len(words):
            return role, " ".join(rest)
    return None, " ".join(words)


def _roles(siblings: list[Folder]) -> dict[Folder, str | None]:
    """`seg_train` is a split by its likeness to `seg_test`, in name or in classes. `bullet_train` is not."""
    named = {folder: parsed for folder in siblings if (parsed := _parse(folder.name))[0]}
    roles: dict[Folder, str | None] = dict.fromkeys(siblings)
    for folder, (role, rest) in named.items():
        partners = [other for other in named if named[other][0] != role]
        if not rest or any(
            named[p][1] == rest or p.chain()[-1].names & folder.chain()[-1].names for p in partners
        ):
            roles[folder] = role
    return roles


def _names_no_class(folder: Folder) -> bool:
    role, rest = _parse(folder.name)
    return bool(_words(folder.name)) and not rest and (role in (None, "train") or bool(folder.folders))


def _wraps(folder: Folder, parent: Folder) -> bool:
    """Whether the only subfolder of `parent` is a wrapper, such as `images` or `flower_photos`."""
    like_one = folder.name == parent.name or any(re.fullmatch(_FILLER, word) for word in _words(folder.name))
    return not parent.files and (_names_no_class(folder) or (like_one and bool(folder.folders)))


def _unwrapped(folder: Folder) -> Folder:
    chain = folder.chain()
    if len(chain) > 1 and chain[-1].folders and _wraps(chain[-1], chain[-2]) and not folder.files:
        return chain[-1]
    return _unwrapped(chain[1]) if len(chain) > 1 and _wraps(chain[1], folder) else folder


def _labelled(folder: Folder) -> Labelled:
    if annotated := _annotated(folder):
        return annotated
    folder = _unwrapped(folder)
    if not folder.files and len(folder.folders) == 1 and (inner := folder.chain()[-1]).may_hold_classes():
        raise ValueError(
            f"{inner.path} could be one class, or hold the classes: move its images up into it if it is one, "
            f"or else move its subfolders to {folder.path}"
        )
    flat = {subfolder.name for subfolder in folder.folders if subfolder.files}
    for subfolder in folder.folders:
        inner = _unwrapped(subfolder)
        nested = inner.may_hold_classes() or (flat and not subfolder.files)
        if nested and (_names_no_class(subfolder) or len(inner.names & flat) > 1):
            raise ValueError(
                f"{subfolder.path} looks like a split or a wrapper among classes: give it as the data set, "
                "move it away, or rename it if it is a class"
            )
    return _by_subfolder(folder)


def _by_subfolder(folder: Folder) -> Labelled:
    if folder.files:
        raise ValueError(f"{folder.files[0]} has no class: put each image in a folder named after its class")
    return [(path, subfolder.name) for subfolder in folder.folders for path in subfolder.images()]


def _annotated(folder: Folder) -> Labelled:
    """TinyImageNet's validation images share one folder, and a file gives their classes."""
    annotations = folder.path / "val_annotations.txt"
    if not annotations.exists():
        return []
    text = unicodedata.normalize("NFC", annotations.read_bytes().decode("utf-8-sig", "replace"))
    labels = {row[0]: row[1] for row in map(str.split, text.splitlines()) if len(row) > 1}
    names = {path: unicodedata.normalize("NFC", path.name) for path in folder.images()}
    if unlisted := [path for path, name in names.items() if name not in labels]:
        raise ValueError(
            f"{annotations} gives no class for {unlisted[0]}: a line is a file name, a tab and a class"
        )
    return [(path, labels[name]) for path, name in names.items()]


def _test_split(candidates: list[Folder], classes: set[str]) -> Labelled:
    """The first split with the training classes. A competition's has none, or one dummy folder for all."""
    one_class: Labelled = []
    for folder in candidates:
        level = max(folder.chain(), key=lambda inner: len(inner.names & classes))
        if annotated := _annotated(folder):
            return annotated
        if len(shared := level.names & classes) >= min(2, len(classes)):
            return [(path, label) for path, label in _by_subfolder(level) if _is_class(label, classes)]
        if shared and not re.fullmatch(_DUMMY_CLASS, min(shared).lower()):
            one_class = one_class or _by_subfolder(level)
    if not one_class and (foreign := [f for f in map(_unwrapped, candidates) if f.may_hold_classes()]):
        raise ValueError(
            f"the folders in {foreign[0].path} are not the training classes, such as {min(classes)}: "
            "name them alike, or move that split away"
        )
    return one_class


def _is_class(name: str, classes: set[str]) -> bool:
    return name in classes or name.isdigit() or not re.fullmatch(_DUMMY_CLASS, name.lower())
