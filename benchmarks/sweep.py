"""Every driver on shapes that nothing was tuned to, in each dtype and interface. Prints Markdown.

    python benchmarks/sweep.py [shapes] [functions] [others]

Each cell is the warm time, its ratio to the floor (one product and the norm), the first call,
and the scratch memory as a share of A.
"""

import statistics
import sys
import time

import jax
import jax.numpy as jnp
from matrices import timing_input
from run import table

import jaxcur
from jaxcur import apps, nn

SHAPES = {
    "tiny": (13, 11, 3),
    "prime": (1009, 757, 17),
    "very tall": (400_009, 61, 11),
    "very wide": (61, 400_009, 11),
    "rank 1": (3001, 2003, 1),
    "rank a fifth": (1500, 1500, 300),
    "ten times": (12_000, 14_000, 50),
}
DTYPES = ["float32", "float64", "complex64", "bfloat16"]
KEY = jax.random.key(0)
FUNCTIONS = {
    "cur": jaxcur.cur,
    "cur fast": lambda A, k: jaxcur.cur(A, k, method="fast"),
    "cur U": lambda A, k: jaxcur.cur(A, k).U,
    "from_indices": lambda A, k: jaxcur.from_indices(A, jnp.arange(k), jnp.arange(k)),
    "cur_loss": jaxcur.cur_loss,
    "cur_to_tolerance": lambda A, k: jaxcur.cur_to_tolerance(A, 0.9, max_rank=k),
    "select_columns": jaxcur.select_columns,
    "select_rows": jaxcur.select_rows,
    "interpolative": jaxcur.interpolative,
    "leverage_scores": jaxcur.leverage_scores,
    "randomized_svd": jaxcur.sketch.randomized_svd,
    "range_finder": jaxcur.sketch.range_finder,
    "embed": lambda A, k: jaxcur.sketch.embed(A, 4 * k, KEY),
}


def _streamed(A, k):
    half = len(A) // 2
    return jaxcur.Stream.init(A.shape, k).update(A[:half]).update(A[half:]).finalize()


def _attended(A, k):
    tokens = A[:, : A.shape[1] // 32 * 32].reshape(len(A), -1, 32)
    return nn.KVCache.compress(tokens, tokens, k).attend(tokens[:4])


def _layers(A, k):
    """A @ w for a factored w, in each framework."""
    from flax import nnx

    n, twin = A.shape[1], nn.linen.CURDense(A.shape[1], k)
    variables, theirs = twin.init(KEY, A[:1]), nn.equinox.CURLinear(n, n, k, key=KEY)
    own, module = nn.CURLinear.init(KEY, n, n, k), nn.nnx.CURLinear(n, n, k, rngs=nnx.Rngs(0))
    return {
        "CURLinear": lambda A, _: own.apply(A),
        "nnx.CURLinear": lambda A, _: module(A),
        "linen.CURDense": lambda A, _: twin.apply(variables, A),
        "equinox.CURLinear": lambda A, _: jax.vmap(theirs)(A),
    }


OTHERS = {
    "nystrom, and forming K": lambda A, k: jaxcur.nystrom(A.T @ A, k),
    "Stream": _streamed,
    "prune_neurons": lambda A, k: nn.prune_neurons(A, A[: A.shape[1], :64], 8 * k),
    "KVCache": _attended,
    "CURLoRA": lambda A, k: A @ nn.CURLoRA.init(KEY, A.T, k),
    "LowRankPenalty": lambda A, k: nn.LowRankPenalty.init(A, k).loss(A),
    "SoftSelector": lambda A, k: nn.SoftSelector.init(A, k).apply(A, 1.0, KEY),
    "sparse_encoder": lambda A, k: apps.sparse_encoder(A, k // 3, k),
    "eigenfeature_regression": lambda A, k: apps.eigenfeature_regression(A, A[:, 0], k // 3, k),
    "landmark_features": apps.landmark_features,
    "reduce_for_kmeans": lambda A, k: apps.reduce_for_kmeans(A, k, k),
    "kmeans": lambda A, k: apps.kmeans(A[:, :k], k),
    "regression_coreset": lambda A, k: apps.regression_coreset(A[:, :k], A[:, k], 9 * k),
    "truncated_lstsq": lambda A, k: apps.truncated_lstsq(A, A[:, 0], k),
    "cca": lambda A, k: apps.cca(A[:, :k], A[:, -k:]),
    "svm_projection": lambda A, k: apps.svm_projection(A.shape[1], 8 * k, KEY).transform(A),
    "PCASketch": lambda A, k: apps.PCASketch.init(A.shape, k).update(A, 0).finalize(),
}


def timed(function, A):
    def once():
        start = time.perf_counter()
        jax.block_until_ready(function(A))
        return time.perf_counter() - start

    first, warm = once(), [once()]
    while sum(warm) < 0.3:
        warm.append(once())
    return first, statistics.median(warm)


def cell(function, A, k, interface="jit"):
    def one(A):
        return function(A, k)

    def total(A):
        floats = (x for x in jax.tree.leaves(one(A)) if x.dtype == A.dtype)
        return sum((x**2).sum() for x in floats)

    A = jnp.stack([A] * 8) if interface == "vmap" else A
    call = {"vmap": jax.vmap(one), "grad": jax.grad(total)}.get(interface, one)
    call = call if interface == "plain" else jax.jit(call)
    first, warm = timed(call, A)
    thin = jnp.ones((*A.shape[:-2], A.shape[-1], k), jnp.promote_types(A.dtype, "float32"))
    floor = timed(jax.jit(lambda A: (A @ thin, (A * A.conj()).sum())), A)[1]
    memory = ""
    if interface != "plain":
        share = call.lower(A).compile().memory_analysis().temp_size_in_bytes / A.nbytes
        memory = f", {share:.2f}"
    return f"{1e3 * warm:.3g} ms: {warm / floor:.1f}x, {first:.1f} s{memory}"


def in_dtype(shape, dtype):
    m, n, k = shape
    A = timing_input((m, n))
    with jax.enable_x64(dtype == "float64"):
        return cell(
            jaxcur.cur, jnp.asarray(A + 1j * A[::-1] if "complex" in dtype else A, dtype), k
        )


def main(parts):
    if "shapes" in parts:
        rows = (
            [f"{name} {shape}", *(in_dtype(shape, x) for x in DTYPES)]
            for name, shape in SHAPES.items()
        )
        table("cur under jit", ["", *DTYPES], rows)
    if "functions" in parts:
        cases = [("prime", interface) for interface in ("plain", "jit", "vmap", "grad")]
        cases += [("very tall", "jit"), ("very wide", "jit"), ("rank a fifth", "jit")]
        inputs = {name: jnp.asarray(timing_input(SHAPES[name][:2])) for name, _ in cases}
        rows = (
            [title, *(cell(function, inputs[name], SHAPES[name][2], how) for name, how in cases)]
            for title, function in FUNCTIONS.items()
        )
        table("float32", ["", *(f"{name}, {how}" for name, how in cases)], rows)
    if "others" in parts:
        (m, n, k), interfaces = SHAPES["prime"], ("plain", "jit", "vmap", "grad")
        A = jnp.asarray(timing_input((m, n)))
        rows = (
            [title, *(cell(function, A, k, how) for how in interfaces)]
            for title, function in (OTHERS | _layers(A, k)).items()
        )
        table("prime, float32", ["", *interfaces], rows)


if __name__ == "__main__":
    main(sys.argv[1:] or ["shapes", "functions", "others"])
