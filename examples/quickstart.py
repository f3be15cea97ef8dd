"""Decompose a photograph: print what was chosen, compare with the SVD, and draw it.

The portrait of Grace Hopper (James S. Davis, US Navy; public domain) ships with Matplotlib.
"""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.cbook import get_sample_data

import jaxcur

RANK = 40

A = plt.imread(get_sample_data("grace_hopper.jpg")).mean(axis=2)
d = jaxcur.cur(A, RANK)
print(d)

s = np.linalg.svd(A, compute_uv=False)
svd_error = np.linalg.norm(s[RANK:]) / np.linalg.norm(s)
print(f"\nRelative error at rank {RANK}")
for method in ("fast", "auto", "best"):
    print(f"  {method:5} {jaxcur.cur(A, RANK, method=method).info.rel_error:.4f}")
print(f"  SVD   {svd_error:.4f}  (the least possible)")

cross = np.full_like(A, np.nan)
cross[:, d.cols], cross[d.rows] = d.C, d.R
panels = {
    "A": A,
    f"C and R: {RANK} columns, {RANK} rows": cross,
    f"C U R: error {d.info.rel_error:.3f} (SVD {svd_error:.3f})": d.to_dense(),
}
figure, axes = plt.subplots(1, 3, figsize=(10, 4.2), layout="constrained")
for ax, (title, image) in zip(axes, panels.items(), strict=True):
    ax.imshow(image, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
    ax.set(title=title, xticks=[], yticks=[], facecolor="lightsteelblue")
figure.savefig("quickstart.png", dpi=160)
print("\nWrote quickstart.png")
