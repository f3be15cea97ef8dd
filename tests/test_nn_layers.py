"""The layers, and training with them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import (
    assert_distinct,
    gaussian,
    hilbert,
    low_rank,
    relative_error,
    svd_error,
    temporary_bytes,
)

import jaxcur
from jaxcur import nn

KEY = jax.random.key(0)
W, X = low_rank(40, 30, 4), gaussian(64, 40)


def train(loss, params, optimizer, steps=300):
    """`loss(params, step)`."""

    def step(state, t):
        params, moments = state
        updates, moments = optimizer.update(jax.grad(loss)(params, t), moments, params)
        return (optax.apply_updates(params, updates), moments), None

    return jax.lax.scan(step, (params, optimizer.init(params)), jnp.arange(steps))[0][0]


def test_layers_match_the_weight_they_came_from():
    linear = nn.CURLinear.from_dense(W, 4, bias=W[0])
    assert relative_error(X @ W + W[0], linear.apply(X.reshape(8, 8, 40)).reshape(64, 30)) < 1e-5
    assert relative_error(W @ W[0], linear.weight @ W[0]) < 1e-5
    assert relative_error(W @ W.T, linear.weight @ W.T) < 1e-5
    table, ids = nn.CUREmbedding.from_dense(W, 4), np.array([[3, 39], [0, 3]])
    assert relative_error(W[ids], table.apply(ids)) < 1e-5
    assert relative_error(W @ W.T, table.attend(W)) < 1e-5
    assert np.isnan(table.apply(40)).all()
    with pytest.raises(ValueError, match=r"shape \(40, 30\), cannot multiply"):
        linear.apply(W)


def test_random_layers_have_the_usual_scale():
    dense = nn.CURLinear.init(KEY, 40, 30, 4).weight.to_dense()
    np.testing.assert_allclose((dense**2).mean(), 1 / 40, rtol=1e-4)
    table = nn.CUREmbedding.init(KEY, 40, 30, 4).weight.to_dense()
    np.testing.assert_allclose((table**2).sum(1).mean(), 1, rtol=1e-4)


def test_the_dense_weight_is_never_formed():
    def loss(layers, ids):
        return layers[0].attend(layers[1].apply(layers[0].apply(ids))).sum()

    layers = jax.eval_shape(
        lambda: (nn.CUREmbedding.init(KEY, 9000, 4000, 8), nn.CURLinear.init(KEY, 4000, 4000, 8))
    )
    assert temporary_bytes(jax.grad(loss), layers, jnp.arange(4)) < 4000 * 4000


def test_bfloat16_is_kept():
    layer, x = nn.CURLinear.from_dense(jnp.bfloat16(W), 4, bias=jnp.bfloat16(W[0])), jnp.bfloat16(X)
    gradient = jax.grad(lambda layer: layer.apply(x).sum())(layer)
    assert {leaf.dtype.name for leaf in jax.tree.leaves((layer, gradient, layer.apply(x)))} == {
        "bfloat16"
    }
    assert relative_error(X @ W + W[0], layer.apply(x)) < 0.02


def test_float16_pixels_have_a_finite_and_accurate_core():
    pixels = jnp.float16(np.round(255 * np.random.default_rng(0).random((600, 2)) ** 0.1))
    pixels = jnp.tile(pixels, 300)  # Its norm, which the core holds, is twice float16's largest.
    matrix = nn.CURMatrix.from_dense(pixels, 2)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(matrix)} == {"float16"}
    assert relative_error(pixels, matrix.to_dense()) < 2e-3
    assert relative_error(pixels[:2], matrix[np.arange(2)]) < 2e-3
    x = np.full((1, 600), 0.125, np.float16)
    assert relative_error(np.float32(x) @ np.float32(pixels), x @ matrix) < 2e-3


def test_training_from_an_ill_conditioned_start():
    start = hilbert(40)[:, :30]
    target = X @ (start + 0.05 * W)
    layer = train(
        lambda layer, _: ((layer.apply(X) - target) ** 2).mean(),
        nn.CURLinear.from_dense(start, 12),
        optax.adam(optax.cosine_decay_schedule(3e-2, 300)),
    )
    assert relative_error(target, layer.apply(X)) < 0.02


def test_frozen_parts_keep_every_bit_under_adamw():
    start = {
        "layer": nn.CURLinear.from_dense(W, 4, bias=-np.zeros(30, "f4")),
        "score": jnp.ones(()),
    }
    end = train(
        lambda p, _: ((p["score"] * p["layer"].apply(X) - X @ W * 1.1) ** 2).mean(),
        start,
        nn.train_only(optax.adamw(0.05, weight_decay=1e-4)),
    )
    same = jax.tree.map(lambda a, b: a.tobytes() == b.tobytes(), start, end)
    assert not same["layer"].weight.core
    assert sum(jax.tree.leaves(same)) == 4
    assert relative_error(X @ W * 1.1, end["layer"].apply(X)) < 0.01
    with pytest.raises(ValueError, match=r"parts=.* matches no parameter"):
        nn.train_only(optax.adam(1e-3)).init({"kernel": W})


@pytest.mark.parametrize(
    "dense",
    [
        {"core": {"kernel": W, "bias": W[0]}},
        {"core": W[:4, :4]},
        {name: W[:4, :4] for name in ("left", "core", "right")},
    ],
)
def test_a_dense_layer_named_core_stays_frozen(dense):
    params = dense | {"head": nn.CURMatrix(W[:, :4], W[:4, :4], W[:4])}
    optimizer = nn.train_only(optax.sgd(1.0))
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    assert updates["head"].core.any()
    assert sum(bool(update.any()) for update in jax.tree.leaves(updates)) == 1


def test_curlora_starts_as_the_base_learns_and_merges():
    base = gaussian(40, 30) * np.float32([0, 0.01] + [1] * 28)
    start = nn.CURLoRA.init(KEY, base, 4)
    np.testing.assert_array_equal(start.merge(), base)
    C, R = np.array(start.update.left), np.array(start.update.right)
    cols = [np.flatnonzero((column == base.T).all(1)).item() for column in C.T]
    assert 1 in cols
    assert 0 not in cols

    goal = base + C @ gaussian(4, 4) @ R / 10
    optimizer = nn.train_only(optax.adamw(0.01))
    end = train(lambda w, _: ((X @ w - X @ goal) ** 2).mean(), start, optimizer)
    np.testing.assert_array_equal(end.base, base)
    assert relative_error(goal - base, end.merge() - base) < 0.01
    assert relative_error(X @ end, X @ end.merge()) < 1e-5
    assert relative_error(end.T @ X.T, (X @ end).T) < 1e-5


def test_the_penalty_lowers_the_rank_in_a_jitted_loop():
    noisy = W + 0.5 * gaussian(40, 30)
    first = nn.LowRankPenalty.init([gaussian(40, 30, seed=1)], 4, refresh_every=10)

    def step(state, _):
        weights, penalty = state
        penalty = penalty.update(weights)
        gradient = jax.grad(penalty.loss)(weights)
        return ([weights[0] - 40 * gradient[0]], penalty), penalty.indices[0][1]

    run = jax.jit(lambda start: jax.lax.scan(step, ([start], first), length=200))
    # Columns that have become useless are replaced, but only at the tenth step.
    old = np.array(first.indices[0][1])
    cols = np.array(run(noisy * np.float32(~np.isin(np.arange(30), old))[None])[1])
    assert (cols[:9] == old).all()
    assert not np.isin(cols[9], old).any()

    (weights, penalty), _ = run(noisy)
    assert svd_error(weights[0], 4) < 0.1 * svd_error(noisy, 4)
    assert relative_error(W, weights[0]) < 0.3
    truth = jaxcur.reconstruction_loss(noisy, jaxcur.from_indices(noisy, *penalty.indices[0]))
    np.testing.assert_allclose(penalty.loss([noisy]), truth, rtol=1e-4)


def tokens(length, seed):
    return np.stack([low_rank(length, 12, 3, seed + i) for i in (0, 1)]).reshape(2, length, 2, 6)


def test_cache_attends_like_exact_attention():
    keys, values, query = tokens(20, 0), tokens(20, 2), gaussian(2, 2, 4, 6)
    mask, recent = np.arange(20) < np.array([[20], [13]]), gaussian(2, 2, 3, 2, 6)
    padded = np.where(mask[..., None, None], keys, np.nan)
    output = nn.KVCache.compress(padded, values, 3, mask=mask).attend(query, *recent)

    seen = np.concatenate(
        [np.tile(mask[:, None], (1, 2, 1)), np.tile(np.tri(2, 3, 1, bool), (2, 1, 1))], -1
    )
    whole = [np.concatenate(pair, 1) for pair in zip((keys, values), recent, strict=True)]
    assert (
        relative_error(jax.nn.dot_product_attention(query, *whole, mask=seen[:, None]), output)
        < 1e-4
    )


def test_a_task_chooses_columns_that_pivoting_would_not():
    x = X[:, :10] * np.float32([3] * 3 + [1] * 7)
    start, temperature = nn.SoftSelector.init(x, 3), nn.SoftSelector.schedule(300)
    assert sorted(start.indices().tolist()) == [0, 1, 2]

    def loss(params, step):
        chosen = params[0].apply(x, temperature(step), jax.random.fold_in(KEY, step))
        return ((chosen @ params[1] - x[:, 7:]) ** 2).mean()

    selector, _ = train(loss, (start, jnp.zeros((3, 3))), optax.adam(0.05))
    assert sorted(selector.indices().tolist()) == [7, 8, 9]
    np.testing.assert_allclose(selector.apply(x, temperature(300)), selector.apply(x), atol=1e-4)


def test_slots_that_agree_still_take_distinct_columns():
    selector = nn.SoftSelector(jnp.tile(jnp.arange(5.0) * 50, (4, 1)))
    assert_distinct(selector.indices(), 5)
    np.testing.assert_allclose(selector.weights(0.1), np.eye(5)[selector.indices()], atol=1e-6)
    assert np.isfinite(jax.grad(lambda s: s.apply(X[:, :5], 0.01).sum())(selector).logits).all()
