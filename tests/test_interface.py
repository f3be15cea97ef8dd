"""The result type, and the errors that bad arguments get."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import gaussian, run_python

import jaxcur
from jaxcur import Status, cur, from_indices
from jaxcur.cores import Optimal, Skeleton, Sketched
from jaxcur.sketch import Trigonometric, embed

A = gaussian(12, 8)


@pytest.mark.parametrize("rank", [10, 0, -1, 2.5, True, None])
@pytest.mark.quick
def test_bad_rank(rank):
    with pytest.raises((TypeError, ValueError), match="rank must be an integer from 1 to 8"):
        cur(A, rank)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jax.jit(cur)(A, 3), "rank must be an integer from 1 to 8, got a traced"),
        (lambda: cur(A[0], 1), r"A must have shape \(\.\.\., m, n\)"),
        (lambda: cur(A[:0], 1), "A must have shape"),
        (lambda: cur([["a"]], 1), "A must be an array of numbers"),
        (lambda: cur(np.broadcast_to(np.int8(1), (2**31, 2)), 1), r"m, n < 2\^31"),
        (lambda: jaxcur.select_columns(np.ma.masked_less(A, 0), 1), "A has masked entries"),
        (lambda: cur(np.eye(3) * 1e100, 1), "outside the range of float32"),
        (lambda: cur(np.eye(3) * 1e-100, 1), "outside the range of float32"),
        (lambda: cur(A, 2, 7), "key must be one JAX PRNG key"),
        (lambda: cur(A, 2, jax.random.split(jax.random.key(0))), "key must be one"),
        (lambda: cur(A, 2, method="quick"), "method must be one of 'fast'"),
        (lambda: cur(A, 2, core=Optimal), "core must be one of 'optimal'"),
        (lambda: cur(A, 2, n_cols=9), "n_cols must be an integer from 1 to 8"),
        (lambda: cur(A, 2, n_rows=13), "n_rows must be an integer from 1 to 12"),
        (lambda: jaxcur.select_rows(A, 13), "count must be an integer from 1 to 12"),
        (lambda: from_indices(A, [0, 12], [0]), "index out of range"),
        (lambda: from_indices(A, [0], [-1]), "index out of range"),
        (lambda: from_indices(A, np.array([2**32]), [0]), "out of range"),
        (lambda: from_indices(A, [0.0], [0]), "rows must hold integer indices"),
        (lambda: from_indices(A, [0], []), "cols must have shape"),
        (lambda: Optimal(ridge=-1.0), "ridge must be a finite real scalar"),
        (lambda: Skeleton(rtol=np.nan), "rtol must be a finite real scalar"),
        (lambda: Sketched(oversample=0), "oversample must be an integer"),
        (lambda: jaxcur.select.Greedy(width=0.5), "width must be"),
        (lambda: jaxcur.leverage_scores(A, 2, axis=2), "axis must be"),
        (lambda: embed(A, 2, None), "key is required"),
        (lambda: embed(A, 2, jax.random.key(0), kind="gaussian"), "kind must be"),
        (lambda: embed(A, 13, jax.random.key(0), kind=Trigonometric()), "size must be"),
        (lambda: jaxcur.reconstruction_loss(A, A), "approx must be a CUR"),
        (lambda: jaxcur.reconstruction_loss(A.T, from_indices(A, [0], [0])), "approx has shape"),
        (lambda: from_indices(A, [0], [0]) @ np.ones(12), r"x, of shape \(12,\)"),
        (lambda: from_indices(A, [0], [0]).core_matrix("low"), "precision must be one of"),
    ],
)
@pytest.mark.quick
def test_errors_name_the_argument(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_bad_traced_values_give_a_status():
    fit = jax.jit(lambda rows, ridge: from_indices(A, rows, [0], core=Optimal(ridge)))
    for row, ridge, status in [(12, 1.0, Status.BAD_INDEX), (0, -1.0, Status.BAD_SETTING)]:
        d = fit(jnp.array([row]), ridge)
        assert d.info.status == status
        assert np.isnan(d.to_dense()).all()
        assert status.name in repr(d)


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.exhaustive(but="1")
def test_products_and_transpose(batch):
    d = from_indices(gaussian(*batch, 12, 8, dtype=np.complex64), [0, 1, 2], [3, 4])
    dense = np.asarray(d.to_dense())
    for convert in (np.asarray, jnp.asarray):
        for x in (gaussian(8), gaussian(8, 5)):
            np.testing.assert_allclose(d @ convert(x), dense @ x, atol=1e-5)
        for x in (gaussian(12), gaussian(5, 12)):
            np.testing.assert_allclose(convert(x) @ d, x @ dense, atol=1e-5)
    np.testing.assert_allclose(d.T.to_dense(), dense.mT, atol=1e-5)
    np.testing.assert_allclose(d.T.U, d.U.mT, atol=1e-5)
    np.testing.assert_array_equal(d.T.cols, d.rows)


def test_repr():
    d = from_indices(np.diag([4.0, 3.0]), [0], [0])
    assert repr(d).splitlines() == [
        "CUR of 2 x 2 float32: 1 column, 1 row",
        "  error  0.6 (exact)",
        "  rank   1",
        "  cols   [0]",
        "  rows   [0]",
    ]
    assert "batch (2,)" in repr(from_indices(np.stack([A, 2 * A]), [0], [0]))
    assert repr(jax.eval_shape(lambda: d)) == repr(d).splitlines()[0]
    assert "C=None" in repr(jax.tree.map(lambda _: None, d))


def test_host_arrays_of_any_layout():
    expected = from_indices(A, [0], [0]).to_dense()
    frozen = A.copy()
    frozen.flags.writeable = False
    for given in (A.tolist(), np.asfortranarray(A), frozen, A.astype(">f4"), A.astype(float)):
        np.testing.assert_array_equal(from_indices(given, [0], [0]).to_dense(), expected)


def test_large_integers_do_not_wrap():
    assert from_indices(np.array([[2**40, 1]]), [0], [0]).C[0, 0] == 2.0**40


def test_import_changes_no_setting_and_loads_no_extra():
    run_python(
        """
        import sys, jax
        before = dict(jax.config.values)
        import jaxcur
        assert before.items() <= jax.config.values.items()
        assert not {"optax", "matplotlib", "sklearn", "pandas", "scipy.sparse"} & set(sys.modules)

        sys.modules.update(dict.fromkeys(["matplotlib", "sklearn", "flax"]))
        for module, name in (jaxcur, "plot"), (jaxcur, "sklearn"), (jaxcur.nn, "nnx"):
            try:
                getattr(module, name)
            except ImportError as error:
                assert "pip install" in str(error)
            else:
                raise AssertionError(name)
        """
    )
