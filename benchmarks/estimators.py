"""The first fit of `CURSelector` beside skmatter's, at 2000 x 2000 and k = 50. Prints Markdown."""

import os
import statistics
import subprocess
import sys
import time

import numpy as np
from matrices import timing_input

INPUTS = {
    "1/i spectrum": lambda: timing_input((2000, 2000)).astype(float),
    "flat spectrum": lambda: np.random.default_rng(0).standard_normal((2000, 2000)),
}


def first_fit(library, name):
    if library == "jaxcur":
        from jaxcur.sklearn import CURSelector

        selector = CURSelector(50)
    else:
        from skmatter.feature_selection import CUR

        selector = CUR(n_to_select=50)
    X = INPUTS[name]()
    start = time.perf_counter()
    Q = X[:, selector.fit(X).selected_idx_]
    seconds, Q = time.perf_counter() - start, np.linalg.qr(Q)[0]
    print(seconds, np.linalg.norm(X - Q @ (Q.T @ X)) / np.linalg.norm(X))


def in_own_process(*args, **environment):
    output = subprocess.check_output(
        [sys.executable, __file__, *args], env=os.environ | environment
    )
    return tuple(map(float, output.split()))


def main():
    print("| input | jaxcur, s | skmatter, s | speed-up | error, as a share |\n" + "|---" * 5 + "|")
    for name in INPUTS:
        own = statistics.median_low(in_own_process("jaxcur", name) for _ in range(3))
        peer = min(in_own_process("skmatter", name, OPENBLAS_NUM_THREADS=n) for n in "12")
        ratios = f"{peer[0] / own[0]:.1f} | {own[1] / peer[1]:.3f}"
        print(f"| {name} | {own[0]:.2f} | {peer[0]:.1f} | {ratios} |")


if __name__ == "__main__":
    first_fit(*sys.argv[1:]) if sys.argv[1:] else main()
