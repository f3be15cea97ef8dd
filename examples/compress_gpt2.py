"""Compress distilgpt2's MLPs to 70% in one call, and save it. Downloads 350 MB once."""

import gpt2

import jaxcur

params = gpt2.load_params()
calibration, evaluation = gpt2.load_tokens()

small, report = jaxcur.nn.compress(params, 0.7, gpt2.log_likelihoods, calibration, only="mlp")
print(report)
jaxcur.save("distilgpt2-70.safetensors", small)

for name, model in ("dense", params), ("compressed", jaxcur.load("distilgpt2-70.safetensors")):
    print(f"{name}: perplexity {gpt2.perplexity(model, evaluation):.1f}")
