"""distilgpt2 in plain JAX, and text to run it on."""

import pydoc_data.topics
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

MODEL, HEADS, CONTEXT, BATCH = "distilbert/distilgpt2", 12, 128, 8


def load_params():
    """A flat dict, with names such as "h.0.mlp.c_fc.weight"."""
    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return {
        name.removeprefix("transformer."): jnp.asarray(value)
        for name, value in tensors.items()
        if not name.endswith(".attn.bias")  # a stored causal mask
    }


def load_tokens(path=None, batches=16):
    """Calibration and evaluation batches, from the two halves of a text.

    The default text is the Python language reference that ships with the interpreter (PSF licence).
    """
    text = Path(path).read_text() if path else "\n\n".join(pydoc_data.topics.topics.values())
    paragraphs = dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n"))  # no repeats
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    ids = np.array(tokenizer.encode("\n".join(paragraphs)).ids, np.int32)
    windows = ids[: len(ids) // (2 * CONTEXT) * 2 * CONTEXT].reshape(2, -1, CONTEXT)
    if windows.shape[1] < batches * BATCH:
        raise ValueError(f"The text has {len(ids)} tokens, of {2 * batches * BATCH * CONTEXT}.")
    chosen = np.random.default_rng(0).permutation(windows.shape[1])[: batches * BATCH]
    return [list(half[chosen].reshape(batches, BATCH, CONTEXT)) for half in windows]


def linear(params, name, x):
    return x @ params[f"{name}.weight"] + params[f"{name}.bias"]


def normalize(params, name, x):
    return jax.nn.standardize(x) * params[f"{name}.weight"] + params[f"{name}.bias"]


def attention(params, name, x):
    heads = linear(params, f"{name}.c_attn", x).reshape(*x.shape[:2], 3, HEADS, -1)
    mixed = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
    return linear(params, f"{name}.c_proj", mixed.reshape(x.shape))


def hidden_units(params, name, x):
    return jax.nn.gelu(linear(params, f"{name}.c_fc", x))


def mlp(params, name, x):
    return linear(params, f"{name}.c_proj", hidden_units(params, name, x))


def features(params, tokens, mlp=mlp):
    x = params["wte.weight"][tokens] + params["wpe.weight"][: tokens.shape[1]]
    for block in (f"h.{i}" for i in range(6)):
        x += attention(params, f"{block}.attn", normalize(params, f"{block}.ln_1", x))
        x += mlp(params, f"{block}.mlp", normalize(params, f"{block}.ln_2", x))
    return normalize(params, "ln_f", x)


def log_likelihoods(params, tokens):
    """The log probability of each token after the first, given those before it."""
    logits = features(params, tokens)[:, :-1] @ params["wte.weight"].T
    chosen = jnp.take_along_axis(logits, tokens[:, 1:, None], -1)[..., 0]
    return chosen - jax.nn.logsumexp(logits, -1)


def perplexity(params, batches):
    return float(np.exp(-np.mean([jax.jit(log_likelihoods)(params, batch) for batch in batches])))
