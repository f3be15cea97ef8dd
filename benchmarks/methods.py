"""Every method's error and time, beside its counterpart in another library. Prints Markdown.

python benchmarks/methods.py [PLOT]
"""

import sys

import jax
import numpy as np
from matrices import error_cases
from peers import COUNTERPARTS, PEERS
from run import geometric_mean, label, milliseconds, ours, table, theirs

import jaxcur

SIZE, RANKS, KEYS = 500, (20, 60), [jax.random.key(seed) for seed in range(5)]
TIMED = [((1000, 1000), 20), ((3000, 3000), 64)]
METHODS = [name for name in jaxcur.select.METHODS if name not in ("lu", "ridge_greedy")]
PAIRS = [
    ("cur fast", "librla"),
    ("cur qr", "pivoted QR"),
    ("cur deim", "pyMOR deim"),
    ("cur qdeim", "Q-DEIM"),
    ("cur maxvol", "teneva maxvol"),
    ("cur top_leverage", "skmatter, scored once"),
    ("columns auto", "SciPy's ID"),
    ("columns auto", "librla id_sketch"),
    ("columns fast", "librla id_sketch"),
]
# One shape for all, so that each method compiles once for each rank.
MATRICES = {name: A[:SIZE, :SIZE] for name, A, _ in error_cases() if min(A.shape) >= SIZE}
VALUES = {name: np.linalg.svd(A.astype(float), compute_uv=False) for name, A in MATRICES.items()}


def over_svd(name, rank, approximation):
    error = np.linalg.norm(MATRICES[name] - np.asarray(approximation, float))
    return error / np.linalg.norm(VALUES[name][rank:])


def our_error(call, name, rank, **counts):
    """The median over keys, for a random method."""
    interface, method = call.split()
    function = jaxcur.interpolative if interface == "columns" else jaxcur.cur
    keys = KEYS if jaxcur.select.METHODS[method].is_random else [None]
    results = (function(MATRICES[name], rank, key, method=method, **counts) for key in keys)
    return np.median([over_svd(name, rank, d.to_dense()) for d in results])


def their_error(peer, name, rank):
    factors = (PEERS | COUNTERPARTS)[peer](MATRICES[name].astype(float), rank)
    return over_svd(name, rank, np.linalg.multi_dot(factors))


def mean_error(measure, contestant):
    cases = [(name, k) for name in MATRICES for k in RANKS]
    # Below this the SVD's error is out of float32's reach.
    cases = [(name, k) for name, k in cases if VALUES[name][k] > 1e-5 * VALUES[name][0]]
    return geometric_mean(measure(contestant, *case) for case in cases)


def draw(times, errors, path):
    import matplotlib.pyplot as plt

    names = sorted(times, key=errors.get, reverse=True)
    labels = [name + {"bss": " (4k)", "optimal_cur": " (6k)"}.get(name, "") for name in names]
    colors = ["C1" if name in ("fast", "auto", "best") else "C0" for name in names]
    _, axes = plt.subplots(1, 2, figsize=(8, 5), sharey=True, layout="constrained")
    panels = [
        ("error / SVD's error", [errors[name] for name in names], [0.5, 1, 1.5, 2, 4, 10]),
        ("milliseconds", [1e3 * times[name] for name in names], [2, 5, 10, 20, 50, 100]),
    ]
    for ax, (title, values, ticks) in zip(axes, panels, strict=True):
        ax.scatter(values, labels, color=colors, zorder=2)
        ax.set(xscale="log", xlabel=title)
        ax.set_xticks(ticks, map(str, ticks))
        ax.minorticks_off()
        ax.grid(color="0.9")
    plt.suptitle("Geometric means; left is better, and presets are orange")
    plt.savefig(path, dpi=110)


def main():
    calls = dict.fromkeys([f"cur {method}" for method in METHODS] + [call for call, _ in PAIRS])
    errors = {call: mean_error(our_error, call) for call in calls}
    times = {call: [ours(call, case, 1)["warm"] for case in TIMED] for call in calls}
    shapes = [label(case) for case in TIMED]
    rows = (
        [
            method,
            f"{errors[call]:.2f}",
            *map(milliseconds, times[call]),
            f"{ours(call, TIMED[1], 1)['first']:.1f}",
        ]
        for method, call in zip(METHODS, calls, strict=False)
    )
    table(f"On {len(MATRICES)} matrices", ["method", "error", *shapes, "first call, s"], rows)

    rows = (
        [call, peer, f"{errors[call] / mean_error(their_error, peer):.3f}"]
        + [f"{theirs(peer, case) / own:.1f}" for case, own in zip(TIMED, times[call], strict=True)]
        for call, peer in PAIRS
    )
    table("Relative error, and speed-up", ["jaxcur", "counterpart", "error", *shapes], rows)
    rows = (
        [call, *(milliseconds(ours(call, case, 1)["warm"]) for case in TIMED)]
        for call in ("tolerance auto", "nystrom auto")
    )
    table("Milliseconds", ["", *shapes], rows)

    sampled, k = ["uniform", "norm", "linear_time", "leverage", "auto"], RANKS[0]
    rows = (
        [
            name,
            *(f"{our_error(f'cur {m}', name, k, n_rows=4 * k, n_cols=4 * k):.2f}" for m in sampled),
        ]
        for name in MATRICES
    )
    table(f"Error of {4 * k} rows and columns over the rank-{k} SVD's", ["", *sampled], rows)
    means = {method: geometric_mean(times[f"cur {method}"]) for method in METHODS}
    draw(
        means,
        {method: errors[f"cur {method}"] for method in METHODS},
        sys.argv[-1] if sys.argv[1:] else "methods.png",
    )


if __name__ == "__main__":
    main()
