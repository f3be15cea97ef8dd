"""Which parts of attention, convolutions and stacked layers `compress` finds, and their fit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from random_models import assembled, attention, check_narrowing, random_model, stacked
from reference import relative_error
from test_nn_compress import compress, size

ALL, DEPTHS = {"heads", "keys", "values"}, {"keys", "values"}


@pytest.mark.parametrize(
    ("options", "stack", "kinds"),
    [
        (("3d", "none", "scores", 2), "", ALL),
        (("3d", "halves", "queries", 2), "scan", ALL),
        (("3d", "interleaved", "library", 1), "loop", ALL),
        (("3d", "computed", "scores", 1), "", {"heads", "values"}),
        (("heads fixed", "halves", "scores", 2), "", DEPTHS),
        (("depth fixed", "computed", "library", 2), "", {"heads"}),
        (("fused", "none", "library", 1), "reversed", DEPTHS),
        (("fused by head", "none", "constant", 1), "", {"heads"}),
    ],
)
@pytest.mark.exhaustive(but="options[1456]")
def test_attention_shrinks_as_far_as_its_code_allows(options, stack, kinds):
    rng = np.random.default_rng(0)
    part = attention(rng, *options)
    assert check_narrowing(*assembled([stacked(part, stack) if stack else part], rng), rng) == kinds


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.exhaustive(but="^(9|26)$")
def test_random_models_are_never_broken(seed):
    rng = np.random.default_rng(seed)
    check_narrowing(*random_model(rng), rng)


def attend(p, x):
    q, k, v = (jnp.einsum("bte,ehd->bthd", x, p[name]) for name in "qkv")
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5)
    return jnp.einsum("bqhd,hde->bqe", jnp.einsum("bhqk,bkhd->bqhd", weights, v), p["o"])


def test_heads_of_low_rank_and_a_copied_head_shrink_without_loss():
    rng = np.random.default_rng(0)
    params = {name: rng.normal(size=(3, 8, 3)) @ rng.normal(size=(3, 3, 6)) / 4 for name in "qkv"}
    params = {name: np.float32(w[[0, 1, 2, 2]].swapaxes(0, 1)) for name, w in params.items()}
    params["o"] = np.float32(rng.normal(size=(4, 6, 8)))
    x, unseen = np.float32(rng.normal(size=(2, 100, 5, 8)))
    small, report = compress(params, 3 / 8, attend, x)
    assert small["q"].shape == small["k"].shape == small["v"].shape == (8, 3, 3)
    assert relative_error(attend(params, unseen), attend(small, unseen)) < 0.01
    assert report.size_after == size(small)
    assert report.layers["o"].note == "3 of 4 heads, 3 of 6 value dimensions"

    with pytest.raises(ValueError, match=r"the least is 192\."):
        compress(params, 0.2, attend, x, narrow="heads")
