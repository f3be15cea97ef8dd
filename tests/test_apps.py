"""The guarantee of each companion method, against NumPy and SciPy in double precision."""

import itertools

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.sparse
from reference import decaying, double, gaussian, low_rank, relative_error, with_spectrum
from scipy.sparse.linalg import aslinearoperator
from sklearn.cluster import SpectralClustering
from sklearn.datasets import make_moons
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import kneighbors_graph
from sklearn.svm import SVC, SVR

from jaxcur import Status, apps

KEY = jax.random.key(0)
X = decaying(200, 60) + 3
CENTRED = double(X) - double(X).mean(0)
EMPTY = apps.PCASketch.init(X.shape, 2)
U, S, VH = np.linalg.svd(CENTRED, full_matrices=False)


def squared_norm(M):
    return np.linalg.norm(M) ** 2


def basis(M):
    return scipy.linalg.orth(double(M), 1e-6)


@pytest.mark.parametrize("method", ["principal", "bss"])
@pytest.mark.exhaustive(but="principal")
def test_the_encoder_is_the_best_within_its_features(method):
    found = apps.sparse_encoder(X, 3, 12, method=method)
    used = np.flatnonzero(np.asarray(found.encoder).any(1))
    assert len(used) <= 12
    best = squared_norm(S) - squared_norm(np.linalg.svd(basis(CENTRED[:, used]).T @ CENTRED)[1][:3])
    lost = squared_norm(CENTRED - double(found.transform(X)) @ found.decoder)
    np.testing.assert_allclose([lost, found.loss * squared_norm(S)], best, rtol=1e-3)
    assert lost <= (1.25 if method == "principal" else 1 + 1 / (1 - 0.5) ** 2) * squared_norm(S[3:])


@pytest.mark.exhaustive
def test_each_iterative_component_has_few_features_and_adds_to_the_last():
    found = apps.sparse_encoder(X, 3, 8, iterative=True)
    assert ((found.encoder != 0).sum(0) <= 8).all()
    codes = CENTRED @ found.encoder
    for k in 1, 2, 3:
        assert squared_norm(S) - squared_norm(
            basis(codes[:, :k]).T @ CENTRED
        ) <= 1.25 * squared_norm(S[k:])
    np.testing.assert_allclose(
        squared_norm(CENTRED - codes @ found.decoder) / squared_norm(S), found.loss, 1e-3
    )


def test_landmarks_report_the_variance_that_they_capture():
    found = apps.landmark_features(X, 8)
    truth = [squared_norm(basis(CENTRED[:, found.indices[:k]]).T @ CENTRED) for k in range(1, 9)]
    np.testing.assert_allclose(found.variance, np.array(truth) / squared_norm(S), rtol=1e-4)
    assert 1 - found.variance[-1] <= 2 * squared_norm(S[8:]) / squared_norm(S)


@pytest.mark.parametrize("method", ["principal", "bss", "leverage"])
@pytest.mark.exhaustive(but="principal")
def test_eigenfeature_regression_is_near_principal_component_regression(method):
    y = U[:, :3] @ [1, -2, 1.5] + 0.01 * gaussian(200) + 5
    model = apps.eigenfeature_regression(X, y, 3, 30, KEY, method=method)
    assert (model.coef != 0).sum() <= 30
    level = y - y.mean()
    exact = np.linalg.norm(level - U[:, :3] @ (U[:, :3].T @ level))
    residual = np.linalg.norm(double(X) @ model.coef + model.intercept - y)
    # The paper's bound allows over twice the norm of y, so this asks for a tenth of that.
    assert residual <= exact + 0.2 * np.linalg.norm(level)


def partition_cost(points, labels):
    return sum(squared_norm(points[labels == c] - points[labels == c].mean(0)) for c in set(labels))


def best_partition(points):
    splits = (np.array((0, *rest)) for rest in itertools.product((0, 1), repeat=len(points) - 1))
    return min(splits, key=lambda labels: partition_cost(double(points), labels))


@pytest.mark.parametrize(
    ("method", "size"), [("svd", 2), ("sign", 30), ("leverage", 30), ("bss", 8)]
)
@pytest.mark.exhaustive(but="svd")
def test_the_best_partition_after_reduction_is_within_twice_the_optimum(method, size):
    points = gaussian(10, 300) * np.where(np.arange(300) < 5, 1, 0.1).astype("f4")
    points[:4, 7] += 12
    reduced = apps.reduce_for_kmeans(points, 2, size, KEY, method=method)
    np.testing.assert_allclose(reduced.data, points @ reduced.projection, atol=1e-4)
    least = partition_cost(points, best_partition(points))
    assert partition_cost(points, np.arange(10) % 2) > 4 * least
    assert partition_cost(points, best_partition(reduced.data)) <= 2 * least
    if method == "bss":
        V = np.linalg.svd(double(points))[2][:2]
        assert np.linalg.svd(V @ reduced.projection)[1][-1] >= 1 - (2 / size) ** 0.5
        assert reduced.projection.max() <= 1 + (300 / size) ** 0.5


@pytest.mark.quick
def test_kmeans_finds_the_optimum_of_a_small_problem():
    points = gaussian(10, 2) + 1e4
    found = apps.kmeans(points, 2)
    np.testing.assert_allclose(
        found.cost, partition_cost(double(points), best_partition(points)), 1e-3
    )


@pytest.mark.parametrize("m", [600, 6000])
def test_a_coreset_meets_its_bound_in_a_constrained_regression(m):
    A = gaussian(m, 5) * np.float32([1, 1e-4, 1e4, 1, 1])
    A[5:, 4] = 0  # uniform sampling would miss this column
    b = A @ (gaussian(5, 2) / abs(A).max(0)[:, None]) + 0.1 * gaussian(m, 2)
    found = apps.regression_coreset(A, b, 63)
    Y, root = basis(np.c_[A / abs(A).max(0), b]), np.sqrt(double(found.weights))[:, None]
    values = np.linalg.svd(root * Y[found.indices])[1] ** 2
    np.testing.assert_allclose(found.bound, values[0] / values[-1], rtol=1e-3)
    assert found.bound <= ((1 + 1 / 3) / (1 - 1 / 3)) ** 2
    for y in double(b).T:
        x, _ = scipy.optimize.nnls(root * A[found.indices], root[:, 0] * y[found.indices])
        assert squared_norm(A @ x - y) <= found.bound * scipy.optimize.nnls(double(A), y)[1] ** 2


def test_a_coreset_ignores_empty_columns_and_the_scale_of_the_others():
    X = gaussian(6000, 5)
    A, b = np.c_[X[:, :3] * np.float32([1e-35, 1, 1e30]), 0 * X[:, :2]], X[:, 3:]
    found = apps.regression_coreset(A, b, 63)
    values = np.linalg.svd(np.sqrt(double(found.weights))[:, None] * basis(X)[found.indices])[1]
    np.testing.assert_allclose(found.bound, (values[0] / values[-1]) ** 2, rtol=1e-3)
    np.testing.assert_allclose((values**2).mean(), 1, rtol=1e-3)
    assert apps.regression_coreset(0 * A, 0 * b, 63).bound == 1


@pytest.mark.parametrize(
    ("given", "dtype"), [(np.asarray, np.float32), (scipy.sparse.csr_array, np.complex64)]
)
def test_truncated_lstsq_matches_the_truncated_svd(given, dtype):
    A, b = decaying(200, 150, dtype=dtype), gaussian(200, dtype=dtype)
    u, s, vh = np.linalg.svd(double(A))
    exact = vh[:8].conj().T @ (u[:, :8].conj().T @ b / s[:8])
    assert relative_error(exact, apps.truncated_lstsq(given(A), b, 8)) < 1e-3


@pytest.mark.exhaustive
def test_truncated_lstsq_converges_on_a_flat_spectrum():
    A, b = gaussian(200, 150), gaussian(200)
    u, s, vh = np.linalg.svd(double(A))
    exact = vh[:8].T @ (u[:, :8].T @ b / s[:8])
    assert relative_error(exact, apps.truncated_lstsq(A, b, 8)) < 3e-3
    assert relative_error(exact, apps.truncated_lstsq(aslinearoperator(A), b, 8)) < 3e-3
    with pytest.raises(ValueError, match="most_steps"):
        apps.truncated_lstsq(A, b, 8, most_steps=2)


def test_truncated_lstsq_beyond_the_rank_is_the_pseudoinverse():
    A, b = low_rank(200, 150, 3), gaussian(200)
    assert relative_error(np.linalg.pinv(double(A), 1e-5) @ b, apps.truncated_lstsq(A, b, 8)) < 1e-4


@pytest.mark.parametrize(("size", "tolerance"), [(None, 1e-4), (1000, (2 * 9 / 1000) ** 0.5)])
@pytest.mark.quick
def test_cca_matches_the_principal_angles(size, tolerance):
    shared = gaussian(8000, 3)
    A = np.c_[shared + gaussian(8000, 3, seed=1) * [0.1, 1, 3], gaussian(8000, 2)] + 100
    B = np.c_[shared, gaussian(8000, 1)] @ gaussian(4, 4) * 1e-3
    found, (A, B) = apps.cca(A, B, size=size), (M - M.mean(0) for M in (double(A), double(B)))
    exact = np.linalg.svd(basis(A).T @ basis(B))[1]
    np.testing.assert_allclose(found.correlations, exact, atol=tolerance)
    a, b = A @ found.a_weights, B @ found.b_weights
    np.testing.assert_allclose(
        [a.T @ a, b.T @ b, a.T @ b], [np.eye(4), np.eye(4), np.diag(exact)], atol=2 * tolerance
    )


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.exhaustive(but="False")
def test_spectral_clustering_matches_exact_eigenvectors(dense):
    points, _ = make_moons(400, noise=0.08, random_state=0)
    W = kneighbors_graph(points, 10)
    W = (W + W.T).toarray()
    found = apps.spectral_clustering(W if dense else scipy.sparse.csr_array(W), 2)
    peer = SpectralClustering(2, affinity="precomputed", random_state=0).fit(W)
    assert adjusted_rand_score(peer.labels_, found.labels) > 0.9
    Y = np.linalg.eigh(W / np.sqrt(np.outer(W.sum(0), W.sum(0))))[1][:, -2:]
    Y /= np.linalg.norm(Y, axis=1, keepdims=True)
    assert relative_error(Y @ Y.T, found.points @ found.points.T) < 0.05


def test_as_many_clusters_as_nodes_separates_a_bipartite_graph():
    assert sorted(apps.spectral_clustering(1 - np.eye(2), 2).labels.tolist()) == [0, 1]


@pytest.mark.exhaustive
def test_the_margin_and_the_ball_keep_within_the_certificate():
    points = double(low_rank(60, 3000, 5)) / 50
    projection = apps.svm_projection(3000, 500, KEY)
    image, e = double(projection.transform(points)), float(projection.distortion(points, 5))
    V = basis(points.T).T
    exact = np.linalg.norm(np.eye(5) - (moved := double(projection.transform(V))) @ moved.T, 2)
    np.testing.assert_allclose(e, exact, rtol=1e-3)
    assert e < 0.3
    assert projection.distortion(points, 4) == np.inf
    score = points @ points[0]
    for model, y in (SVC(kernel="linear", C=1e4), score > 0), (SVR(kernel="linear", C=1e4), score):
        before, after = (1 / squared_norm(model.fit(data, y).coef_) for data in (points, image))
        assert after >= (1 - e / (1 - e)) * before
    before, after = (np.linalg.norm(P - P.mean(0), axis=1).max() ** 2 for P in (points, image))
    assert after <= (1 + e) * before


@pytest.mark.exhaustive
def test_sketched_pca_does_not_depend_on_how_the_data_arrive():
    A = with_spectrum(3000, 40, 1 / np.arange(1, 41)) + 1
    empty = apps.PCASketch.init(A.shape, 4)
    whole = empty.update(A, 0)
    rows, cols = np.array([5, 5, 2999]), np.array([0, 0, 7])
    pieces = empty.update(A[1500:], 1500).add_entries(rows, cols, [2.0, 3.0, -1.0])
    pieces = pieces.merge(empty.update(A[:1500], 0)).add_entries(rows[1:], cols[1:], [-5.0, 1.0])
    np.testing.assert_allclose(pieces.sketch, whole.sketch, atol=1e-4)
    V, centred = double(pieces.finalize().components), double(A) - double(A).mean(0)
    assert squared_norm(centred - centred @ V.T @ V) <= 1.03 * squared_norm(
        np.linalg.svd(centred)[1][4:]
    )
    skipped = jax.jit(lambda state: state.update(A * np.nan, 0))(whole)
    assert skipped.refused == 1
    np.testing.assert_array_equal(skipped.sketch, whole.sketch)


@pytest.mark.parametrize(("entry", "last_start"), [(np.nan, 150), (np.inf, 150), (0, 151)])
def test_a_block_refused_under_scan_shows_in_the_components(entry, last_start):
    blocks = X.reshape(4, 50, 60).copy()
    blocks[1, 0, 0] = entry
    state, found = sketch_under_scan(blocks, np.array([0, 50, 100, last_start]))
    assert found.status == Status.BLOCK_REFUSED
    assert np.isnan(found.mean).all()
    with pytest.raises(ValueError, match="refused"):
        EMPTY.merge(state).finalize()
    accepted = blocks[[0, 2, 3] if last_start == 150 else [0, 1, 2]]
    mean = accepted.sum((0, 1)) / len(X)
    np.testing.assert_allclose(state.finalize(partial=True).mean, mean, atol=1e-4)


@jax.jit
def sketch_under_scan(blocks, starts):
    state = jax.lax.scan(lambda state, x: (state.update(*x), None), EMPTY, (blocks, starts))[0]
    return state, state.finalize()


def aligned_buffer(shape):
    """JAX uses a NumPy array in place on a CPU if it is aligned to 64 bytes."""
    raw = np.zeros(np.prod(shape) + 16, np.float32)
    return raw[-raw.ctypes.data % 64 // 4 :][: np.prod(shape)].reshape(shape)


def test_a_loader_may_reuse_its_buffer():
    buffer = aligned_buffer((50, 60))

    def sketch():
        state = EMPTY
        for start in range(0, 200, 50):
            buffer[:] = X[start : start + 50]
            state = state.update(buffer, start)
        return state

    for state in sketch(), jax.jit(sketch)():
        np.testing.assert_array_equal(state.sketch, X)
    points = aligned_buffer((10, 2))
    points[:] = gaussian(10, 2)
    found = apps.kmeans(points, 2)
    points[:] = 0
    np.testing.assert_array_equal(found.points, gaussian(10, 2))


def array_arguments():
    """For each array argument, a function of it alone, and its shape."""
    encoder = apps.Encoder(0, X[:60, :3], X[:3], X[0], 0.0)
    online = apps.OnlinePCA.init(60, 1, 1, norm=1e12)
    return {
        "block": (lambda x: EMPTY.update(x, 0).sketch, (50, 60)),
        "values": (lambda x: EMPTY.add_entries([5, 5, 9], [0, 0, 7], x).sketch, (3,)),
        "online": (lambda x: online.update(x)[0].residual_gram, (60,)),
        "transform": (encoder.transform, (50, 60)),
        "kmeans": (lambda x: apps.kmeans(x, 2).centres, (10, 2)),
        "b": (lambda x: apps.truncated_lstsq(decaying(200, 150), x, 8), (200,)),
        "y": (lambda x: apps.eigenfeature_regression(X, x, 3, 30, KEY).coef, (200,)),
        "A": (lambda x: apps.cca(x, X[:, :2]).a_weights, (200, 2)),
        "B": (lambda x: apps.cca(X[:, :2], x).b_weights, (200, 2)),
    }


@pytest.mark.parametrize("name", array_arguments())
def test_large_integers_keep_their_value_and_masks_are_refused(name):
    call, shape = array_arguments()[name]
    large = (1e10 * double(gaussian(*shape))).astype(np.int64)
    np.testing.assert_array_equal(call(large), call(large.astype(np.float32)))
    with pytest.raises(ValueError, match="masked"):
        call(np.ma.masked_equal(large, large.max()))


def test_online_pca_is_within_the_additive_bound():
    data = np.concatenate([low_rank(200, 80, 1, seed) for seed in range(2)]) + 0.1 * gaussian(
        400, 80
    )
    start = apps.OnlinePCA.init(80, 2, 0.5, norm=np.linalg.norm(data))
    state, Y = jax.lax.scan(apps.OnlinePCA.update, start, data)
    used = double(state.basis[: state.used])
    np.testing.assert_allclose(used @ used.T, np.eye(len(used)), atol=1e-5)
    assert len(used) <= 4
    residuals = data - double(Y) @ state.basis
    assert np.linalg.norm(residuals, 2) ** 2 <= 2 * squared_norm(data) / 64
    assert squared_norm(residuals) <= squared_norm(
        np.linalg.svd(double(data))[1][2:]
    ) + 0.1 * squared_norm(data)
    np.testing.assert_array_equal(start.update(data[0])[1], Y[0])


NAN = np.where(np.eye(200, 60) > 0, np.nan, X).astype(np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: apps.sparse_encoder(NAN, 3, 12), "not finite"),
        (lambda: apps.sparse_encoder(X, 3, 2), "count must be an integer from 3 to 60"),
        (lambda: apps.landmark_features(NAN, 8), "not finite"),
        (lambda: apps.landmark_features(scipy.sparse.csr_array(X), 8), "center=False"),
        (lambda: apps.eigenfeature_regression(X, NAN[:, 0], 3, 30, KEY), "second array"),
        (lambda: apps.reduce_for_kmeans(X, 2, 5, method="sign"), "key is required"),
        (
            lambda: apps.reduce_for_kmeans(
                np.full((10, 300), np.nan, "f4"), 2, 30, KEY, method="sign"
            ),
            "not finite",
        ),
        (lambda: apps.regression_coreset(X, X[:, 0], 61), "size must be an integer from 62"),
        (lambda: apps.regression_coreset(X, X[0], 100), "b, of shape"),
        (lambda: apps.truncated_lstsq(X, X[:, 0], 61), "rank must be an integer from 1 to 60"),
        (lambda: apps.cca(X[:, :2], NAN[:, :2]), "second array"),
        (lambda: apps.spectral_clustering(X, 2), "square"),
        (lambda: apps.spectral_clustering(np.tri(400), 2), "symmetric"),
        (lambda: apps.spectral_clustering(np.ones((400, 400)) * np.nan, 2), "not finite"),
        (lambda: apps.svm_projection(5, 3, KEY).transform(X), "5 columns"),
        (lambda: apps.PCASketch.init((9, 60), 1).update(X[:5], 7), "out of range"),
        (lambda: EMPTY.update(X[:50], np.int64(2**32)), "out of range"),
        (lambda: EMPTY.add_entries([0], [0], [1j]), "pass that dtype"),
        (lambda: apps.OnlinePCA.init(60, 1, 1, norm=0).update(X[0]), "outgrown"),
        (lambda: apps.OnlinePCA.init(60, 1, 1, norm=1).update(NAN[0]), "not finite"),
    ],
)
def test_bad_input_raises_an_error_that_names_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_in_a_jitted_batch_only_the_bad_member_fails():
    found = jax.jit(lambda X: apps.landmark_features(X, 8, method="fast"))(np.stack([X, NAN]))
    assert found.status.tolist() == [Status.OK, Status.NOT_FINITE]
    assert np.isfinite(found.variance).all(1).tolist() == [True, False]
