"""Every public function exports for TPU and CUDA, alone, under vmap and under grad.

The functions come from the modules' `__all__`, and their arguments from their parameters' names.
So a new function is covered at once, or fails here until `ARGUMENTS` knows how to call it.
"""

import dataclasses
import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.experimental.sparse import BCOO
from reference import STRATEGIES, as_entries, as_function

import jaxcur
from jaxcur import apps, nn

RANK, KEY = 6, jax.random.key(0)
HOST_ONLY = {
    "save",
    "load",
    "compress",
    "train_only",
    "CUR.trim",
    "Interpolative.to_scipy",
    *(f"{name}.to_linear_operator" for name in ("CUR", "Factors", "Interpolative", "Nystrom")),
    "SoftSelector.schedule",
    "svm_projection",
}
# These are layers of the user's model, so their products follow its precision as `x @ w` would.
AT_THE_MODELS_PRECISION = {
    *(f"CURMatrix.{name}" for name in ("to_dense", "__matmul__", "__rmatmul__", "__getitem__")),
    *("CURLinear.apply", "CUREmbedding.apply", "CUREmbedding.attend"),
    *("CURLoRA.__matmul__", "CURLoRA.__rmatmul__", "KVCache.attend", "SoftSelector.apply"),
    "TokenCache.attend",
}


@pytest.fixture
def exact_products():
    """Leave JAX's default precision in force."""


def heads(A):
    return A.reshape(len(A), 2, -1)


def factors(A):
    return A[:, :RANK], A[:RANK, :RANK], A[:RANK]


# Each argument is a constant, or a function of the square matrix that is mapped and differentiated.
ARGUMENTS = {
    **dict.fromkeys(
        ["A", "K", "X", "x", "hidden", "w_out", "weight", "weights", "table"], lambda A: A
    ),
    **dict.fromkeys(["batch", "samples"], lambda A: A),
    **dict.fromkeys(["keys", "values", "query", "queries"], heads),
    **dict.fromkeys(["rank", "count", "size", "max_rank"], RANK),
    **dict.fromkeys(["rows", "cols", "ids", "i", "j"], np.arange(RANK)),
    **dict.fromkeys(["in_features", "out_features", "num_embeddings", "features", "width"], 16),
    "approx": lambda A: jaxcur.Factors(*factors(A)),
    "key": KEY,
    "shape": (16, 16),
    "dtype": jnp.float32,
    **dict.fromkeys(["temperature", "shift"], 0.5),
    "rtol": 0.5,
    "centred": False,
    **dict.fromkeys(["b", "B", "y"], lambda A: A[:, :2]),
    "W": lambda A: A,
    "clusters": 3,
    "start": 0,
    "epsilon": 0.5,
    "norm": 1.0,
    "block": lambda A: A[:8],
    "other": jaxcur.Stream.init((64, 64), RANK, cols=[0, 1]),
}
INSTANCES = {
    jaxcur.CUR: lambda A: jaxcur.from_indices(A, np.arange(RANK), np.arange(RANK)),
    jaxcur.Interpolative: lambda A: jaxcur.interpolative(A, RANK, axis=None, method="fast"),
    jaxcur.Nystrom: lambda A: jaxcur.nystrom(A, landmarks=np.arange(RANK)),
    jaxcur.Stream: lambda A: jaxcur.Stream.init(A.shape, RANK, cols=[0, 1]).update(A[8:16]),
    jaxcur.Factors: ARGUMENTS["approx"],
    nn.CURMatrix: lambda A: nn.CURMatrix(*factors(A)),
    nn.CURLinear: lambda A: nn.CURLinear(nn.CURMatrix(*factors(A)), A[0]),
    nn.CUREmbedding: lambda A: nn.CUREmbedding(nn.CURMatrix(*factors(A))),
    nn.CURLoRA: lambda A: nn.CURLoRA(A, nn.CURMatrix(*factors(A))),
    nn.KVCache: lambda A: nn.KVCache(*2 * [nn.CURMatrix(*factors(A))], None),
    nn.TokenCache: lambda A: nn.TokenCache(heads(A), heads(A), A[:, :2]),
    nn.LowRankPenalty: lambda A: nn.LowRankPenalty([(jnp.arange(RANK),) * 2], 0, RANK, 5),
    apps.Encoder: lambda A: apps.Encoder(0, A[:, :RANK], A[:RANK], A[0], 0.0),
    apps.MarginProjection: lambda A: apps.svm_projection(64, 16, KEY),
    apps.PCASketch: lambda A: apps.PCASketch.init(A.shape, RANK, size=16).update(A, 0),
    nn.Moments: nn.Moments.of,
    nn.Pruned: lambda A: nn.Pruned(jnp.arange(RANK), A[:RANK], A[0], A[0, 0], jnp.int32(0)),
    nn.SoftSelector: lambda A: nn.SoftSelector(A[:RANK]),
}


def call(function, A, *bound):
    parameters = list(inspect.signature(function).parameters.values())[len(bound) :]
    names = [
        p.name for p in parameters if p.default is p.empty or p.name in ("temperature", "max_rank")
    ]
    names += {jaxcur.nystrom: ["rank"], jaxcur.cur_to_tolerance: ["rtol"]}.get(function, [])
    given = {name: ARGUMENTS[name] for name in names}
    return function(*bound, **{k: x(A) if inspect.isfunction(x) else x for k, x in given.items()})


def methods(cls):
    members = {name: x for base in cls.__mro__[-2::-1] for name, x in vars(base).items()}
    for name, member in members.items():
        if name in ("__matmul__", "__rmatmul__", "__getitem__") or not name.startswith("_"):
            if isinstance(member, classmethod | staticmethod):
                yield name, functools.partial(call, getattr(cls, name))
            elif callable(member):
                yield name, lambda A, member=member: call(member, A, INSTANCES[cls](A))


def public_functions():
    for module in (jaxcur, jaxcur.sketch, nn, apps):
        for name in module.__all__:
            member = getattr(module, name)
            if inspect.isfunction(member):
                yield name, functools.partial(call, member)
            elif dataclasses.is_dataclass(member) and issubclass(member, jaxcur.sketch.Embedding):
                yield name, lambda A, kind=member: jaxcur.sketch.embed(A, RANK, KEY, kind=kind())
            elif dataclasses.is_dataclass(member):
                yield from ((f"{name}.{method}", run) for method, run in methods(member))


FUNCTIONS = {
    name: run
    for name, run in public_functions()
    if name not in HOST_ONLY and not name.endswith(".check")
}
FUNCTIONS["guided"] = lambda A: jaxcur.select_rows(A, RANK, keep=[0], costs=A[0], target=A[:2])
FUNCTIONS["arithmetic"] = lambda A: jaxcur.cur(2 * (d := ARGUMENTS["approx"](A)) - d @ d.H, RANK)
FUNCTIONS["steered"] = lambda A: jaxcur.cur(
    A, RANK, method="best", keep_rows=A[0] > 2, avoid_cols=[1], valid_cols=A[1] > 0, center=True
)
FUNCTIONS["observed"] = lambda A: jaxcur.cur(A, RANK, observed=A > 0)
FUNCTIONS["warm"] = lambda A: jaxcur.cur(A, RANK, start=INSTANCES[jaxcur.CUR](A))
FUNCTIONS["exact scores"] = lambda A: jaxcur.leverage_scores(A, RANK, exact=True)
FUNCTIONS["ridge scores"] = lambda A: jaxcur.leverage_scores(A, RANK, ridge=0.1)
# These take arguments that their names alone do not give.
FUNCTIONS["regression_coreset"] = lambda A: apps.regression_coreset(A[:, :3], A[:, 3], 16)
FUNCTIONS["PCASketch.merge"] = lambda A: (s := INSTANCES[apps.PCASketch](A)).merge(s).finalize()
FUNCTIONS["PCASketch.add_entries"] = lambda A: (
    INSTANCES[apps.PCASketch](A).add_entries([0, 1], [1, 0], A[0, :2]).finalize()
)
FUNCTIONS["OnlinePCA.update"] = lambda A: apps.OnlinePCA.init(64, 1, 0.5, norm=9.0).update(A[0])
FUNCTIONS["sparse"] = lambda A: jaxcur.cur_loss(BCOO.fromdense(A, nse=100), RANK)
FUNCTIONS["function"] = lambda A: jaxcur.cur_loss(as_function(A), RANK)
FUNCTIONS["entries"] = lambda A: jaxcur.cur_loss(as_entries(A), RANK)


def exported_text(function, *shape, platforms=("tpu", "cuda")):
    argument = jax.ShapeDtypeStruct(shape, np.float32)
    return export.export(jax.jit(function), platforms=platforms)(argument).mlir_module()


def assert_portable(function, shape, full_precision=True):
    def total(A):
        leaves = jax.tree.leaves(function(A))
        return sum((x.sum() for x in leaves if jnp.result_type(x) == jnp.float32), 0.0)

    def transformed(As):
        return function(As[0]), jax.vmap(jax.value_and_grad(total))(As)

    text = exported_text(transformed, 2, *shape)
    assert "callback" not in text
    assert not re.search(r"[<x]f64>", text)
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert all("[HIGHEST, HIGHEST]" in line for line in products) == full_precision


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.exhaustive(but="^(cur|nystrom|interpolative|prune_neurons|CURLinear.apply)$")
def test_public_function(name):
    assert_portable(FUNCTIONS[name], (64, 64), name not in AT_THE_MODELS_PRECISION)


@pytest.mark.parametrize(("method", "core"), STRATEGIES)
@pytest.mark.exhaustive(but="(fast|auto)-optimal")
def test_strategy(method, core):
    """At a size that takes the blocked and sketched routes."""
    assert_portable(
        lambda A: jaxcur.cur(A, 120, KEY, method=method, core=core, n_cols=124), (9000, 7000)
    )


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("method", ["fast", "auto"])
def test_the_program_does_not_grow_with_the_rank_or_the_batch(method, platform):
    def lines(batch, rank):
        run = functools.partial(jaxcur.cur, rank=rank, method=method)
        text = exported_text(run, batch, 16384, 16384, platforms=[platform])
        # An SVD or an eigh is slow to compile, and cuSOLVER's LU would loop over the batch.
        assert not re.search("svd|eigh|syev|getrf|geqrf", " ".join(re.findall(r"@\w+", text)), re.I)
        return text.count("stablehlo.")

    assert lines(64, 1024) <= 1.05 * lines(2, 128)
