"""Compress each tile of a photograph inside one jitted program, and find the hardest tile.

The portrait of Grace Hopper (James S. Davis, US Navy; public domain) ships with Matplotlib.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
from matplotlib.cbook import get_sample_data

import jaxcur

TILE, RANK = 64, 6


@jax.jit
def compress(image):
    tiles = image.reshape(-1, TILE, image.shape[1] // TILE, TILE).swapaxes(1, 2)
    d = jaxcur.cur(tiles, RANK)  # the two leading axes are a batch
    return d, d.to_dense().swapaxes(1, 2).reshape(image.shape)


image = jnp.asarray(plt.imread(get_sample_data("grace_hopper.jpg"))[:576].mean(axis=2))
d, rebuilt = compress(image)
d.check()  # under jit a failure cannot raise, so ask afterwards

hardest = jnp.unravel_index(d.info.rel_error.argmax(), d.info.rel_error.shape)
print(d)
print(f"Kept {(d.C.size + d.U.size + d.R.size) / image.size:.0%} of the numbers")
print(f"Error: {jnp.linalg.norm(rebuilt - image) / jnp.linalg.norm(image):.3f}")
print(f"The hardest tile is in row {hardest[0]}, column {hardest[1]}")
