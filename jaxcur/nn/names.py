"""The names of a parameter tree's leaves, and patterns that pick some."""

import re
from collections.abc import Callable
from typing import Any

import jax


def named_leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """The leaves in order, by names such as "layers/0/kernel"."""
    pairs = jax.tree.leaves_with_path(tree, is_leaf)
    named = {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in pairs}
    if len(named) < len(pairs):
        raise ValueError('Two parameters share a name, once their keys are joined by "/".')
    return named


def matching(pattern: str, names: list[str], argument: str) -> list[bool]:
    """Which names contain a match of the regular expression. One at least must."""
    found = [re.search(pattern, name) is not None for name in names]
    if not any(found):
        raise ValueError(f"{argument}={pattern!r} matches no parameter. The first are {names[:8]}.")
    return found
