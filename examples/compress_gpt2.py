"""Compress distilgpt2's blocks to 70% in one call, and save it. Downloads 350 MB once."""

import decoder

import jaxcur

params = decoder.load(decoder.GPT2)
calibration, evaluation = decoder.load_tokens(decoder.GPT2)

small, report = jaxcur.nn.compress(params, 0.7, decoder.log_likelihoods, calibration, only="blocks")
print(report)
jaxcur.save("distilgpt2-70.safetensors", small)

for name, model in ("dense", params), ("compressed", jaxcur.load("distilgpt2-70.safetensors")):
    print(f"{name}: perplexity {decoder.perplexity(model, evaluation):.1f}")
