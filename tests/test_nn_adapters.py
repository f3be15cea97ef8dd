"""The adapters, with the real frameworks."""

from pathlib import Path

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from reference import gaussian, low_rank, relative_error, run_python

import jaxcur
from jaxcur import nn

KEY = jax.random.key(0)
X, X_TEST = (gaussian(1000, 3, seed=seed) @ gaussian(3, 16) / 2 for seed in (0, 1))
QUIET = {"progress": False}


# Each model has a linear layer whose outputs are mixed, to factor, and then units to drop.
def nnx_model():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(16, 16, rngs=rngs),
        nnx.LayerNorm(16, rngs=rngs),
        nnx.Linear(16, 48, rngs=rngs),
        nnx.Dropout(0.5, deterministic=True, rngs=rngs),
        nnx.gelu,
        nnx.Linear(48, 8, rngs=rngs),
    )


def equinox_model():
    first, second = jax.random.split(KEY)
    mlp = eqx.nn.MLP(16, 8, 48, 1, jax.nn.gelu, key=second)
    return eqx.nn.Sequential(
        [eqx.nn.Linear(16, 16, key=first), eqx.nn.LayerNorm(16), eqx.nn.Lambda(mlp)]
    )


LINEN = linen.Sequential(
    [linen.Dense(16), linen.LayerNorm(), linen.Dense(48), linen.gelu, linen.Dense(8)]
)


def reloaded_outputs(folder):
    return [
        nn.nnx.load(folder / "nnx", nnx_model())(X_TEST),
        jax.vmap(nn.equinox.load(folder / "equinox", equinox_model()))(X_TEST),
        nn.linen.apply(LINEN, jaxcur.load(folder / "linen"), X_TEST),
    ]


def check(report, before, after):
    assert sorted(layer.route for layer in report.layers.values()) == ["factored", "narrowed"]
    assert report.size_after <= 0.35 * report.size_before
    assert relative_error(before, after) < 0.1
    return after


def test_compress_save_and_reload_in_a_new_process(tmp_path):
    model = nnx_model()
    before = model(X_TEST)
    small, report = nn.nnx.compress(model, 0.35, X, **QUIET)
    outputs = [check(report, before, small(X_TEST))]
    np.testing.assert_array_equal(model(X_TEST), before)
    assert isinstance(small.layers[0], nn.nnx.CURLinear)
    assert small.layers[2].out_features == small.layers[5].in_features < 48
    nn.nnx.save(tmp_path / "nnx", small)
    small.layers[1].scale[...] = jnp.zeros(16)
    np.testing.assert_array_equal(model(X_TEST), before)

    model = equinox_model()
    small, report = nn.equinox.compress(model, 0.35, X, **QUIET)
    outputs.append(check(report, jax.vmap(model)(X_TEST), jax.vmap(small)(X_TEST)))
    assert small.layers[2].fn.layers[0].out_features < 48
    assert model.layers[2].fn.layers[0].out_features == 48
    nn.equinox.save(tmp_path / "equinox", small)

    variables = LINEN.init(KEY, X)
    small, report = nn.linen.compress(LINEN, variables, 0.35, X, **QUIET)
    outputs.append(
        check(report, LINEN.apply(variables, X_TEST), nn.linen.apply(LINEN, small, X_TEST))
    )
    jaxcur.save(tmp_path / "linen", small)

    run_python(f"""
        import pathlib, sys, numpy
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        from test_nn_adapters import reloaded_outputs
        folder = pathlib.Path({str(tmp_path)!r})
        numpy.save(folder / "outputs.npy", reloaded_outputs(folder))
        """)
    np.testing.assert_allclose(np.load(tmp_path / "outputs.npy"), outputs, atol=1e-6)
    with pytest.raises(ValueError, match="holds another model"):
        nn.nnx.load(tmp_path / "equinox", nnx_model())


def test_without_calibration_only_layers_are_factored():
    table, ids = jnp.array(low_rank(48, 48, 2)), jnp.arange(5)
    model = nnx.Dict(embed=nnx.Embed(48, 48, rngs=nnx.Rngs(0)), raw=nnx.Param(table))
    model.embed.embedding[...] = table
    small, _ = nn.nnx.compress(model, 0.7, **QUIET)
    assert isinstance(small.embed, nn.nnx.CUREmbed)
    assert relative_error(table[ids], small.embed(ids)) < 1e-5
    np.testing.assert_array_equal(small.raw[...], table)

    small, _ = nn.equinox.compress([eqx.nn.Embedding(weight=table), table], 0.7, **QUIET)
    assert relative_error(table[ids], jax.vmap(small[0])(ids)) < 1e-5
    assert small[1] is table


def assert_only_cores_train(params, forward):
    def loss(params):
        return (forward(params) ** 2).mean()

    optimizer = nn.train_only(optax.adamw(0.01))
    updates, _ = optimizer.update(jax.jit(jax.grad(loss))(params), optimizer.init(params), params)
    after = optax.apply_updates(params, updates)
    assert loss(after) < loss(params)
    changed = [
        a.shape
        for a, b in zip(*map(jax.tree.leaves, (params, after)), strict=True)
        if (a != b).any()
    ]
    assert changed == [(2, 2), (2, 2)]


def test_layers_train_in_each_framework():
    ids, rngs = jnp.arange(5), nnx.Rngs(0)
    model = nnx.Sequential(
        nn.nnx.CUREmbed(9, 6, 2, rngs=rngs), nn.nnx.CURLinear(6, 4, 2, rngs=rngs)
    )
    graph, params = nnx.split(model)
    assert_only_cores_train(params, lambda params: nnx.merge(graph, params)(ids))

    model = linen.Sequential([nn.linen.CUREmbed(9, 6, 2), nn.linen.CURDense(4, 2)])
    assert_only_cores_train(model.init(KEY, ids), lambda params: model.apply(params, ids))

    model = eqx.nn.Sequential(
        [nn.equinox.CUREmbedding(9, 6, 2, key=KEY), nn.equinox.CURLinear(6, 4, 2, key=KEY)]
    )
    assert_only_cores_train(model, lambda model: jax.vmap(model)(ids))


def test_layers_compute_in_the_dtype_asked_for():
    half = {"dtype": jnp.bfloat16}
    assert nn.nnx.CURLinear(16, 4, 2, rngs=nnx.Rngs(0), **half)(X).dtype == jnp.bfloat16
    assert nn.linen.CURDense(4, 2, **half).init_with_output(KEY, X)[0].dtype == jnp.bfloat16
    assert nn.equinox.CURLinear(16, 4, 2, key=KEY, **half)(jnp.bfloat16(X[0])).dtype == jnp.bfloat16
