"""`compress` returns a model that its report describes, whatever the model's code does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from adapters import distinct_size
from reference import double, gaussian, low_rank, relative_error
from test_nn_compress import PLAIN, UNITS, WIDTH, X_TEST, X, affine, compress, plain, weights

from jaxcur import nn
from jaxcur.nn.calibration import held_back_mask

# Three hidden units in four are copies, so half of them can be dropped at no cost.
REDUNDANT = PLAIN | {"w1": np.tile(PLAIN["w1"][:, :12], 4), "b1": np.tile(PLAIN["b1"][:12], 4)}
HELD_BACK = held_back_mask(len(X))


def assert_described(report, params, small, apply, x=X):
    error = relative_error(*(double(jax.jit(apply)(p, x))[HELD_BACK] for p in (params, small)))
    np.testing.assert_allclose(report.output_error, error, rtol=0.01, atol=5e-3)
    assert (report.size_before, report.size_after) == (distinct_size(params), distinct_size(small))


def hidden(p, x):
    return jnp.tanh(affine(x, p["w1"], p["b1"]))


@pytest.mark.parametrize(
    ("dtype", "apply"),
    [
        (jnp.float32, lambda p, x: hidden(p, x) @ p["w2"] / jnp.sqrt(len(p["b1"]))),
        (jnp.bfloat16, lambda p, x: hidden(p, x) @ p["w2"] / len(p["w2"]) ** 0.5),
        (jnp.bfloat16, lambda p, x: plain(p, x) * (4 / len(p["w2"]))),
        (jnp.float32, lambda p, x: plain(p, x) * float(np.log(len(p["w2"])))),
    ],
)
@pytest.mark.exhaustive(but="bfloat16-<lambda>0")
def test_a_scale_that_depends_on_the_width_is_compensated(dtype, apply):
    params, x = jax.tree.map(dtype, (REDUNDANT, X))
    small, report = compress(params, 0.5, apply, x)
    assert report.layers["w2"].route == "narrowed"
    assert relative_error(*(jax.jit(apply)(p, dtype(X_TEST)) for p in (params, small))) < 0.02
    assert_described(report, params, small, apply, x)


@pytest.mark.parametrize(
    "scale",
    [
        # An array hides its value from the comparison of traces, so only a run reveals this.
        lambda width: np.full((1, 1), 1 + np.log(48 / width), np.float32),
        # The trace is the same at 47 and at 24 units, so only the final width reveals this.
        lambda width: 1.0 if width in (24, 47, 48) else np.nan,
    ],
)
@pytest.mark.exhaustive(but="0")
def test_units_are_not_dropped_if_the_code_then_computes_something_else(scale):
    def apply(p, x):
        return jnp.hstack([plain(p, x) * scale(len(p["b1"])), jnp.tile(x, 6) @ p["w3"]])

    params = REDUNDANT | weights(w3=(UNITS, UNITS))
    small, report = compress(params, 0.45, apply, X)
    assert len(small["b1"]) == UNITS
    assert_described(report, params, small, apply)


def test_held_back_examples_do_not_enter_the_fit():
    shifted = X + 2 * np.float32(HELD_BACK[:, None])
    (first, _), (second, report) = (compress(PLAIN, 0.5, plain, x) for x in (X, shifted))
    jax.tree.map(np.testing.assert_array_equal, first, second)
    assert_described(report, PLAIN, second, plain, shifted)


@pytest.mark.parametrize("noise", [0, 1e-4, 1e-2])
def test_a_factored_layer_reports_its_true_error_on_singular_inputs(noise):
    params = weights(w=(UNITS, UNITS))
    x = low_rank(1000, UNITS, 5) + np.float32(noise) * gaussian(1000, UNITS)
    small, report = compress(params, 0.4, lambda p, x: x @ p["w"], x)
    error = relative_error(double(x) @ params["w"], double(x) @ double(small["w"].to_dense()))
    np.testing.assert_allclose(report.layers["w"].rel_error, error, rtol=0.05, atol=2e-7)


def test_a_tied_embedding_stays_tied():
    def apply(p, ids):
        return plain(p, jnp.asarray(p["embedding"])[ids]) @ p["head"].T

    table, ids = X_TEST[:UNITS], np.arange(len(X)) % UNITS
    params = REDUNDANT | {"embedding": table, "head": table}
    small, report = compress(params, 0.7, apply, ids)
    assert small["embedding"] is small["head"] is table
    assert report.size_after <= 0.7 * report.size_before
    assert_described(report, params, small, apply, ids)


def test_without_calibration_a_tied_matrix_is_factored_once():
    table = low_rank(UNITS, UNITS, 4)
    small, report = compress({"embedding": table, "head": table}, 0.5)
    assert isinstance(small["head"], nn.CURMatrix)
    assert report.size_after == distinct_size(small) <= table.size / 2
    with pytest.raises(ValueError, match="it is tied to a kept parameter"):
        compress({"embedding": table, "head": table}, 0.5, keep="embedding")


def test_a_compressed_model_can_be_compressed_again():
    def apply(p, x):
        return x @ p["w"]

    x = low_rank(1000, UNITS, WIDTH // 2)
    once, _ = compress(weights(w=(UNITS, UNITS)), 0.4, apply, x)
    twice, report = compress(once, 0.7, apply, x)
    assert report.size_after <= 0.7 * report.size_before
    assert relative_error(apply(once, x), apply(twice, x)) < 0.01
    assert_described(report, once, twice, apply, x)
