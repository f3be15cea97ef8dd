"""Fixed landmarks, and what a Nyström approximation can solve."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.test_util import check_grads
from reference import decaying, double, error, gaussian, relative_error

import jaxcur
from jaxcur import Status, nystrom

N = 40
X = decaying(N, N, dtype=np.complex64)
K = X @ X.conj().T
LANDMARKS = np.array([5, 0, 17, 30, 9, 22])


def formula(K, landmarks):
    C = double(K)[:, landmarks]
    return C @ np.linalg.pinv(C[landmarks], 1e-10) @ C.conj().T


def smooth(points, length=0.3):
    return jnp.exp(-((points[:, None] - points[None]) ** 2) / (2 * length**2))


def test_solves_and_determinants_at_given_landmarks():
    b = gaussian(N, 2)
    for scale, landmarks in (
        (1, LANDMARKS),
        (1e-30, LANDMARKS),
        (1e30, LANDMARKS[[0, 1, 0, 2, 3, 1]]),
    ):
        d, B = nystrom(scale * K, landmarks=landmarks), scale * formula(K, landmarks)
        shifted = B + 0.01 * scale * np.eye(N)
        assert d.cols.tolist() == d.rows.tolist() == landmarks.tolist()
        assert relative_error(B, double(d.F) @ double(d.F).conj().T) < 1e-5
        assert relative_error(np.linalg.solve(shifted, b), d.solve(b, 0.01 * scale)) < 1e-5
        assert d.logdet(0.01 * scale) == pytest.approx(np.linalg.slogdet(shifted)[1], rel=1e-5)


def test_bad_arguments_are_named():
    d = nystrom(K, landmarks=LANDMARKS)
    for call, message in [
        (lambda: nystrom(K), "rank must be an integer"),
        (lambda: nystrom(K, 3, landmarks=LANDMARKS), "rank is 3, but there are 6 landmarks"),
        (lambda: nystrom(K, landmarks=LANDMARKS + 10), "landmarks holds an index out of range"),
        (lambda: d.solve(np.ones(N), 0), "shift must be real, finite and positive"),
        (lambda: d.logdet(np.nan), "shift must be"),
        (lambda: d.solve(np.ones(3), 1), "b, of shape"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert np.isnan(jax.jit(d.logdet)(-1.0))


@pytest.mark.exhaustive
def test_close_landmarks_in_any_order_and_a_small_shift():
    G = smooth(jnp.linspace(0, 1, 2000))
    d = nystrom(G, landmarks=np.arange(0, 2000, 25))
    assert error(G, d) < 1e-5
    assert (np.sum(double(d.F) ** 2, 1) < 1.001).all()
    # The condition number is 1e7. As a preconditioner, the solve must stay definite.
    top = np.asarray(d.eigenvectors[:, 0])
    assert top @ d.solve(top, 1e-4) * np.linalg.eigvalsh(double(G))[-1] == pytest.approx(
        1, rel=1e-3
    )


@pytest.mark.exhaustive
def test_the_error_curve_bounds_the_error():
    G = np.asarray(smooth(gaussian(N) * 3))
    for B in K, G:
        d = nystrom(B, landmarks=LANDMARKS)
        exact = np.array([1] + [relative_error(B, formula(B, LANDMARKS[:k])) for k in range(1, 7)])
        ratios = d.error_curve() / exact
        assert ratios.min() > 0.9  # the last error is an estimate
        assert ratios.max() < 1.5


@pytest.mark.exhaustive
def test_batches_transposes_sparse_input_and_files(tmp_path):
    b, shifts = gaussian(N), np.float32([0.1, 1])
    both = nystrom(np.stack([K, 2 * K]), landmarks=np.stack([LANDMARKS, LANDMARKS + 1]))
    second = formula(2 * K, LANDMARKS + 1) + np.eye(N)
    jaxcur.save(tmp_path / "file", both)
    for d, B in (
        (jaxcur.load(tmp_path / "file").trim(), second),
        (both.T, second.T),
        (both.H, second),
    ):
        assert relative_error(np.linalg.solve(B, b), d.solve(b, shifts)[1]) < 1e-5
        assert d.logdet(shifts)[1] == pytest.approx(np.linalg.slogdet(B)[1], rel=1e-4)
    d = nystrom(scipy.sparse.csr_array(K), landmarks=LANDMARKS)
    assert error(formula(K, LANDMARKS), d.H) < 1e-5
    assert relative_error(K[:, LANDMARKS], d.H.C.todense()) < 1e-6
    assert jax.jit(lambda J: nystrom(K, landmarks=J))(-LANDMARKS).status == Status.BAD_LANDMARK


@pytest.mark.parametrize(("dtype", "order"), [(np.float64, 2), (np.complex128, 1)])
@pytest.mark.exhaustive
def test_derivatives_where_eigenvalues_repeat(x64, dtype, order):
    @jax.jit
    def run(X, shift, b):
        d = nystrom(X @ X.conj().T, landmarks=[0, 2, 3])
        return d.solve(b, shift), d.logdet(shift), d.F @ d.F.conj().T

    arguments = np.linalg.qr(gaussian(6, 6, dtype=dtype))[0], 0.3, gaussian(6, dtype=dtype)
    check_grads(run, arguments, order, eps=1e-6)
