"""Submodules that load on first use."""

import importlib
from collections.abc import Callable
from types import ModuleType


def lazy_submodules(package: str, extras: dict[str, str | None]) -> Callable[[str], ModuleType]:
    """A module's `__getattr__`. `extras` maps each submodule to the extra that it needs, if any."""

    def load(name: str) -> ModuleType:
        if name not in extras:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        try:
            return importlib.import_module(f"{package}.{name}")
        except ModuleNotFoundError as error:
            if extras[name]:
                error.add_note(f'In a clone of jaxcur, run: pip install ".[{extras[name]}]"')
            raise

    return load
