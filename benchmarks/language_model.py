"""Perplexity of a language model with smaller blocks and no fine-tuning, as Markdown.

python benchmarks/language_model.py OTHER_TEXT [--model NAME] [--text FILE] [--shares 0.8 0.7 0.5]
"""

import argparse
import resource
import sys
import time
from pathlib import Path

import numpy as np

import jaxcur

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import decoder
import language_baselines as baselines

TEMPERATURES = np.inf, 0.3  # MoDeGPT gets the better of these in each cell


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", help="a text from another source than the calibration's")
    parser.add_argument("--model", default=decoder.GPT2)
    parser.add_argument("--text", help="a text file; by default, Python's language reference")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.8, 0.7, 0.5])
    arguments = parser.parse_args()
    params = decoder.load(arguments.model)
    calibration, same = decoder.load_tokens(arguments.model, arguments.text)
    texts = same[-2:], decoder.load_tokens(arguments.model, arguments.other)[1][-2:]

    def scores(params):
        return np.array([decoder.perplexity(params, text) for text in texts])

    results = {}
    for share in arguments.shares:
        start = time.perf_counter()
        small, _ = jaxcur.nn.compress(
            params, share, decoder.log_likelihoods, calibration, only="blocks", progress=False
        )
        seconds, peak = time.perf_counter() - start, resource.getrusage(0).ru_maxrss / 1e6
        results[share] = scores(small)
        print(f"{share:.0%}: {seconds:.0f} s, {peak:.1f} GB, {results[share]}", flush=True)
        del small

    dense, stats = scores(params), baselines.statistics(params, calibration)
    print(
        f"\nThe dense model has {dense[0]:.2f} on the same source, and {dense[1]:.2f} on the other."
    )
    print(
        "\n| kept | text | whitened SVD | MoDeGPT | `compress` | rise over SVD's | over MoDeGPT's |"
    )
    print("|---" * 7 + "|")
    for share, ours in results.items():
        svd = scores(baselines.whitened_svd(params, stats, share))
        variants = (baselines.modegpt(params, stats, share, t) for t in TEMPERATURES)
        modegpt = np.min([scores(variant) for variant in variants if variant], axis=0)
        for i, text in enumerate(("same", "other")):
            cells = [f"{x[i]:.4g}" for x in (svd, modegpt, ours)]
            cells += [f"{(ours[i] - dense[i]) / (x[i] - dense[i]):.2f}" for x in (svd, modegpt)]
            print(f"| {share:.0%} | {text} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
