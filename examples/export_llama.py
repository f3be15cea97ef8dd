"""Compress a Llama-family checkpoint, and write an ordinary one that `transformers` loads.

python examples/export_llama.py OUTPUT [--model NAME_OR_FOLDER] [--budget 0.8] [--text FILE]
"""

import argparse
import json
import shutil
from pathlib import Path

import decoder
import numpy as np
from safetensors.numpy import save_file

import jaxcur


def write_checkpoint(params, config, folder):
    """Write model.safetensors and config.json."""
    tensors = {"model.embed_tokens": params["embedding"], "model.norm": params["norm"]["w"]}
    tensors |= {"lm_head": params["head"]} if "head" in params else {}
    for i, block in enumerate(params["blocks"]):
        for part, name in decoder.LLAMA_NAMES.items():
            w = np.asarray(block[part]["w"])
            if w.ndim == 3:
                w = w.reshape(-1, w.shape[-1]) if part == "out" else w.reshape(len(w), -1)
            tensors[f"model.layers.{i}.{name}"] = w.T

    _, heads, depth = block["query"]["w"].shape
    config = config | {
        "intermediate_size": len(block["down"]["w"]),
        "num_attention_heads": heads,
        "num_key_value_heads": block["key"]["w"].shape[1],
        "head_dim": depth,
        "torch_dtype": "float32",
        "dtype": "float32",
    }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    tensors = {f"{name}.weight": np.ascontiguousarray(x) for name, x in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a folder, which must not exist")
    parser.add_argument("--model", default=decoder.SMOL)
    parser.add_argument("--budget", type=float, default=0.8, help="the share of the blocks to keep")
    parser.add_argument("--text", help="a file of text like that which the model will see")
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists already.")
    # Everything is fetched first, so that a failed download cannot lose the compressed model.
    names = "config.json", "tokenizer.json", "tokenizer_config.json"
    config, *tokenizer = (decoder.file_of(arguments.model, name) for name in names)

    # Llama's config has one width for all MLPs, and derives the frequencies from the heads' depth.
    # transformers also wants a number of heads that divides the model's width, so they stay too.
    small, report = jaxcur.nn.compress(
        decoder.load(arguments.model),
        arguments.budget,
        decoder.log_likelihoods,
        decoder.load_tokens(arguments.model, arguments.text)[0],
        only="blocks",
        narrow="units",
        factor=False,
        equal_widths=True,
        multiple_of=128,
    )
    print(report)
    write_checkpoint(small, json.loads(config.read_text()), arguments.output)
    for file in tokenizer:
        shutil.copyfile(file, arguments.output / file.name)
