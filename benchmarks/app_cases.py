"""The inputs and contestants of `apps.py`."""

import functools

import numpy as np
import scipy.linalg as sla
import scipy.optimize
import scipy.sparse
from scipy.sparse.linalg import svds
from sklearn import cluster, datasets, decomposition, metrics, neighbors, svm

rng = np.random.default_rng(0)
DIGITS, LABELS = datasets.load_digits(return_X_y=True)


def decaying(m, n, power=1):
    size = min(n, 300)
    right = (
        rng.standard_normal((size, n), "f4") / np.arange(1, size + 1, dtype="f4")[:, None] ** power
    )
    return rng.standard_normal((m, size), "f4") @ right + 0.05 * rng.standard_normal((m, n), "f4")


def faces():
    from skimage.data import lfw_subset

    return lfw_subset().reshape(200, -1).astype("f4"), np.arange(200) < 100


def lost(X, codes):
    """The share of variance that regression on the codes leaves."""
    X, Q = X - X.mean(0), sla.orth(np.asarray(codes, float) - np.mean(codes, 0))
    return 1 - np.linalg.norm(Q.T @ X) ** 2 / np.linalg.norm(X.astype(float)) ** 2


def apps():
    import jaxcur

    return jaxcur.apps


def key():
    import jax

    return jax.random.key(0)


# Each case gives its measure of quality, and contestants whose results that measure takes.


def encoder(large):
    X, k, alpha = (decaying(3000, 1000), 5, 80) if large else (DIGITS.astype("f4"), 5, 90)
    peer = functools.partial(decomposition.SparsePCA, k, alpha=alpha, random_state=0)
    each = max(round(np.count_nonzero(peer().fit(X).components_) / k), 1)
    return (
        f"variance lost, {each} features each",
        lambda H: lost(X, X @ np.asarray(H)),
        {
            "jaxcur iterative": lambda: apps().sparse_encoder(X, k, each, iterative=True).encoder,
            "jaxcur batch": lambda: apps().sparse_encoder(X, k, k * each).encoder,
            "SparsePCA": lambda: peer().fit(X).components_.T,
        },
    )


def landmarks(large):
    from skmatter.feature_selection import CUR

    X, k = (decaying(5000, 2000), 30) if large else (faces()[0], 20)
    return (
        "variance lost",
        lambda codes: lost(X, codes),
        {
            "jaxcur": lambda: X[:, np.asarray(apps().landmark_features(X, k).indices)],
            "skmatter": lambda: X[:, CUR(n_to_select=k).fit(X - X.mean(0)).selected_idx_],
            "PCA": lambda: decomposition.PCA(k).fit_transform(X),
        },
    )


def kmeans(large):
    k = 20 if large else 10
    X = (decaying(20000, 2000, 0.5) if large else DIGITS).astype("f4")

    def partition(points):
        return cluster.KMeans(k, n_init=3, random_state=0).fit(np.asarray(points)).labels_

    def cost(labels):
        return (
            sum(X[labels == c].var(0).sum() * (labels == c).sum() for c in range(k))
            / X.var(0).sum()
            / len(X)
        )

    def reduced(method, size):
        return lambda: partition(apps().reduce_for_kmeans(X, k, size, key(), method=method).data)

    sizes = {"svd": 2 * k} | dict.fromkeys(["sign", "leverage", "bss"], 10 * k if large else 32)
    ours = {f"jaxcur {method}, {size}": reduced(method, size) for method, size in sizes.items()}
    return "share of variance within clusters", cost, ours | {"all features": lambda: partition(X)}


def coreset(large):
    A = rng.standard_t(3, (1_000_000, 30)).astype("f4") if large else datasets.load_diabetes().data
    b = A @ rng.standard_normal(30, "f4") + rng.standard_normal(len(A), "f4") if large else None
    b, size = (b, 1000) if large else (datasets.load_diabetes().target - 152, 100)

    def solved(rows, weights):
        root = np.sqrt(np.asarray(weights))
        return scipy.optimize.nnls(A[np.asarray(rows)] * root[:, None], b[np.asarray(rows)] * root)[
            0
        ]

    return (
        "residual of non-negative least squares",
        lambda x: np.linalg.norm(A @ x - b) / np.linalg.norm(b),
        {
            "jaxcur": lambda: solved(
                (found := apps().regression_coreset(A, b, size)).indices, found.weights
            ),
            "all rows": lambda: scipy.optimize.nnls(A, b)[0],
            "uniform": lambda: solved(np.random.default_rng(0).choice(len(A), size), np.ones(size)),
        },
    )


def eigenfeatures(large):
    X, k, count = (decaying(20000, 2000), 10, 40) if large else (DIGITS.astype("f4"), 10, 30)
    X = X - X.mean(0)
    y = X @ rng.standard_normal(X.shape[1], "f4") if large else LABELS - LABELS.mean()

    def principal_components():
        pca = decomposition.PCA(k)
        return np.linalg.lstsq(pca.fit_transform(X), y)[0] @ pca.components_

    def ours(method):
        return lambda: apps().eigenfeature_regression(X, y, k, count, key(), method=method).coef

    found = {f"jaxcur {method}": ours(method) for method in ("principal", "bss", "leverage")}
    return (
        "residual",
        lambda coef: np.linalg.norm(X @ np.asarray(coef) - y) / np.linalg.norm(y),
        found | {"all features": principal_components},
    )


def lstsq(large, sparse=False):
    from skimage.data import camera

    A, k = (decaying(8000, 3000), 30) if large else (camera().astype("f4"), 20)
    if sparse:
        A = scipy.sparse.random_array((100_000, 20_000), density=5e-4, dtype="f4", rng=0)
        A = (A * (1 / np.arange(1, 20_001, dtype="f4"))).tocsr()
    b = rng.standard_normal(A.shape[0], "f4")

    def through(U, s, Vh):
        return Vh[:k].T @ (U[:, :k].T @ b / s[:k])

    exact = through(*svds(A.astype(float), k))
    found = {
        "jaxcur": lambda: apps().truncated_lstsq(A, b, k),
        "svds": lambda: through(*svds(A, k)),
    }
    found |= {} if sparse else {"full SVD": lambda: through(*sla.svd(A, full_matrices=False))}
    return (
        "error in x",
        lambda x: np.linalg.norm(np.asarray(x) - exact) / np.linalg.norm(exact),
        found,
    )


def sparse_lstsq(large):
    return lstsq(large, sparse=True) if large else None


def cca(large):
    X = decaying(1_000_000, 60) if large else DIGITS[:, DIGITS.std(0) > 1].astype("f4")
    A, B = map(np.ascontiguousarray, np.array_split(X, 2, axis=1))

    def exact():
        Qa, Qb = (sla.qr(M - M.mean(0), mode="economic", check_finite=False)[0] for M in (A, B))
        return sla.svdvals(Qa.T @ Qb)

    truth = exact()
    return (
        "largest error in a correlation",
        lambda found: abs(np.asarray(found) - truth).max(),
        {
            "jaxcur": lambda: apps().cca(A, B).correlations,
            "jaxcur, no sketch": lambda: apps().cca(A, B, size=len(A)).correlations,
            "QR and SVD": exact,
        },
    )


def spectral(large, dense=False):
    blobs = datasets.make_blobs(
        4000 if dense else 20000, 6, centers=10, cluster_std=2, random_state=0
    )
    X, truth = blobs if large else (DIGITS, LABELS)
    W = metrics.pairwise.rbf_kernel(X, gamma=0.05) if dense else neighbors.kneighbors_graph(X, 15)
    W = ((W + W.T) / 2).astype("f4")
    peer = cluster.SpectralClustering(10, affinity="precomputed", random_state=0)
    return (
        "1 - adjusted Rand index",
        lambda labels: 1 - metrics.adjusted_rand_score(truth, labels),
        {
            "jaxcur": lambda: apps().spectral_clustering(W, 10).labels,
            "SpectralClustering": lambda: peer.set_params(eigen_solver="arpack").fit(W).labels_,
            "the same, LOBPCG": lambda: peer.set_params(eigen_solver="lobpcg").fit(W).labels_,
        },
    )


def dense_spectral(large):
    return spectral(large, dense=True) if large else None


def margin(large):
    X, y = faces()
    if large:
        X = rng.standard_normal((2000, 20), "f4") @ rng.standard_normal((20, 20000), "f4") / 140
        y = X @ X[0] / np.linalg.norm(X[0]) + 0.5 * rng.standard_normal(2000) > 0
    size = 2000 if large else 300

    def fitted(points):
        points = np.asarray(points)
        return points, svm.SVC(kernel="linear").fit(points, y)

    def measures(found):
        radius = np.linalg.norm(found[0] - found[0].mean(0), axis=1).max()
        return f"{1 / np.linalg.norm(found[1].coef_):.3g}, {radius:.3g}"

    return (
        "margin, and radius about the mean",
        measures,
        {
            "jaxcur": lambda: fitted(apps().svm_projection(X.shape[1], size, key()).transform(X)),
            "all features": lambda: fitted(X),
        },
    )


def streaming_pca(large):
    X, k, step = (decaying(100_000, 1000), 10, 5000) if large else (DIGITS.astype("f4"), 10, 599)

    def sketched():
        state = apps().PCASketch.init(X.shape, k)
        for start in range(0, len(X), step):
            state = state.update(X[start : start + step], start)
        return state.finalize().components

    return (
        "variance lost",
        lambda V: lost(X, X @ np.asarray(V).T),
        {
            "jaxcur": sketched,
            "IncrementalPCA": lambda: (
                decomposition.IncrementalPCA(k, batch_size=step).fit(X).components_
            ),
            "PCA": lambda: decomposition.PCA(k).fit(X).components_,
        },
    )


def online_pca(large):
    X = decaying(20000, 300) if large else (DIGITS - DIGITS.mean(0)).astype("f4")

    def online():
        import jax

        start = apps().OnlinePCA.init(X.shape[1], 5, 0.5, norm=np.linalg.norm(X))
        state, Y = jax.lax.scan(apps().OnlinePCA.update, start, X)
        return np.asarray(Y)[:, : int(state.used)], np.asarray(state.basis)[: int(state.used)]

    def measures(found):
        error = np.linalg.norm(X - found[0] @ found[1]) / np.linalg.norm(X)
        return f"{error**2:.3f}, {len(found[1])}"

    return (
        "variance lost, and dimensions",
        measures,
        {
            "jaxcur": online,
            "PCA": lambda: ((pca := decomposition.PCA(5)).fit_transform(X), pca.components_),
        },
    )


CASES = [encoder, landmarks, kmeans, coreset, eigenfeatures, lstsq, sparse_lstsq, cca, spectral]
CASES += [dense_spectral, margin, streaming_pca, online_pca]
