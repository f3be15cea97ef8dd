"""Saving and loading."""

import datetime
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import scipy.sparse
from jax.experimental.sparse import BCOO
from reference import gaussian

import jaxcur
from jaxcur import nn

VERSION_1 = Path(__file__).with_name("format_1.safetensors")


def one_of_everything():
    """What the committed file holds. It must open in every later release."""
    x, i = jnp.arange(6.0).reshape(2, 3), jnp.arange(2)
    matrix, factors = nn.CURMatrix(x, x + 1, x + 2), jaxcur.Factors(x, x + 1, x + 2)
    return {
        "results": (
            jaxcur.CUR(x, x + 1, i, i + 1, i > 0, i < 1, factors, jaxcur.Info(x, i, i + 1, i + 2)),
            jaxcur.Interpolative(None, x, x + 1, None, i, jaxcur.Info(x, i, i + 1, i + 2, x + 1)),
            jaxcur.Selection(i, x, i > 0, i + 1),
        ),
        "layers": [
            nn.CURLinear(matrix, None),
            nn.CUREmbedding(matrix),
            nn.CURLoRA(x, matrix),
            nn.KVCache(matrix, matrix, i > 0),
            nn.SoftSelector(x),
            nn.LowRankPenalty([(i, i + 1)], i, 2, 20),
            nn.Moments(x, x + 1, x + 2, x + 3),
            nn.Pruned(i, x, x + 1, x + 2, i + 1),
        ],
        "arrays": {
            0: jnp.bfloat16(x),
            1: x * 1j,
            2: x[0, 1],
            3: x[:0],
            4: np.arange(6.0)[::-2] / 3,
        },
    }


def assert_identical(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for a, b in zip(*map(jax.tree.leaves, (first, second)), strict=True):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def test_round_trip(tmp_path):
    tree = [one_of_everything(), gaussian(4, 3).T, np.float32([np.nan, -0.0])]
    jaxcur.save(tmp_path / "tree", [tree, jax.random.key(7), "text", 2.5])
    loaded, key, *values = jaxcur.load(tmp_path / "tree")
    assert_identical(loaded, tree)
    assert key == jax.random.key(7)
    (tmp_path / "plain").touch()
    assert (tmp_path / "tree").stat().st_mode == (tmp_path / "plain").stat().st_mode
    assert values == ["text", 2.5]


def test_version_1_opens():
    assert_identical(jaxcur.load(VERSION_1), one_of_everything())


def sparse_and_labelled():
    """What the second committed file holds."""
    A = np.array([[0, 1.5, 0], [2, 0, 1 / 3]])
    labels = [
        pd.date_range("2020-03-01", periods=2, tz="Europe/Paris"),
        pd.period_range("2020-01", periods=2, freq="M"),
        pd.to_timedelta([1, 2], "s"),
        pd.interval_range(0, 2),
        pd.MultiIndex.from_tuples([("a", 1), ("b", 2)]),
        [datetime.date(2020, 1, 1), 2.5],
    ]
    base = one_of_everything()["results"][0]
    named = [replace(base, row_labels=tuple(rows), col_labels=("é", "$")) for rows in labels]
    matrices = scipy.sparse.csr_array(A), scipy.sparse.csr_matrix(A * 1j), BCOO.fromdense(A)
    return named, matrices


def test_sparse_matrices_and_labels(tmp_path):
    jaxcur.save(tmp_path / "file", sparse_and_labelled())
    for path in tmp_path / "file", VERSION_1.with_stem("format_1_sparse_labelled"):
        (named, matrices), (expected_named, expected) = jaxcur.load(path), sparse_and_labelled()
        assert_identical([named, matrices[2]], [expected_named, expected[2]])
        assert repr([d.row_labels for d in named]) == repr([d.row_labels for d in expected_named])
        for found, matrix in zip(matrices[:2], expected[:2], strict=True):
            assert type(found) is type(matrix)
            assert_identical(found.toarray(), matrix.toarray())


def test_real_results_work_after_loading(tmp_path):
    A = gaussian(12, 8)
    inputs = scipy.sparse.coo_array(A), pd.DataFrame(A), jnp.bfloat16(np.stack([A, -A]))
    results = [jaxcur.from_indices(given, [0, 3], [1, 2]) for given in inputs]
    stream = jaxcur.Stream.init(A.shape, 2).update(A[:6])
    fitted = jaxcur.apps.kmeans(A, 2), jaxcur.apps.OnlinePCA.init(8, 1, 1, norm=1)
    jaxcur.save(tmp_path / "file", [results, stream, fitted])
    loaded, resumed, refitted = jaxcur.load(tmp_path / "file")
    assert_identical(refitted, fitted)
    assert_identical([(d.U, d.factors) for d in loaded], [(d.U, d.factors) for d in results])
    assert_identical(resumed.update(A[6:]).finalize(), stream.update(A[6:]).finalize())


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(_, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    jaxcur.save(tmp_path / "file", [1])
    with pytest.raises(TypeError, match="Cannot save a set"):
        jaxcur.save(tmp_path / "file", [{1}])
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        jaxcur.save(tmp_path / "file", [2])
    assert jaxcur.load(tmp_path / "file") == [1]
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VERSION_1.read_bytes()[:-9], "damaged"),
        (b"some text", "not a safetensors file"),
        (safetensors.numpy.save({"x": np.ones(1)}), "not written by jaxcur.save"),
        (safetensors.numpy.save({}, {"jaxcur.format": "2"}), "format 2: upgrade"),
    ],
    ids=["truncated", "text", "foreign", "newer"],
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        jaxcur.load(tmp_path / "file")
