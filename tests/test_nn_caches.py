"""The caches of keys and values, in decoding loops and on padded batches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import gaussian, relative_error

from jaxcur import nn

Q, (K, V) = gaussian(2, 40, 4, 4), gaussian(2, 2, 40, 2, 4, seed=1)
NEW_Q, NEW = gaussian(2, 5, 4, 4, seed=2), gaussian(2, 2, 5, 2, 4, seed=3)
MASK = np.stack([np.arange(40) < 8, np.arange(40) >= 35])  # padded on the right, and on the left


def exactly(keys, values, mask):
    seen = np.concatenate([np.tile(mask[:, None], (1, 5, 1)), np.tile(np.tri(5), (2, 1, 1))], -1)
    whole = [np.concatenate(pair, 1) for pair in zip((keys, values), NEW, strict=True)]
    return jax.nn.dot_product_attention(NEW_Q, *whole, mask=seen[:, None] > 0)


@pytest.mark.parametrize(
    "compress",
    [
        lambda q, k, v: nn.TokenCache.compress(q, k, v, 8, mask=MASK),
        lambda q, k, v: nn.KVCache.compress(k, v, 8, mask=MASK),
    ],
)
@pytest.mark.exhaustive(but="0")
def test_a_jitted_decoding_loop_is_exact_where_the_cache_has_room(compress):
    @jax.jit
    def decode(prefix, queries, new):
        cache = compress(*prefix)

        def step(buffers, t):
            buffers = buffers.at[:, :, t].set(new[:, :, t])
            return buffers, cache.attend(queries[:, t][:, None], *buffers, length=t + 1)[:, 0]

        return jax.lax.scan(step, jnp.full(new.shape, jnp.nan), jnp.arange(5))[1].swapaxes(0, 1)

    padded = [np.where(MASK[..., None, None], x, np.nan) for x in (Q, K, V)]
    assert relative_error(exactly(K, V, MASK), decode(padded, NEW_Q, NEW)) < 1e-4


def test_dropped_tokens_are_folded_into_those_that_are_kept():
    keys, values = K / 2, V / 4 + 3
    cache = nn.TokenCache.compress(Q, keys, values, 16)
    kept = abs(np.asarray(cache.keys)[:, :, None] - keys[:, None]).sum(-1).argmin(2)
    evicted = nn.TokenCache(cache.keys, np.take_along_axis(values, kept[..., None], 1), 0 * kept)
    exact = exactly(keys, values, np.ones((2, 40)))
    errors = [relative_error(exact, each.attend(NEW_Q, *NEW)) for each in (cache, evicted)]
    assert errors[0] < 0.6 * errors[1]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"queries, \(2, 39, 4, 4\), do not fit"):
        nn.TokenCache.compress(Q[:, 1:], K, V, 8)
    with pytest.raises(ValueError, match="count"):
        nn.TokenCache.compress(Q, K, V, 41)
