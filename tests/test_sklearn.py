"""The estimators, under scikit-learn's own checks and in its tools."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from reference import column_error, decaying, gaussian, low_rank, relative_error, svd_error
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from jaxcur.sklearn import CURDecomposition, CURSampleSelector, CURSelector

TABLE, KINDS = load_wine(return_X_y=True, as_frame=True)
ESTIMATORS = [CURSelector, CURSampleSelector, CURDecomposition]


@pytest.mark.filterwarnings("ignore:.*there are only")
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_check_estimator(estimator):
    check_estimator(estimator(2), on_skip=None)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_in_a_grid_search_with_names(estimator):
    step, name = estimator(method="fast"), estimator.__name__.lower()
    [size] = (parameter for parameter in step.get_params() if parameter.startswith("n_"))
    pipeline = make_pipeline(StandardScaler(), step, LogisticRegression(C=100, max_iter=999))
    search = GridSearchCV(
        pipeline.set_output(transform="pandas"), {f"{name}__{size}": [1, 8]}, cv=2
    )
    search.fit(TABLE, KINDS)
    assert search.best_params_ == {f"{name}__{size}": 8}
    assert search.best_score_ > 0.85
    output = search.best_estimator_[:-1].transform(TABLE)
    assert isinstance(output, pd.DataFrame)
    assert output.shape == (178, 8)
    assert estimator is CURSampleSelector or set(output.columns) < set(TABLE.columns)


@pytest.mark.parametrize("given", [np.asarray, scipy.sparse.csc_matrix])
def test_supervised(given):
    X = gaussian(200, 30, dtype=float) * np.where(np.arange(30) < 20, 100, 1)
    for y in X[:, 25] - X[:, 28] + 50, np.where(X[:, 25] > X[:, 28], "yes", "no"):
        assert set(CURSelector(2, supervised=True).fit(given(X), y).selected_idx_) == {25, 28}
    with pytest.raises(ValueError, match="requires y"):
        CURSelector(2, supervised=True).fit(X)


@pytest.mark.parametrize("change", [lambda X: X + 1e9, lambda X: X * 1e100, lambda X: X * 1e-100])
def test_float64_is_not_damaged(change):
    X = decaying(200, 30, dtype=float)
    chosen = CURSelector(6).fit(change(X)).selected_idx_
    assert column_error(X, chosen) <= 1.05 * column_error(X, CURSelector(6).fit(X).selected_idx_)
    exact = change(low_rank(200, 30, 6, dtype=float))
    model = CURDecomposition(6).fit(exact[:150])
    rebuilt, level = model.inverse_transform(model.transform(exact[150:])), exact.mean(0)
    assert relative_error(exact[150:] - level, rebuilt - level) < 1e-5
    assert model.score(exact[150:]) > 1 - 1e-9
    assert not jax.config.jax_enable_x64


def test_sparse_reconstruction():
    X = scipy.sparse.random_array((200, 30), density=0.2, rng=0, format="csr")
    model = CURDecomposition(6).fit(X)
    codes = model.transform(X)
    assert scipy.sparse.issparse(codes)
    rebuilt = model.inverse_transform(codes)
    assert relative_error(X.toarray(), rebuilt) <= 1.1 * svd_error(X.toarray(), 6)
    np.testing.assert_allclose(
        model.score(X), 1 - np.square(X - rebuilt).mean(0).sum() / X.toarray().var(0).sum()
    )


def test_resampling_keeps_the_labels():
    model = CURSampleSelector(13, method="fast")
    kept, kinds = model.fit_resample(TABLE, KINDS)
    assert list(kept.index) == list(kinds.index) == sorted(model.selected_idx_)
    np.testing.assert_allclose(model.transform(TABLE) @ model.components_, TABLE, rtol=1e-8)


def test_sizes_and_seeds():
    def chosen(*args):
        return set(CURSelector(*args).fit(TABLE).selected_idx_)

    assert chosen(0.5, "uniform", 0) == chosen(6, "uniform", 0) != chosen(6, "uniform", 1)
    with pytest.warns(UserWarning, match="only 13"):
        assert len(chosen(20, "uniform")) == 13
    with pytest.raises(ValueError, match="n_features_to_select must be"):
        chosen(0)
