"""The adapter for Flax linen."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import pytest
from adapters import (
    BUDGET,
    KEY,
    X_TEST,
    X,
    assert_compressed,
    assert_compressed_again,
    assert_only_cores_train,
    assert_reloads_in_a_new_process,
    recording_dot_general,
)

import jaxcur
from jaxcur import nn

MODEL = linen.Sequential(
    [linen.Dense(16), linen.LayerNorm(), linen.Dense(48), linen.gelu, linen.Dense(8)]
)


def run(model, variables):
    return jax.jit(lambda variables: nn.linen.apply(model, variables, X_TEST))(variables)


def reload(path):
    return run(MODEL, jaxcur.load(path))


@pytest.mark.exhaustive
def test_compress_save_and_reload(tmp_path):
    variables = jax.jit(MODEL.init)(KEY, X)
    small, report = nn.linen.compress(MODEL, variables, BUDGET, X, progress=False)
    output = run(MODEL, small)
    assert_compressed(report, jax.jit(MODEL.apply)(variables, X_TEST), output)
    jaxcur.save(tmp_path / "model", small)
    assert_reloads_in_a_new_process(reload, tmp_path / "model", output)


def test_compressing_twice_keeps_the_options_of_a_layer():
    calls = []
    options = {"precision": "high", "dot_general": recording_dot_general(calls)}
    model = linen.Sequential(
        [x.clone(**options) if isinstance(x, linen.Dense) else x for x in MODEL.layers]
    )
    once, _ = nn.linen.compress(model, jax.jit(model.init)(KEY, X), BUDGET, X, progress=False)
    twice, report = nn.linen.compress(model, once, 0.9, X, progress=False)
    calls.clear()
    assert_compressed_again(report, run(model, once), run(model, twice))
    assert calls == ["high"] * 10  # Each run has one factored layer and two dense ones.


def test_layers():
    model, ids = (
        linen.Sequential([nn.linen.CUREmbed(9, 6, 2), nn.linen.CURDense(4, 2)]),
        jnp.arange(5),
    )
    assert_only_cores_train(jax.jit(model.init)(KEY, ids), lambda params: model.apply(params, ids))
    output, _ = nn.linen.CURDense(4, 2, dtype=jnp.bfloat16).init_with_output(KEY, X)
    assert output.dtype == jnp.bfloat16
