"""Published ways to compress a decoder's blocks, written from their papers, in float64.

Their results are padded with zeros to the original shapes, which changes no output.
"""

import decoder
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.special

INPUT_OF = {"key": "query", "value": "query", "gate": "up"}
WEIGHTS = "query", "key", "value", "out", "gate", "up", "down"


@jax.jit
def _block_statistics(block, x):
    y, seen = decoder.run_block(block, x)
    q, k, _ = decoder.heads(block, seen["query"], jnp.arange(x.shape[1]))
    sums = {name: jnp.einsum("bti,btj->ij", h, h) for name, h in seen.items()}
    cosines = (x * y).sum(-1) / jnp.linalg.norm(x, axis=-1) / jnp.linalg.norm(y, axis=-1)
    squares = {"q": (q * q).sum((0, 1, 3)), "k": (k * k).sum((0, 1, 3))}
    return y, sums | squares | {"influence": 1 - cosines.mean()}


def statistics(params, batches):
    """For each block of the dense model: its weights' input correlations, and its influence."""
    xs, found = [decoder.embed(params, tokens) for tokens in batches], []
    for block in params["blocks"]:
        xs, parts = zip(*(_block_statistics(block, x) for x in xs), strict=True)
        found.append(jax.tree.map(lambda *terms: np.asarray(sum(terms)), *parts))
        found[-1]["influence"] = found[-1]["influence"] / len(batches)
    return found


def with_blocks(params, blocks):
    return params | {"blocks": jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), blocks)}


def root(C):
    C = np.asarray(C, float)
    return scipy.linalg.cholesky(C + 1e-6 * np.trace(C) / len(C) * np.eye(len(C)))


def whitened_svd(params, stats, share):
    """SVD-LLM (Wang et al., 2024, arXiv 2403.07378), without its fine-tuning."""

    def truncated(w, C):
        W = np.asarray(w, float).reshape(len(C), -1)
        rank, Y = int(share * W.size / sum(W.shape)), root(C) @ W
        if len(W) < W.shape[1]:
            V = np.linalg.qr(Y.T @ np.linalg.eigh(Y @ Y.T)[1][:, -rank:])[0]
        else:
            V = np.linalg.eigh(Y.T @ Y)[1][:, -rank:]
        return np.float32(W @ V @ V.T).reshape(w.shape)

    def compressed(block, s):
        names = (name for name in WEIGHTS if name in block)
        new = {name: truncated(block[name]["w"], s[INPUT_OF.get(name, name)]) for name in names}
        return block | {name: block[name] | {"w": w} for name, w in new.items()}

    return with_blocks(params, list(map(compressed, params["blocks"], stats)))


def modegpt(params, stats, share, temperature):
    """MoDeGPT (Lin et al., 2024, arXiv 2408.09632). Blocks of less influence lose more."""
    influences = np.array([s["influence"] for s in stats], float)
    losses = len(stats) * (1 - share) * scipy.special.softmax(-influences / temperature)
    if losses.max() > 0.8:
        return None
    return with_blocks(params, list(map(_modegpt_block, params["blocks"], stats, 1 - losses)))


def _modegpt_block(block, s, share):
    block = jax.tree.map(np.array, block)

    # The MLP: a Nystrom approximation on the units of the largest ridge leverage, at a ridge of 1.
    C, down = np.asarray(s["down"], float), block["down"]["w"]
    if "leverage" not in s:
        s["leverage"] = 1 - np.diag(scipy.linalg.inv(C + np.eye(len(C))))
    kept = np.argsort(-s["leverage"])[: round(share * len(C))]
    rows = scipy.linalg.cho_solve((root(C[np.ix_(kept, kept)]), False), C[kept] @ down)
    down[:] = 0
    down[kept] = rows

    # Queries and keys: a CR decomposition by the product of norms, in rotary pairs if need be.
    scores = s["q"] * s["k"]
    pairs = 2 if "frequencies" in block else 1
    scores = scores.reshape(len(scores), pairs, -1).sum(1)
    places = np.argsort(np.argsort(-scores))
    for x in block["key"].values():
        x *= np.tile(places < round(share * scores.shape[1]), pairs)

    # Values and outputs: the SVD of their product, or of the values alone if heads share them.
    L, V, out = root(s["query"]), block["value"]["w"], block["out"]["w"]
    rank, group = round(share * V.shape[-1]), len(out) // V.shape[1]
    for h in range(V.shape[1]):
        _, sigma, Vh = np.linalg.svd(L @ V[:, h], full_matrices=False)
        P = Vh[:rank].T @ Vh[:rank]
        if group == 1:
            U = np.linalg.svd(sigma[:, None] * Vh @ out[h], full_matrices=False)[0][:, :rank]
            P = (Vh.T / sigma) @ U @ U.T @ (sigma[:, None] * Vh)
        V[:, h] = V[:, h] @ P  # A bias passes through attention unchanged, so it stays exact.
    return block
