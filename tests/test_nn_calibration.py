"""Calibration data as users have it, and the fit of the layers in order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import gaussian, relative_error
from test_nn_compress import PLAIN, UNITS, WIDTH, X_TEST, X, compress, plain

from jaxcur.nn import segments
from jaxcur.nn.calibration import Calibration, spread
from jaxcur.nn.model import Model

TOKENS = X.reshape(100, 10, WIDTH)
VALID = np.arange(10) < np.arange(100)[:, None] % 8 + 3


def by_token(p, x):
    return plain(p, x.reshape(-1, WIDTH)).reshape(x.shape)


def test_padding_counts_as_absent_whatever_it_holds():
    def padded(value):
        return np.where(VALID[..., None], TOKENS, np.float32(value))

    batch = {"x": padded(0), "attention_mask": VALID.astype(int)}
    first = compress(PLAIN, 0.5, lambda p, batch: by_token(p, batch["x"]), batch)
    batches, mask = iter([(padded(np.nan), VALID)]), lambda batch: batch[1]
    second = compress(PLAIN, 0.5, lambda p, batch: by_token(p, batch[0]), batches, mask=mask)
    jax.tree.map(np.testing.assert_array_equal, first[0], second[0])
    assert first[1].output_error == second[1].output_error


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ("valid", "not a dict with that key"),
        (lambda x: VALID.T, r"leading axes.*\(10, 100\)"),
        (lambda x: 2 * VALID, "true or 1 on real tokens"),
        (lambda x: 0 * VALID, "all of the calibration data as padding"),
    ],
)
def test_a_bad_mask_is_named(mask, message):
    with pytest.raises(ValueError, match=message):
        compress(PLAIN, 0.5, by_token, TOKENS, mask=mask)


def test_a_mask_finds_its_axes():
    np.testing.assert_array_equal(spread(VALID, (10, 100, 1))[..., 0], VALID.T)
    np.testing.assert_array_equal(spread(VALID, (100, 10, 10, 1))[:, 0, :, 0], VALID)
    np.testing.assert_array_equal(spread(VALID, (1000, 1))[:, 0], VALID.ravel())
    np.testing.assert_array_equal(spread(VALID, (100, 9)), VALID[:, 1:])


def test_a_long_iterator_is_sampled_evenly_within_the_memory_allowed():
    batches, each = (X * 0 + i for i in range(400)), 2 * len(X) * UNITS * 4
    data = Calibration(Model(PLAIN, plain, None, None), batches, None, 42 * each)
    data.read(lambda items, _: items)
    kept = [float(batch.data[0, 0]) for batch in data.batches]
    assert len(set(kept)) == 40
    assert np.histogram(kept, 4, (0, 400))[0].min() >= 5


def residual_blocks(params, x):
    for p in params:
        x += plain(p, x)
    return x


BLOCKS = [
    {
        name: gaussian(*w.shape, seed=10 * i + j) * w.std()
        for j, (name, w) in enumerate(PLAIN.items())
    }
    for i in range(3)
]


def test_each_layer_corrects_the_errors_of_those_before_it():
    small, _ = compress(BLOCKS, 0.35, residual_blocks, X, equal_widths=True, multiple_of=8)
    assert [len(p["w2"]) for p in small] == [16] * 3

    # The same units, each fitted to its own layer's original output by least squares.
    separate, x = [], X
    for p, q in zip(BLOCKS, small, strict=True):
        hidden = np.column_stack([jax.nn.gelu(x @ q["w1"] + q["b1"][None]), np.ones(len(x))])
        solution = np.linalg.lstsq(hidden, plain(p, x))[0]
        separate.append(q | {"w2": solution[:-1], "b2": solution[-1]})
        x = x + plain(p, x)
    exact, *others = (residual_blocks(p, jnp.asarray(X_TEST)) for p in (BLOCKS, small, separate))
    assert relative_error(exact, others[0]) < 0.97 * relative_error(exact, others[1])


def test_recomputing_activations_changes_nothing(monkeypatch):
    expected, _ = compress(BLOCKS, 0.4, residual_blocks, X)
    monkeypatch.setattr(segments, "_CHECKPOINT_BYTES", 0)
    jax.tree.map(
        np.testing.assert_array_equal, compress(BLOCKS, 0.4, residual_blocks, X)[0], expected
    )


@pytest.mark.parametrize(
    "after",
    [jnp.round, lambda y: jax.lax.while_loop(lambda y: abs(y).max() > 9, lambda y: y / 2, y)],
)
def test_a_model_without_useful_derivatives_still_shrinks(after):
    small, _ = compress(PLAIN, 0.5, lambda p, x: after(plain(p, x) * 100), X)
    assert relative_error(plain(PLAIN, X_TEST), plain(small, X_TEST)) < 0.2


@pytest.mark.exhaustive
def test_batches_may_differ_in_shape():
    small, _ = compress(
        PLAIN, 0.5, by_token, [TOKENS[:0], TOKENS[:60], TOKENS[60:99, :7], TOKENS[99:]]
    )
    assert relative_error(plain(PLAIN, X_TEST), plain(small, X_TEST)) < 0.2


def test_max_error_bounds_what_is_measured():
    _, report = compress(BLOCKS, 0.8, residual_blocks, X, max_error=0.06)
    assert 0 < max(layer.rel_error for layer in report.layers.values()) <= 0.06


def test_units_that_only_unseen_tokens_need_are_kept():
    def apply(p, ids):
        return plain(p, jnp.asarray(table)[ids])

    # The calibration's tokens lie in a subspace, where a few units would do.
    table = gaussian(5000, WIDTH)
    table[:1000, 2:] = 0
    ids, unseen = np.random.default_rng(0).integers(1000, size=1000), np.arange(1000, 2000)
    results = (compress(PLAIN, 0.5, apply, ids, unseen_ids=flag)[0] for flag in (True, False))
    errors = [relative_error(apply(PLAIN, unseen), apply(small, unseen)) for small in results]
    assert errors[0] < 0.5 * errors[1]
