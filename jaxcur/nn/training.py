"""Training some parts of a model and freezing the rest."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxcur.nn.names import matching, named_leaves


def train_only(
    optimizer: optax.GradientTransformation, parts: str = r"(^|/)core($|/)"
) -> optax.GradientTransformation:
    """Apply `optimizer` to some parameters. The rest keep every bit, and need no optimizer state.

    Args:
        optimizer: any optax transformation, weight decay included.
        parts: a regular expression, searched for in names such as "layers/0/weight/core". By
            default it picks the core of each `CURMatrix`.
    """

    def labels(params: Any) -> Any:
        chosen = matching(parts, list(named_leaves(params)), "parts")
        names = ["trained" if found else "frozen" for found in chosen]
        return jax.tree.unflatten(jax.tree.structure(params), names)

    # Adding +0 would turn a -0 into +0.
    freeze = optax.stateless_with_tree_map(lambda update, _: jnp.full_like(update, -0.0))
    return optax.partition({"trained": optimizer, "frozen": freeze}, labels)
