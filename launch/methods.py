"""Finds a method by its name."""

import os
import pkgutil
import sys

from continual_jax.baselines import BASELINES
from continual_jax.method import Method
from gkde_jax import GKDE
from oddl_jax import ODDL

METHODS: dict[str, type[Method]] = {"gkde": GKDE, "oddl": ODDL, **BASELINES}
OWN = "your own method's dotted name, such as my_file.MyMethod"


def find_method(name: str) -> type[Method]:
    """One of the library's, or a class that Python can import from here. A saved model never names one."""
    if name in METHODS:
        return METHODS[name]
    if "." not in name:
        raise ValueError(f"--method must be one of {', '.join(METHODS)}, or {OWN}; got {name!r}")
    sys.path.append(os.getcwd())
    try:
        method = pkgutil.resolve_name(name)
    except AttributeError as error:
        raise ValueError(f"cannot find {name}: {error}") from None
    if not (isinstance(method, type) and issubclass(method, Method) and hasattr(method, "name")):
        raise ValueError(f"{name} is not a subclass of continual_jax.method.Method with a name")
    return method


def known_methods(own: list[str]) -> list[type[Method]]:
    return [*map(find_method, own), *METHODS.values()]
