"""Showing a model some of the ids that its calibration data lack.

A few thousand tokens hold a small part of a vocabulary, and units that serve only the rest would
seem to be useless. So some ids are replaced by random ones. Their share follows Good's (1953)
estimate of how often a new id occurs: the share of those that were seen just once.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxcur.nn.calibration import Batch, spread
from jaxcur.nn.indices import ELEMENTWISE, SLICES, VIEWS
from jaxcur.nn.program import Program

_SHIFT, _MOST = 2, 0.08  # Another source has more new ids, but the fit must mostly see real data.


def add_unseen_ids(batches: Sequence[Batch]) -> None:
    """Change the batches' ids, other than those of padding and of held-back examples."""
    random, first = np.random.default_rng(0), batches[0]
    structure: object = jax.tree.structure(first.data)
    batches = [batch for batch in batches if structure == jax.tree.structure(batch.data)]
    for leaf, rows in _tables(first.trace.program).items():
        arrays = [np.array(jax.tree.leaves(batch.data)[leaf]) for batch in batches]
        masks = [
            np.broadcast_to(spread(batch.mask(held_back=False), ids.shape), ids.shape)
            for batch, ids in zip(batches, arrays, strict=True)
        ]
        seen = np.concatenate([ids[mask] for ids, mask in zip(arrays, masks, strict=True)])
        singles = np.sum(np.unique_counts(seen).counts == 1)
        share = min(_SHIFT * singles / max(len(seen), 1), _MOST)
        for batch, ids, mask in zip(batches, arrays, masks, strict=True):
            drawn = random.integers(min(rows, np.iinfo(ids.dtype).max), size=ids.shape)
            leaves, tree = jax.tree.flatten(batch.data)
            replaced = mask & (random.random(ids.shape) < share)
            leaves[leaf] = jnp.asarray(np.where(replaced, drawn, ids), ids.dtype)
            batch.data = jax.tree.unflatten(tree, leaves)


def _tables(program: Program) -> dict[int, int]:
    """For each integer leaf of a batch that looks up rows of a weight, the number of rows."""
    leaves = enumerate(program.inputs[program.n_weights :])
    origin = {value: i for i, value in leaves if jnp.issubdtype(program.dtypes[value], jnp.integer)}
    tables: dict[int, int] = {}
    for step in program.steps:
        origins = {origin.get(value) for value in step.inputs if value in program.varying}
        if len(origins) != 1 or (leaf := origins.pop()) is None:
            continue
        if step.name == "gather" and step.params["dimension_numbers"].start_index_map == (0,):
            shape = program.shapes[step.inputs[0]]
            if step.inputs[0] not in program.varying and len(shape) == 2:
                tables[leaf] = min(tables.get(leaf, shape[0]), shape[0])
        elif step.name in (*ELEMENTWISE, *SLICES, *VIEWS):
            origin.update(dict.fromkeys(step.outputs, leaf))
    return tables
