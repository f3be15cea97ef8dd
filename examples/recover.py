"""Compress a language model, then distil the original into it with optax.

python examples/recover.py [--model NAME] [--budget 0.7] [--steps 200] [--text FILE]
"""

import argparse
import functools
import time

import decoder
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import jaxcur


def distil(teacher, student, batches, rate=2e-4):
    """Train the student's blocks to give the teacher's distribution of each next token."""

    def log_probabilities(params, tokens):
        return jax.nn.log_softmax(decoder.unembed(params, decoder.features(params, tokens)))

    def loss(blocks, teacher, tokens):
        target = jnp.exp(log_probabilities(teacher, tokens))
        return -(target * log_probabilities(teacher | {"blocks": blocks}, tokens)).sum(-1).mean()

    schedule = optax.warmup_cosine_decay_schedule(0, rate, len(batches) // 10, len(batches))
    optimizer = jaxcur.nn.train_only(optax.adam(schedule), "/(w|b)$")  # not the frequencies

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(blocks, state, teacher, tokens):
        updates, state = optimizer.update(jax.grad(loss)(blocks, teacher, tokens), state)
        return optax.apply_updates(blocks, updates), state

    blocks = jax.tree.map(jnp.copy, student["blocks"])  # The student shares unchanged arrays.
    state = optimizer.init(blocks)
    for tokens in tqdm(batches, "distilling", leave=False):
        blocks, state = jax.block_until_ready(step(blocks, state, teacher, tokens))
    return student | {"blocks": blocks}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=decoder.GPT2)
    parser.add_argument("--budget", type=float, default=0.7)
    parser.add_argument("--steps", type=int, default=200, help="of 512 tokens each")
    parser.add_argument("--text")
    arguments = parser.parse_args()
    params = decoder.load(arguments.model)
    training, evaluation = decoder.load_tokens(arguments.model, arguments.text, batches=32)

    small, _ = jaxcur.nn.compress(
        params, arguments.budget, decoder.log_likelihoods, training[:8], only="blocks"
    )
    start, windows = time.perf_counter(), np.concatenate(training)
    recovered = distil(params, small, np.resize(windows, (arguments.steps, 4, decoder.CONTEXT)))
    print(f"Distilled in {time.perf_counter() - start:.0f} s.")
    for name, model in ("dense", params), ("compressed", small), ("recovered", recovered):
        print(f"{name}: perplexity {decoder.perplexity(model, evaluation[:4]):.2f}")
