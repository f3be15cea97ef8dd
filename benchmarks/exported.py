"""Check a folder that `examples/export_llama.py` wrote, and time it beside the original.

python benchmarks/exported.py FOLDER [ORIGINAL]

It needs torch and transformers.
"""

import sys
import timeit
from pathlib import Path

import jax
import numpy as np
import torch
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import decoder

folder, original = sys.argv[1], [*sys.argv, decoder.SMOL][2]
params = decoder.load(folder)
tokens = np.random.default_rng(0).integers(len(params["embedding"]), size=(4, 128))
ours = jax.jit(lambda p: decoder.unembed(p, decoder.features(p, tokens)))(params)

torch.set_grad_enabled(False)
models = [AutoModelForCausalLM.from_pretrained(x, dtype=torch.float32) for x in (original, folder)]
ids = torch.tensor(tokens).long()
difference = abs(models[1](ids).logits.numpy() - ours).max()
print(f"The logits differ by at most {difference:.1e}, and the largest is {abs(ours).max():.0f}.")

# With a tied embedding, each parameter takes one multiplication for each token.
operations = models[0].num_parameters() / models[1].num_parameters()
for name, x in ("4 x 128 tokens", ids), ("one token", ids[:1, :1]):
    times = [[timeit.timeit(lambda: m(x), number=1) for m in models] for _ in range(9)]  # noqa: B023
    before, after = x.numel() / np.median(times, 0)
    print(f"{name}: {before:.1f} -> {after:.1f} tokens a second, {after / before:.2f}x;", end=" ")
    print(f"operations fall {operations:.2f}x")
