"""Time one contestant on one input, in a process of its own. `run.py` starts it."""

import json
import statistics
import sys
import time

import numpy as np


def jaxcur_call(name, A, k):
    """`name` is an interface and a preset, such as "cur auto" or "grad fast"."""
    import jax

    import jaxcur

    interface, preset = name.split()
    options = {"method": "fast", "core": "skeleton"} if preset == "skeleton" else {"method": preset}
    key = jax.random.key(0) if jaxcur.select.METHODS[options["method"]].is_random else None
    A = jax.block_until_ready(jax.device_put(A))
    thin = jax.numpy.ones((*A.shape[:-2], A.shape[-1], k), A.dtype)

    def decompose(A):
        return jaxcur.cur(A, k, key, **options)

    if interface == "tolerance":  # the one that leads to rank k
        rtol = float(decompose(A).info.rel_error)
    if interface == "nystrom":
        A = jax.block_until_ready(A @ A.T)
    product_and_norm = jax.jit(lambda A, X: (A @ X, (A * A).sum()))
    function = {
        "cur": decompose,
        "jit": jax.jit(decompose),
        "vmap": jax.jit(jax.vmap(decompose)),
        "U": jax.jit(lambda A: (d := decompose(A), d.U)),
        "grad": jax.jit(jax.value_and_grad(lambda A: jaxcur.cur_loss(A, k, **options))),
        "columns": lambda A: jaxcur.interpolative(A, k, key, **options),
        "tolerance": lambda A: jaxcur.cur_to_tolerance(A, rtol),
        "nystrom": lambda A: jaxcur.nystrom(A, k),
        "floor": lambda A: product_and_norm(A, thin),
    }[interface]
    return lambda: jax.block_until_ready(function(A))


def peer_call(name, A, k):
    from peers import COUNTERPARTS, PEERS

    return lambda: [(PEERS | COUNTERPARTS)[name](one, k) for one in A.reshape(-1, *A.shape[-2:])]


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


if __name__ == "__main__":
    kind, name, path, k = sys.argv[1:]
    call = {"jaxcur": jaxcur_call, "peer": peer_call}[kind](name, np.load(path), int(k))
    first = seconds(call)
    warm = [first] if kind == "peer" and first > 3 else []
    while sum(warm) < 1 or (len(warm) < 3 and sum(warm) < 3):
        warm.append(seconds(call))
    print(json.dumps({"first": first, "warm": statistics.median(warm)}))
