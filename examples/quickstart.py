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
print(f"\nRelative error at rank {RANK}")
for method in ("fast", "auto", "best"):
    print(f"  {method:5} {jaxcur.cur(A, RANK, method=method).info.rel_error:.4f}")
print(f"  SVD   {np.linalg.norm(s[RANK:]) / np.linalg.norm(s):.4f}  (the least possible)")

jaxcur.plot.decomposition(A, d)
plt.savefig("quickstart.png", dpi=110)
print("\nWrote quickstart.png")
