"""Bounds on the loop steps that an accelerator pays for, and on the products that it tunes."""

import contextlib
import re
from unittest import mock

import jax
import numpy as np
import pytest
from emulation import branches_of
from jax import lax
from reference import with_spectrum

import jaxcur

M, N, RANK = 2000, 1800, 256
i = np.arange(1.0, 601)
SPECTRA = [1 / i, 0 * i + 1, 0.97**i, 1 / i[:100]]
BODY_POSITIONS = {"while_loop": 1, "fori_loop": 2, "scan": 0, "map": 0}


@contextlib.contextmanager
def counting_steps(steps):
    """Trace loops whose every step appends to the list."""

    def counted(loop, position):
        def run(*arguments, **options):
            def body(*state):
                jax.debug.callback(lambda: steps.append(None))
                return arguments[position](*state)

            return loop(*arguments[:position], body, *arguments[position + 1 :], **options)

        return run

    loops = {name: counted(getattr(lax, name), at) for name, at in BODY_POSITIONS.items()}
    with mock.patch.multiple(lax, **loops):
        yield


@pytest.mark.parametrize(
    ("platform", "method", "usual", "most", "products"),
    [("tpu", "auto", 50, 150, 30), ("tpu", "fast", 15, 40, 12), ("cuda", "auto", 50, 150, 30)],
)
@pytest.mark.exhaustive(but="tpu-auto")
def test_a_preset_takes_few_steps_and_products(platform, method, usual, most, products):
    steps, counts = [], []
    with branches_of(platform), counting_steps(steps):
        function = jax.jit(lambda A: jaxcur.cur(A, RANK, method=method))
        lowered = function.lower(jax.ShapeDtypeStruct((M, N), "f4"))
    compiled = lowered.compile()
    for spectrum in SPECTRA:
        steps.clear()
        jax.block_until_ready(compiled(with_spectrum(M, N, spectrum)))
        jax.effects_barrier()
        counts.append(len(steps))
    assert 0 < counts[0] <= usual
    assert max(counts) <= most
    distinct = set(re.findall(r"dot_general .*?, (contracting_dims.*)", lowered.as_text()))
    assert 0 < len(distinct) <= products
