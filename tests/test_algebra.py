"""Linear algebra on results, against NumPy on the formed matrix."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from jax.test_util import check_grads
from reference import (
    column_error,
    decaying,
    double,
    error,
    gaussian,
    low_rank,
    optimal_cur,
    relative_error,
    temporary_bytes,
    with_spectrum,
)

import jaxcur
from jaxcur import Factors

M, N, K = 30, 20, 6
A = decaying(M, N, dtype=np.complex64)


def random_factors(*batch, dtype=np.complex64, seed=0):
    shapes = (M, K), (K, K), (K, N)
    return Factors(*(jnp.asarray(gaussian(*batch, *s, seed=seed, dtype=dtype)) for s in shapes))


def formed(d):
    return functools.reduce(np.matmul, map(double, jax.tree.leaves(d.factors)))


def repeated_factors():
    left, core, right = jax.tree.leaves(random_factors())
    return Factors(left[:, np.arange(K) % 2], core, right)


def scaled_factors(*scales):
    parts = jax.tree.leaves(random_factors())
    return Factors(*(X * np.float32(scale) for X, scale in zip(parts, scales, strict=True)))


RESULTS = {
    "factors": random_factors,
    "dependent": repeated_factors,
    "huge": lambda: scaled_factors(1e25, 1e-20, 1e25),
    "tiny": lambda: scaled_factors(1e-25, 1e20, 1e-25),
    "cur": lambda: jaxcur.from_indices(A, np.arange(K), np.arange(K)),
    "low rank": lambda: jaxcur.cur(low_rank(M, N, 3), K),
    "skeleton": lambda: jaxcur.cur(A, K, core="skeleton"),
    "sparse": lambda: jaxcur.cur(scipy.sparse.csr_array(A), K, method="fast"),
    "columns": lambda: jaxcur.interpolative(A, K, method="fast"),
    "rows": lambda: jaxcur.interpolative(A, K, axis=0, method="fast"),
    "both": lambda: jaxcur.interpolative(A, K, axis=None, method="fast"),
    "wide sum": lambda: sum(random_factors(seed=seed) for seed in range(6)),
}


@pytest.mark.parametrize("name", RESULTS)
@pytest.mark.exhaustive(but="factors|dependent|huge|tiny|cur")
def test_the_algebra_is_that_of_the_formed_matrix(name):
    d = RESULTS[name]()
    B, b = formed(d), gaussian(M, 2)
    U0, s0, Vh0 = np.linalg.svd(B, full_matrices=False)
    U, s, Vh = map(double, d.svd())
    np.testing.assert_allclose(s, s0[: len(s)], atol=2e-6 * s0[0])
    assert relative_error(B, (U * s) @ Vh) < 2e-6
    for Q in U.T, Vh:
        np.testing.assert_allclose(Q @ Q.conj().T, np.eye(len(s)), atol=3e-6)
    assert relative_error((U0[:, :2] * s0[:2]) @ Vh0[:2], formed(d.truncate(2))) < 1e-5
    assert relative_error(np.linalg.pinv(B, 1e-5) @ b, d.lstsq(b)) < 1e-4
    for ord in "fro", 2, "nuc":
        assert d.norm(ord) / np.linalg.norm(B, ord) == pytest.approx(1, rel=1e-5)
    i, j = np.array([[0], [-1], [7]]), np.array([3, -2])
    assert relative_error(B[i, j], d.entries(i, j)) < 1e-5
    assert relative_error(B.conj().T, formed(d.H)) < 1e-6
    assert type(d.H) is type(d)
    assert (d.dtype, d.shape) == (d.to_dense().dtype, (M, N))
    tails = np.sqrt(np.cumsum(np.append(s0, 0)[::-1] ** 2)[::-1]) / np.linalg.norm(s0)
    np.testing.assert_allclose(d.factors.error_curve(), tails[: len(s) + 1], atol=2e-6)


def test_arithmetic_stays_factored():
    d, e, batch = random_factors(), random_factors(dtype=np.float32), random_factors(2)
    B, E, weights = formed(d), formed(e), np.float32([2, 3]).reshape(2, 1, 1)
    for found, expected in [
        (2 * d - e / 4, 2 * B - E / 4),
        (np.float32(3) * -e * 1j, -3j * E),
        (jnp.float32(3) * d + batch, 3 * B + formed(batch)),
        (weights * d, weights * B),
        (sum([d, e]), B + E),
        (d.H @ e, B.conj().T @ E),
    ]:
        assert isinstance(found, Factors)
        assert relative_error(expected, formed(found)) < 1e-6
        assert found.shape == expected.shape


def test_a_small_difference_and_a_zero_matrix():
    d, e = random_factors(), random_factors(seed=1)
    expected = 1e-4 * np.linalg.norm(formed(e))
    assert ((d + 1e-4 * e) - d).norm() == pytest.approx(expected, rel=1e-2)
    zero = 0 * d
    assert zero.norm() == 0
    assert not zero.lstsq(gaussian(M, 2)).any()
    broken = Factors(d.left.at[0, 0].set(np.nan), d.core, d.right)
    assert np.isnan([broken.norm(), broken.norm(2)]).all()


@pytest.mark.parametrize("method", ["fast", "auto", "best", "qdeim"])
@pytest.mark.exhaustive(but="fast")
def test_a_sum_goes_back_into_cur(method):
    d, e = random_factors(), random_factors(seed=1)
    for total, rank in (d + 0.1 * e, K), (1e-25 * (d - 3 * d), K):
        B, again = formed(total), jaxcur.cur(total, rank, method=method)
        assert relative_error(B[:, again.cols], again.C) < 1e-6
        assert error(optimal_cur(B, again.rows, again.cols), again) < 1e-5
        assert again.info.rel_error == pytest.approx(error(B, again), abs=1e-5)


def test_the_error_curve_is_that_of_the_leading_indices():
    rows, cols = np.arange(K), np.arange(K)
    curve = jaxcur.from_indices(A, rows, cols).error_curve()
    expected = [relative_error(A, optimal_cur(A, rows[:k], cols[:k])) for k in range(K + 1)]
    np.testing.assert_allclose(curve, expected, rtol=1e-4)


@pytest.mark.exhaustive
def test_error_curves_of_other_results():
    steep = with_spectrum(M, N, 0.3 ** np.arange(N))
    for B in A, 1e-25 * steep:
        for given in B, scipy.sparse.csr_array(B):
            d = jaxcur.cur(given, K, n_rows=8)
            expected = [relative_error(B, optimal_cur(B, d.rows[:k], d.cols[:k])) for k in range(9)]
            np.testing.assert_allclose(d.error_curve(), expected, rtol=1e-2)
        for axis in 0, 1, None:
            d = jaxcur.interpolative(B, K, axis=axis)
            X = B.T if axis == 0 else B
            expected = [1] + [column_error(X, d.indices[:k]) for k in range(1, K + 1)]
            np.testing.assert_allclose(d.error_curve(), expected, rtol=1e-2)
    both = jaxcur.cur(np.stack([A, 2 * A]), K).error_curve()
    np.testing.assert_allclose(both, 2 * [jaxcur.cur(A, K).error_curve()], rtol=1e-4)


@pytest.mark.exhaustive
def test_batches_and_traces():
    batch, b = random_factors(2), gaussian(M)

    def everything(d):
        parts = d.svd()[1], d.truncate(2).to_dense(), d.lstsq(b), d.entries([1, 2], 3), d.norm()
        return *parts, d.error_curve()

    second = everything(jax.tree.map(lambda X: X[1], batch))
    for found in everything(batch), jax.jit(jax.vmap(everything))(batch):
        for x, expected in zip(found, second, strict=True):
            assert relative_error(expected, x[1]) < 1e-4
    assert np.isnan(jax.jit(lambda i: batch.entries(i, 0))(np.array([M, -M - 1]))).all()
    assert np.isnan(jax.jit(lambda rtol: batch.lstsq(b, rtol))(-1.0)).all()


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.exhaustive
def test_derivatives_match_finite_differences(x64, dtype, order):
    """At first order, singular values repeat within the kept ones."""
    left, right = (np.linalg.qr(gaussian(size, 4, dtype=dtype))[0] for size in (9, 7))
    core = np.diag([2, 2 if order == 1 else 3, 1, 0.5]).astype(dtype)

    @jax.jit
    def everything(d):
        return d.truncate(2).to_dense(), d.lstsq(np.arange(9.0)), d.norm(), d.entries([0, 3], 1)

    check_grads(everything, (Factors(left, core, right.T),), order, modes=["rev"], eps=1e-6)


@pytest.mark.exhaustive
def test_derivatives_hold_where_the_terms_of_a_sum_coincide(x64):
    d = random_factors(dtype=np.float64)

    @jax.jit
    def of_sum(e):
        again = jaxcur.from_indices(d + e, np.arange(3), np.arange(3))
        return (d + e).truncate(3).to_dense(), (d + e).norm(), again.to_dense()

    check_grads(of_sum, (d,), 1, eps=1e-7, atol=1e-4, rtol=1e-4)


def test_scipy_solves_with_a_result():
    d, b = random_factors(), gaussian(M)
    x = scipy.sparse.linalg.lsqr(d.to_linear_operator(), b.astype(complex), atol=1e-12, btol=0)[0]
    assert relative_error(np.linalg.pinv(formed(d), 1e-9) @ b, x) < 1e-6


@pytest.mark.exhaustive
def test_lineax_solves_and_differentiates_with_a_result():
    import lineax

    d, b = random_factors(dtype=np.float32) / 30, gaussian(N)

    def solved(weight):
        operator = (weight * d.T @ d).to_lineax()
        operator += lineax.IdentityLinearOperator(operator.in_structure())
        return lineax.linear_solve(operator, b, lineax.GMRES(1e-5, 1e-5)).value @ b

    G = formed(d).T @ formed(d)
    x = np.linalg.solve(G + np.eye(N), b)
    found = jax.jit(jax.value_and_grad(solved))(1.0)
    np.testing.assert_allclose(found, [x @ b, -x @ G @ x], rtol=1e-3)


@pytest.mark.exhaustive
def test_nothing_is_formed():
    size, k = 20_000, 8
    shapes = (size, k), (k, k), (k, size)
    d = Factors(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))

    def loss(d):
        total = jaxcur.cur(d + d @ d.T, k)
        return total.truncate(3).lstsq(d.left).sum() + total.norm() + total.error_curve().sum()

    assert temporary_bytes(jax.grad(loss), d) < 4 * size * size / 20


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d + d.T, "cannot be added"),
        (lambda d: A - d, "would not stay factored"),
        (lambda d: d + 1, "would not stay factored"),
        (lambda d: d * A, "take a scalar"),
        (lambda d: d * d, "use @"),
        (lambda d: d @ d, "right operand, of shape"),
        (lambda d: d.truncate(0), "rank must be"),
        (lambda d: d.lstsq(np.ones(N)), "b, of shape"),
        (lambda d: d.lstsq(np.ones(M), -1), "rtol must be"),
        (lambda d: d.entries(M, 0), "i holds an index out of range"),
        (lambda d: d.entries(0, np.array([2**32])), "j holds an index out of range"),
        (lambda d: d.entries(0.5, 0), "integer indices"),
        (lambda d: d.norm(1), "ord must be"),
        (lambda d: random_factors(2).to_linear_operator(), "batch"),
        (lambda d: jax.jit(Factors.to_linear_operator)(d), "use to_lineax"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call(random_factors())
