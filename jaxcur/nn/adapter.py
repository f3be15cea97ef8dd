"""What the adapters for frameworks with module objects share."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from jaxcur import io
from jaxcur.nn.compression import compress
from jaxcur.nn.model import is_weight
from jaxcur.nn.report import Report

Module = TypeVar("Module")


@dataclasses.dataclass(frozen=True)
class Adapter:
    """A framework's modules, seen as flat dicts of arrays.

    Attributes:
        arrays: a module's arrays and `CURMatrix`es, by name.
        rebuilt: a copy of a module that holds the given ones, whatever their shapes.
        factorable: the names that `rebuilt` can take a `CURMatrix` for.
        call: how to run a module on a batch, unless the user says.
    """

    arrays: Callable[[Any], dict[str, Any]]
    rebuilt: Callable[[Any, dict[str, Any]], Any]
    factorable: Callable[[Any], set[str]]
    call: Callable[[Any, Any], Any]

    def compress(
        self,
        model: Module,
        budget: float | int,
        calibration: Iterable[Any] | None = None,
        *,
        apply: Callable[[Module, Any], Any] | None = None,
        **options: Any,
    ) -> tuple[Module, Report]:
        """A compressed copy of a model, and a report. The options are `jaxcur.nn.compress`'s.

        `apply(model, batch)` runs the model, which should be in inference mode.
        """

        def forward(arrays: dict[str, Any], batch: Any) -> Any:
            return (apply or self.call)(self.rebuilt(model, arrays), batch)

        arrays = self.arrays(model)
        if calibration is None:
            fixed = [name for name, x in arrays.items() if is_weight(x) and x.ndim == 2]
            keep = [f"^{re.escape(name)}$" for name in set(fixed) - self.factorable(model)]
            keep = list(filter(None, [*keep, options.pop("keep", None)]))
            arrays, report = compress(arrays, budget, keep="|".join(keep), **options)
        else:
            arrays, report = compress(arrays, budget, forward, calibration, **options)
        return self.rebuilt(model, arrays), report

    def save(self, path: str | os.PathLike[str], model: Any) -> None:
        """Write a model's arrays, compressed or not, with `jaxcur.save`."""
        io.save(path, self.arrays(model))

    def load(self, path: str | os.PathLike[str], like: Module) -> Module:
        """A copy of `like`, a model as its constructor makes it, with the saved layers."""
        saved, wanted = io.load(path), self.arrays(like)
        if differing := sorted(wanted.keys() ^ (saved if isinstance(saved, dict) else {}).keys()):
            raise ValueError(f"{path} holds another model: only one of them has {differing[:4]}.")
        return self.rebuilt(like, saved)
