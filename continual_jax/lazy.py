"""Names that load on first use, so that importing a loss costs no more than importing JAX."""

import importlib
from collections.abc import Callable
from typing import Any


def lazy_names(package: str, **modules: list[str]) -> Callable[[str], Any]:
    """A module-level `__getattr__` that finds each name in its submodule of `package`."""

    def load(name: str) -> Any:
        for module, names in modules.items():
            if name in names:
                return getattr(importlib.import_module(f"{package}.{module}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return load
