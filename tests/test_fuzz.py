"""The first few programs of `fuzz.py`."""

import pytest
from fuzz import run_program


@pytest.mark.parametrize("seed", range(8))
def test_program(seed):
    assert not list(run_program(seed, 25))
