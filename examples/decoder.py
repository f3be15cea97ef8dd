"""GPT-2 and Llama checkpoints from Hugging Face as one plain JAX model, and text to run it on.

The code reads every size from the weights, and each block holds its own rotary frequencies, so that
`compress` can shrink all of it.
"""

import json
import pydoc_data.topics
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import Tokenizer

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, BATCH = 128, 8
LLAMA_NAMES = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "norm1": "input_layernorm",
    "norm2": "post_attention_layernorm",
}


def file_of(model, name):
    """A file of a model that is in a folder, or on the hub."""
    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


def load(model):
    """The parameters in float32. Each layer is a dict with a weight "w", and perhaps a bias "b"."""
    config = json.loads(file_of(model, "config.json").read_text())
    with safe_open(file_of(model, "model.safetensors"), "np") as file:
        read = {"gpt2": _gpt2, "llama": _llama}[config["model_type"]]
        params = read(lambda name: file.get_tensor(name).astype(np.float32), config)
    return jax.tree.map(jnp.asarray, params)


def _gpt2(tensor, config):
    def layer(name):
        return {key[0]: tensor(f"transformer.{name}.{key}") for key in ("weight", "bias")}

    def block(name, heads=config["n_head"]):
        fused, out = layer(f"{name}.attn.c_attn"), layer(f"{name}.attn.c_proj")
        fused = {key: x.reshape(*x.shape[:-1], 3, heads, -1) for key, x in fused.items()}
        parts = enumerate(("query", "key", "value"))
        others = {"up": "mlp.c_fc", "down": "mlp.c_proj", "norm1": "ln_1", "norm2": "ln_2"}
        return (
            {part: {key: x[..., i, :, :] for key, x in fused.items()} for i, part in parts}
            | {"out": out | {"w": out["w"].reshape(heads, -1, len(out["b"]))}}
            | {part: layer(f"{name}.{own}") for part, own in others.items()}
        )

    return {
        "embedding": tensor("transformer.wte.weight"),
        "positions": tensor("transformer.wpe.weight"),
        "blocks": [block(f"h.{i}") for i in range(config["n_layer"])],
        "norm": layer("ln_f"),
    }


def _llama(tensor, config):
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        raise ValueError("This example has no scaled rotary positions.")
    if config.get("attention_bias") or config.get("mlp_bias") or config["rms_norm_eps"] != 1e-5:
        raise ValueError("This example has no biases for Llama, and its norms' epsilon is 1e-5.")
    width = config["hidden_size"]
    depth = config.get("head_dim") or width // config["num_attention_heads"]
    frequencies = (rope | config)["rope_theta"] ** -np.arange(0, 1, 2 / depth)

    def block(name):
        w = {part: tensor(f"{name}.{own}.weight").T for part, own in LLAMA_NAMES.items()}
        w |= {part: w[part].reshape(width, -1, depth) for part in ("query", "key", "value")}
        w |= {"out": w["out"].reshape(-1, depth, width)}
        by_head = np.tile(np.float32(frequencies), (w["key"].shape[1], 1))
        return {part: {"w": x} for part, x in w.items()} | {"frequencies": by_head}

    return {
        "embedding": tensor("model.embed_tokens.weight"),
        "blocks": [block(f"model.layers.{i}") for i in range(config["num_hidden_layers"])],
        "norm": {"w": tensor("model.norm.weight")},
    } | ({} if config["tie_word_embeddings"] else {"head": tensor("lm_head.weight")})


def load_tokens(model, path=None, batches=8, context=CONTEXT):
    """Two lists of batches, from the two halves of a text.

    The default text is the Python language reference that ships with the interpreter (PSF licence).
    """
    text = Path(path).read_text() if path else "\n\n".join(pydoc_data.topics.topics.values())
    paragraphs = dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n"))  # no repeats
    tokenizer = Tokenizer.from_file(str(file_of(model, "tokenizer.json"))).compile()
    ids = np.array(tokenizer.encode("\n".join(paragraphs)).ids, np.int32)
    windows = ids[: len(ids) // (2 * context) * 2 * context].reshape(2, -1, context)
    if windows.shape[1] < batches * BATCH:
        raise ValueError(f"The text has {len(ids)} tokens, of {2 * batches * BATCH * context}.")
    chosen = np.random.default_rng(0).permutation(windows.shape[1])[: batches * BATCH]
    return [list(half[chosen].reshape(batches, BATCH, context)) for half in windows]


def biased(layer, y):
    return y + layer["b"] if "b" in layer else y


def normalize(layer, x):
    """Layer normalisation if there is a bias, and otherwise RMS normalisation."""
    x = x - x.mean(-1, keepdims=True) if "b" in layer else x
    return biased(layer, x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * layer["w"])


def heads(block, x, positions):
    """The queries, keys and values, of shape (..., tokens, key heads, query heads each, depth)."""
    q, k, v = (
        biased(block[part], jnp.tensordot(x, block[part]["w"], 1))
        for part in ("query", "key", "value")
    )
    q, k, v = (y.reshape(*k.shape[:-1], -1, y.shape[-1]) for y in (q, k, v))
    if "frequencies" not in block:
        return q, k, v
    angles = positions[..., None, None, None] * block["frequencies"][:, None]

    def rotated(y):
        (a, b), cos, sin = jnp.split(y, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    return rotated(q), rotated(k), v


def attend(q, k, v):
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, k[..., 0, :]) / q.shape[-1] ** 0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -1e30))
    return jnp.einsum("bhgqk,bkhd->bqhgd", weights, v[..., 0, :])


def run_block(block, x, attend=attend, start=0):
    """The block's output, and what its weights multiply."""
    seen = {"query": normalize(block["norm1"], x)}
    mixed = attend(*heads(block, seen["query"], start + jnp.arange(x.shape[1])))
    seen["out"] = mixed.reshape(*x.shape[:2], -1)
    x += biased(block["out"], seen["out"] @ block["out"]["w"].reshape(-1, x.shape[-1]))
    seen["up"] = normalize(block["norm2"], x)
    units = biased(block["up"], seen["up"] @ block["up"]["w"])
    gated = "gate" in block
    seen["down"] = (
        jax.nn.silu(seen["up"] @ block["gate"]["w"]) * units if gated else jax.nn.gelu(units)
    )
    return x + biased(block["down"], seen["down"] @ block["down"]["w"]), seen


def embed(params, tokens):
    x = params["embedding"][tokens]
    return x + params["positions"][: tokens.shape[1]] if "positions" in params else x


def features(params, tokens):
    x = embed(params, tokens)
    for block in params["blocks"]:
        x, _ = run_block(block, x)
    return normalize(params["norm"], x)


def unembed(params, x):
    return x @ params.get("head", params["embedding"]).T


def score(params, x, tokens):
    """From the features, the log probability of each token after the first."""
    logits = unembed(params, x[:, :-1])
    chosen = jnp.take_along_axis(logits, tokens[:, 1:, None], -1)[..., 0]
    return chosen - jax.nn.logsumexp(logits, -1)


def log_likelihoods(params, tokens):
    return score(params, features(params, tokens), tokens)


def perplexity(params, batches):
    return float(np.exp(-np.mean([jax.jit(log_likelihoods)(params, batch) for batch in batches])))
