"""Each companion method beside what it stands in for, on real and on large data. Prints Markdown.

python benchmarks/apps.py [NAME ...]
"""

import json
import os
import subprocess
import sys
import time
import warnings

import app_cases
import numpy as np
from app_cases import CASES


def measure(name, large, ours):
    """{contestant: (warm seconds, quality)}, for jaxcur's or for the others."""
    if (case := getattr(app_cases, name)(large)) is None:
        return "", {}
    title, quality, contestants = case
    results = {}
    for contestant, run in contestants.items():
        if contestant.startswith("jaxcur") == ours:
            times = []
            while len(times) < 1 + ours or (sum(times[ours:]) < 1 and len(times) < 9):
                start, found = time.perf_counter(), run()
                getattr(found, "block_until_ready", lambda: None)()
                times.append(time.perf_counter() - start)
            score = quality(found)
            results[contestant] = (
                np.median(times[ours:]),
                score if isinstance(score, str) else f"{score:.3g}",
            )
    return title, results


def in_own_process(name, large, ours, **environment):
    command = [sys.executable, __file__, "--one", name, str(large), str(ours)]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def main(names):
    print(
        "| method | contestant | real: quality | large: quality | large: ms |\n" + "|---" * 5 + "|"
    )
    for name in names or [case.__name__ for case in CASES]:
        real = in_own_process(name, 0, 1)[1] | in_own_process(name, 0, 0)[1]
        title, large = in_own_process(name, 1, 1)
        runs = [
            in_own_process(name, 1, 0, OPENBLAS_NUM_THREADS=n, OMP_NUM_THREADS=n)[1] for n in "12"
        ]
        large |= {peer: min(run[peer] for run in runs) for peer in runs[0]}
        heading, scores = (
            f"{name.replace('_', ' ')}: {title}",
            [score for _, score in real.values()],
        )
        for i, (contestant, (seconds, score)) in enumerate(large.items()):
            cells = (
                heading * (i == 0),
                contestant,
                scores[i] if scores else "",
                score,
                f"{1e3 * seconds:.0f}",
            )
            print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(measure(sys.argv[2], *map(int, sys.argv[3:]))))
    else:
        main(sys.argv[1:])
