"""Submodules that load on first use, and the extras that some of them need."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType


def lazy_submodules(package: str, *names: str) -> Callable[[str], ModuleType]:
    """A module's `__getattr__`."""

    def load(name: str) -> ModuleType:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    return load


@contextlib.contextmanager
def extra(name: str) -> Iterator[None]:
    """Around imports that this extra provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f'It comes with jaxcur[{name}]: in a clone of jaxcur, run pip install ".[{name}]"'
        raise ModuleNotFoundError(f"{error}. {advice}", name=error.name) from error
