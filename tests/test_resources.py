"""Memory, sharding and deadlock: what the compiled programs do, apart from their answers."""

import jax
import numpy as np
import pytest
from reference import run_python, temporary_bytes

import jaxcur

FUNCTIONS = {
    "fast": lambda A: jaxcur.cur(A, 20, method="fast"),
    "skeleton": lambda A: jaxcur.cur(A, 20, method="fast", core="skeleton"),
    "sketched": lambda A: jaxcur.cur(A, 20, method="fast", core="sketched"),
    "auto loss": lambda A: jaxcur.cur_loss(A, 20),
    "best": lambda A: jaxcur.cur(A, 20, method="best"),
    "norm": lambda A: jaxcur.cur(A, 20, jax.random.key(0), method="norm"),
    "rpqr": lambda A: jaxcur.cur(A, 20, jax.random.key(0), method="rpqr"),
    "two_stage": lambda A: jaxcur.cur(A, 20, jax.random.key(0), method="two_stage"),
    "select_rows": lambda A: jaxcur.select_rows(A, 20),
}


def temporary_share(function, shape, dtype):
    A = jax.ShapeDtypeStruct(shape, dtype)
    return temporary_bytes(function, A) / A.size / A.dtype.itemsize


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_copy_of_the_matrix(name):
    assert temporary_share(FUNCTIONS[name], (9001, 7001), np.float32) < 0.1


@pytest.mark.parametrize("shape", [(9001, 7001), (3, 7001, 9001)])
def test_no_copy_in_double_precision_or_in_a_batch(x64, shape):
    assert temporary_share(FUNCTIONS["auto loss"], shape, np.float64) < 0.1


def test_a_matrix_sharded_by_rows_is_never_gathered():
    run_python(
        r"""
        import math, re
        import jax, numpy as np, jaxcur
        from jax.sharding import AxisType, NamedSharding, PartitionSpec

        m, n, k = 4004, 3000, 20
        rng = np.random.default_rng(0)
        A = rng.normal(size=(m, k)) @ rng.normal(size=(k, n)) + rng.normal(size=(m, n))
        A = A.astype("f4")
        cases = [(AxisType.Auto, "fast", "skeleton"), (AxisType.Auto, "auto", "optimal"),
                 (AxisType.Explicit, "fast", "optimal")]
        for axis_type, method, core in cases:
            mesh = jax.make_mesh((4,), ("rows",), axis_types=(axis_type,))
            sharded = jax.device_put(A, NamedSharding(mesh, PartitionSpec("rows")))

            @jax.jit
            def run(A):
                d = jaxcur.cur(A, k, method=method, core=core)
                return d, jaxcur.reconstruction_loss(A, d)

            compiled = run.lower(sharded).compile()
            pattern = r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)\S*\("
            sizes = [
                math.prod(map(int, dims.split(",")))
                for result in re.findall(pattern, compiled.as_text())
                for dims in re.findall(r"\[([\d,]+)\]", result)
            ]
            assert 0 < max(sizes) <= 5 * (m + n) * k, max(sizes)
            assert compiled.memory_analysis().temp_size_in_bytes < A.nbytes / 4

            d, loss = compiled(sharded)
            np.testing.assert_array_equal(d.C, A[:, np.asarray(d.cols)])
            truth = np.linalg.norm(A - d.C @ d.U @ d.R) ** 2 / np.linalg.norm(A) ** 2
            np.testing.assert_allclose(loss, truth, rtol=1e-2)
            np.testing.assert_allclose(loss, run(A)[1], rtol=0.05)
            with jax.set_mesh(mesh):
                gradient = jax.grad(jaxcur.cur_loss)(sharded, k, method="fast")
            assert gradient.sharding.shard_shape((m, n)) == (m // 4, n)
        """,
        XLA_FLAGS="--xla_force_host_platform_device_count=4",
        JAX_PLATFORMS="cpu",
    )


def test_gathered_and_multiplied_sketches_are_the_same():
    source = """
        import jax, numpy as np, jaxcur
        A = np.random.default_rng(0).normal(size=(500, 60)).astype("f4")
        print(jaxcur.cur(A, 20, method="fast").cols)
        """
    flag = "--xla_force_host_platform_device_count="
    assert run_python(source, XLA_FLAGS=flag + "1") == run_python(source, XLA_FLAGS=flag + "2")


def test_large_batches_do_not_deadlock():
    """Two batched LAPACK calls at once hang jax 0.10 on two cores."""
    run_python(
        """
        import jax, numpy as np, jaxcur

        @jax.jit
        @jax.vmap
        def run(A, B):
            options = dict(method="osinsky", core="rank_k", n_cols=16, n_rows=16)
            svds = [jaxcur.sketch.randomized_svd(X, 8, power_steps=0) for X in (A, B)]
            return jaxcur.cur(A, 8, **options).U, svds

        A, B = np.random.default_rng(0).normal(size=(2, 1024, 32, 32)).astype("f4")
        for _ in range(5):
            assert np.isfinite(run(A, B)[0]).all()
        """,
        timeout=200,
    )
