"""How far each compressed cache moves a language model's predictions, as Markdown.

python benchmarks/caches.py [--text FILE] [--model NAME]
"""

import argparse
import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxcur import nn

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import decoder

PREFIX, CONTINUATION, SEQUENCES = 448, 64, 8


def exact(keys, values):
    return nn.TokenCache(keys, values, jnp.zeros(keys.shape[:-1]))


def evicted(q, k, v, share, window):
    """Half are the latest tokens. The rest got most attention from the last `window` queries."""
    count, q = (
        int(share * PREFIX),
        q[:, -window:].reshape(len(q), window, k.shape[2], -1, k.shape[3]),
    )
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, k) / k.shape[-1] ** 0.5
    causal = jnp.tri(window, PREFIX, PREFIX - window, bool)
    mass = jax.nn.softmax(jnp.where(causal, scores, -1e30)).sum((2, 3))
    kept = jax.lax.top_k(mass.at[..., -(count // 2) :].set(jnp.inf), count)[1].mT[..., None]
    return exact(*(jnp.take_along_axis(x, kept, 1) for x in (k, v)))


def streaming(q, k, v, share):
    kept = np.r_[:4, 4 - int(share * PREFIX) : 0]
    return exact(k[:, kept], v[:, kept])


def truncated(q, k, v, share):
    def best(x):
        X = x.reshape(len(x), PREFIX, -1)
        rank = int(share * X[0].size / sum(X.shape[1:]))
        V = jnp.linalg.eigh(X.mT @ X)[1][..., -rank:]
        return (X @ V @ V.mT).reshape(x.shape)

    return exact(*jax.lax.map(best, jnp.stack([k, v])))


def factored(q, k, v, share):
    width = k[0, 0].size
    return nn.KVCache.compress(
        k, v, int(max(np.roots([1, PREFIX + width, -share * PREFIX * width])))
    )


def selected(q, k, v, share):
    depth = k.shape[-1]  # The offsets count toward the size.
    return nn.TokenCache.compress(q, k, v, int(share * PREFIX * 2 * depth / (2 * depth + 1)))


METHODS = {
    "first 4 and latest tokens (StreamingLLM)": streaming,
    "latest and most attended tokens (H2O)": functools.partial(evicted, window=PREFIX),
    "the same, by the last 32 queries (SnapKV)": functools.partial(evicted, window=32),
    "truncated SVD": truncated,
    "`KVCache`": factored,
    "`TokenCache`": selected,
}


def flat(x):
    return x.reshape(*x.shape[:2], -1, x.shape[-1])


@jax.jit
def prefill(block, x):
    y, seen = decoder.run_block(block, x)
    return y, list(map(flat, decoder.heads(block, seen["query"], jnp.arange(PREFIX))))


@jax.jit
def continued(block, x, cache):
    return decoder.run_block(block, x, lambda *qkv: cache.attend(*map(flat, qkv)), PREFIX)[0]


def predictor(params, tokens):
    """A function from a way to compress the prefix to the log probabilities after it."""
    x, prefixes = decoder.embed(params, tokens), []
    before = x[:, :PREFIX]
    for block in params["blocks"]:
        before, heads = prefill(block, before)
        prefixes.append(heads)

    def predict(compress):
        y, compress = x[:, PREFIX:], jax.jit(compress)
        for block, heads in zip(params["blocks"], prefixes, strict=True):
            y = continued(block, y, compress(*heads))
        return jax.nn.log_softmax(decoder.unembed(params, decoder.normalize(params["norm"], y)))

    return predict


def divergence(p, q):
    return float((jnp.exp(p) * (p - q)).sum(-1).mean())


def load(model, text):
    batch = decoder.load_tokens(model, text, 1, PREFIX + CONTINUATION)[1][0]
    predict = predictor(decoder.load(model), batch[:SEQUENCES])
    return predict, predict(lambda q, k, v: exact(k, v))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text")
    parser.add_argument("--model", default=decoder.SMOL)
    predict, reference = load(**vars(parser.parse_args()))
    print("| cache | 25% | 10% |\n|---|---|---|")
    for name, method in METHODS.items():
        results = (predict(functools.partial(method, share=share)) for share in (0.25, 0.1))
        print(f"| {name} |", *(f"{divergence(reference, x):.3f} |" for x in results), flush=True)
