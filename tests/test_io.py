"""Saving and loading."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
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
