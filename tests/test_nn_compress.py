"""`compress`, on models written in plain JAX."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import gaussian, low_rank, relative_error

from jaxcur import nn
from jaxcur.nn.calibration import Trace, held_back_mask
from jaxcur.nn.model import Model

# The other tests of `compress` use these shapes too, so that the same compiled programs serve.
WIDTH, UNITS = 8, 48
X, X_TEST = gaussian(1000, WIDTH), gaussian(1000, WIDTH, seed=1)


def weights(**shapes):
    return {
        name: gaussian(*shape, seed=seed) / np.float32(np.sqrt(shape[0]))
        for seed, (name, shape) in enumerate(shapes.items())
    }


def size(tree):
    return sum(np.size(leaf) for leaf in jax.tree.leaves(tree))


def compress(*args, **options):
    return nn.compress(*args, progress=False, **options)


def affine(x, w, b):
    return x @ w + b[None]


PLAIN = weights(w1=(WIDTH, UNITS), b1=(UNITS,), w2=(UNITS, WIDTH), b2=(WIDTH,))
GATED = weights(gate=(WIDTH, UNITS), w1=(WIDTH, UNITS), w2=(UNITS, WIDTH))
FUSED = weights(w1=(WIDTH, 2 * UNITS), w2=(UNITS, WIDTH))


def plain(p, x):
    return affine(jax.nn.gelu(affine(x, p["w1"], p["b1"])), p["w2"], p["b2"])


def gated(p, x):
    return (jax.nn.silu(x @ p["gate"]) * (x @ p["w1"])) @ p["w2"]


def fused(p, x):
    gate, units = jnp.split(x @ p["w1"], 2, axis=-1)
    return (jax.nn.silu(gate) * units) @ p["w2"]


def wrapped(p, x):
    """`plain`, through each transformation and layout that hides its products."""

    def one(x):
        units = jax.checkpoint(lambda x: jax.nn.gelu(p["w1"].T @ x + p["b1"]))(x)
        return jnp.einsum("ij,i->j", p["w2"], units.reshape(1, -1)[0]) + p["b2"]

    return jax.jit(jax.vmap(one))(x)


@pytest.mark.parametrize(
    ("params", "apply", "bound"),
    [(PLAIN, plain, 0.2), (PLAIN, wrapped, 0.2), (GATED, gated, 0.35), (FUSED, fused, 0.35)],
)
def test_hidden_units_are_dropped(params, apply, bound):
    before = copy.deepcopy(params)
    small, report = compress(params, 0.5, apply, iter(np.split(X, 2)))
    jax.tree.map(np.testing.assert_array_equal, params, before)
    assert 0.45 * size(params) < size(small) == report.size_after <= 0.5 * size(params)
    run = jax.jit(apply)
    assert relative_error(run(params, X_TEST), run(small, X_TEST)) < bound

    layer, before, after = report.layers["w2"], np.array(run(params, X)), np.array(run(small, X))
    assert layer.route == "narrowed"
    np.testing.assert_array_equal(
        small["w1"][:, : len(layer.indices)], params["w1"][:, layer.indices]
    )
    held = held_back_mask(len(X))
    error = relative_error(before[held], after[held])
    np.testing.assert_allclose(report.output_error, error, rtol=1e-3)
    error = relative_error(before[~held], after[~held])
    np.testing.assert_allclose(layer.rel_error, error, rtol=0.25)  # The bias dilutes the latter.
    assert "narrowed" in repr(report)


def producers(apply, params):
    """For each layer, the other weights that run along its inputs, if those can be dropped."""
    model = Model(params, apply, None, None)
    trace = Trace(model, X)
    return {
        model.names[layer.weight.weight]: [
            model.names[i]
            for each in trace.widths.sums[position]
            for i in each.width.members
            if i != layer.weight.weight
        ]
        for position, layer in trace.structure.layers.items()
    }


@pytest.mark.parametrize(
    "between",
    [
        jax.nn.softmax,
        jax.nn.standardize,
        lambda h: h[:, ::-1],
        lambda h: h * h[:, 3:4],
        lambda h: jnp.cumsum(h, 1),
        lambda h: h * np.arange(UNITS)[None],
        lambda h: h.reshape(-1, 2, UNITS // 2).mT.reshape(h.shape) * h,
        lambda h: h + (h @ h.T) @ h,
        lambda h: h + jnp.roll(h, 1, 1),
    ],
)
def test_units_that_are_mixed_are_not_dropped(between):
    assert producers(lambda p, x: between(x @ p["w1"]) @ p["w2"], GATED) == {"w1": [], "w2": []}


def test_units_can_be_dropped_after_pooling_over_other_axes():
    def apply(p, x):
        hidden = x @ p["w1"]
        return (hidden[:5].mean(0) + hidden.max(0)) @ p["w2"]

    assert producers(apply, GATED) == {"w1": [], "w2": ["w1"]}


def test_units_and_weights_with_another_use_are_kept():
    def also_returned(p, x):
        return (h := x @ p["w1"]), h @ p["w2"]

    assert producers(also_returned, GATED) == {"w1": [], "w2": []}
    assert producers(lambda p, x: jnp.tanh(x @ p["w1"]) @ p["w1"].T, GATED) == {}
    assert producers(lambda p, x: gated(p, gated(p, x)), GATED) == {}


def test_the_layer_that_affects_the_output_more_keeps_more_units():
    def apply(p, x):
        return plain(p["strong"], x) + 0.01 * plain(p["weak"], x)

    small, _ = compress({"strong": PLAIN, "weak": copy.deepcopy(PLAIN)}, 0.5, apply, X)
    assert len(small["strong"]["w2"]) > 4 * len(small["weak"]["w2"])


def test_a_chain_of_hidden_layers_meets_an_integer_budget():
    params = weights(a=(WIDTH, UNITS), b=(UNITS, UNITS), bias=(UNITS,), c=(UNITS, WIDTH))
    params["steps"] = np.arange(3)

    def apply(p, x):
        return jnp.tanh(affine(jnp.tanh(x @ p["a"] / 2), p["b"], p["bias"])) @ p["c"]

    small, report = compress(params, 1000, apply, X)
    assert small.pop("steps") is params["steps"]
    assert 950 < size(small) == report.size_after <= 1000
    assert relative_error(apply(params, X_TEST), apply(small, X_TEST)) < 0.15


def test_factoring_follows_the_activations():
    params, x = (
        weights(w=(UNITS, UNITS), thin=(UNITS, 1)),
        low_rank(1000, UNITS, 5) + 0.01 * gaussian(1000, UNITS),
    )

    def apply(p, x):
        return x @ p["w"], x @ p["thin"]

    small, report = compress(params, 0.4, apply, x)
    assert isinstance(small["w"], nn.CURMatrix)
    assert relative_error(x @ params["w"], x @ small["w"]) < 0.01
    assert report.layers["thin"].note.startswith("it would grow")
    assert small["thin"] is params["thin"]
    C = params["w"][:, report.layers["w"].indices]
    assert relative_error(small["w"].left, C @ np.linalg.lstsq(C, small["w"].left)[0]) < 1e-4

    with pytest.raises(ValueError, match=r"cannot be met.*in w \(2,304\)"):
        compress(params, 0.4, lambda p, x: jnp.dot(x, p["w"]), x)


def test_only_and_keep():
    def apply(p, x):
        return plain(p["b"], plain(p["a"], x))

    params = {"a": PLAIN, "b": copy.deepcopy(PLAIN)}
    small, report = compress(params, 0.5, apply, X, only="^b/")
    assert report.size_before == size(PLAIN) >= 2 * size(small["b"])
    assert small["a"]["w1"] is PLAIN["w1"]
    small, report = compress(params, 0.75, apply, X, keep="^b/")
    assert size(small) <= 0.75 * size(params)
    assert report.layers["b/w2"].note == "by request"


def test_without_calibration_only_matrices_of_low_rank_are_factored():
    params = {"low": low_rank(UNITS, UNITS, 4), "full": gaussian(UNITS, UNITS)}
    small, report = compress(params, 0.7)
    assert small["full"] is params["full"]
    assert relative_error(params["low"], small["low"].to_dense()) < 1e-5
    assert report.output_error is None
    with pytest.raises(ValueError, match=r"in full \(2,304\).*Pass apply and calibration"):
        compress(params, 0.4)


def test_a_budget_of_one_changes_nothing(capsys):
    small, _ = nn.compress(PLAIN, 1.0, plain, X)
    assert all(small[name] is PLAIN[name] for name in PLAIN)
    assert "ranking" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"budget": 0.01}, ValueError, r"cannot be met.*w1"),
        ({"budget": 1.5}, ValueError, "budget must be"),
        ({"max_error": 1e-4}, ValueError, r"cannot be met with max_error=0.0001.*w1"),
        ({"calibration": X[:9]}, ValueError, "w2 saw 9 calibration samples"),
        ({"calibration": []}, ValueError, "no batches"),
        ({"calibration": X * np.inf}, ValueError, "The input to w2 holds NaN"),
        ({"calibration": None}, TypeError, "apply and calibration"),
        ({"params": PLAIN | {"b1": PLAIN["b1"] * np.nan}}, ValueError, "b1 holds NaN"),
        ({"apply": lambda p, x: plain(p, x).argmax(1)}, TypeError, "must return real floats"),
        ({"only": "kernel"}, ValueError, "only='kernel' matches no parameter"),
        ({"params": PLAIN | {"w2": PLAIN["w2"][:5]}}, ValueError, r"w2 \(5, 8\)"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        compress(**{"params": PLAIN, "budget": 0.5, "apply": plain, "calibration": X} | change)
