"""`CURLoRA` beside LoRA, and training with and without `LowRankPenalty`, as Markdown.

python benchmarks/fine_tuning.py [lora] [penalty]

Each run fine-tunes the MLP of distilgpt2's last block on Python's language reference. To be quick,
the softmax runs over the tokens that the text has.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcur import nn

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import decoder

STEPS, KEY, RANK = 96, jax.random.key(0), 128
PARAMS = decoder.load(decoder.GPT2)
LAST = PARAMS["blocks"][-1]
WEIGHTS = {name: LAST[name]["w"] for name in ("up", "down")}
TRAINING, EVALUATION = decoder.load_tokens(decoder.GPT2, batches=24)
VOCABULARY = np.unique([TRAINING, EVALUATION])
TABLE = PARAMS["embedding"][VOCABULARY]


@jax.jit
def before_last_mlp(params, tokens):
    x, (*earlier, last) = decoder.embed(params, tokens), params["blocks"]
    for block in [*earlier, last | {"down": jax.tree.map(jnp.zeros_like, last["down"])}]:
        x, _ = decoder.run_block(block, x)
    return x[:, :-1], jnp.searchsorted(VOCABULARY, tokens[:, 1:])


def prepared(batches):
    """Batches of two windows."""
    found = (before_last_mlp(PARAMS, tokens) for tokens in batches)
    return [(x[i : i + 2], y[i : i + 2]) for x, y in found for i in range(0, len(x), 2)]


TRAINING, EVALUATION = prepared(TRAINING), prepared(EVALUATION[:4])


@jax.jit
def loss(weights, x, labels):
    units = jax.nn.gelu(decoder.normalize(LAST["norm2"], x) @ weights["up"] + LAST["up"]["b"])
    logits = decoder.normalize(PARAMS["norm"], x + units @ weights["down"] + LAST["down"]["b"])
    return optax.softmax_cross_entropy_with_integer_labels(logits @ TABLE.T, labels).mean()


def perplexity(weights):
    return np.exp(np.mean([loss(weights, *batch) for batch in EVALUATION]))


def trained(trainable, as_weights, rate, strength=0):
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, STEPS))
    penalty = nn.LowRankPenalty.init(WEIGHTS, RANK) if strength else None

    @jax.jit
    def step(trainable, state, penalty, batch):
        def objective(trainable):
            weights = as_weights(trainable)
            return loss(weights, *batch) + (strength * penalty.loss(weights) if strength else 0)

        updates, state = optimizer.update(jax.grad(objective)(trainable), state)
        trainable = optax.apply_updates(trainable, updates)
        return trainable, state, penalty.update(trainable) if strength else None

    state = optimizer.init(trainable)
    for batch in TRAINING[:STEPS]:
        trainable, state, penalty = step(trainable, state, penalty, batch)
    return as_weights(trainable)


def lora(rank):
    def factors(W):
        return jax.random.normal(KEY, (len(W), rank)) / len(W) ** 0.5, jnp.zeros((rank, W.shape[1]))

    def as_weights(pairs):
        return {name: WEIGHTS[name] + A @ B for name, (A, B) in pairs.items()}

    return {name: factors(W) for name, W in WEIGHTS.items()}, as_weights


def cur_lora(rank):
    start = {name: nn.CURLoRA.init(KEY, W, rank) for name, W in WEIGHTS.items()}

    def as_weights(cores):
        return {
            name: nn.CURLoRA(w.base, nn.CURMatrix(w.update.left, cores[name], w.update.right))
            for name, w in start.items()
        }

    return {name: w.update.core for name, w in start.items()}, as_weights


def compare_adapters():
    print("\n| adapter | trained numbers | perplexity | best rate |\n|---|---|---|---|")
    for name, (trainable, as_weights), rates in [
        ("LoRA, rank 1", lora(1), (0.01, 0.03, 0.1)),
        ("`CURLoRA`, rank 61", cur_lora(61), (0.001, 0.003, 0.01)),
    ]:
        score, rate = min((perplexity(trained(trainable, as_weights, r)), r) for r in rates)
        size = sum(x.size for x in jax.tree.leaves(trainable))
        print(f"| {name} | {size} | {score:.2f} | {rate} |", flush=True)


def compare_penalties():
    def by_svd(W):
        U, s, Vh = np.linalg.svd(W, full_matrices=False)
        rank = RANK * (sum(W.shape) + RANK) // sum(W.shape)
        return U[:, :rank] * s[:rank] @ Vh[:rank]

    print(f"\n| penalty | dense | then CUR at rank {RANK} | then an SVD of that size |")
    print("|---|---|---|---|")
    for strength in 0, 10:
        weights = trained(WEIGHTS, lambda weights: weights, 0.01 if strength else 0.001, strength)
        ways = (lambda W: W), (lambda W: nn.CURMatrix.from_dense(W, RANK)), by_svd
        cells = (f"{perplexity(jax.tree.map(way, weights)):.2f} |" for way in ways)
        print(f"| {strength} |", *cells, flush=True)


if __name__ == "__main__":
    print(f"Before fine-tuning, the perplexity is {perplexity(WEIGHTS):.2f}.")
    for name in sys.argv[1:] or ("lora", "penalty"):
        {"lora": compare_adapters, "penalty": compare_penalties}[name]()
