"""A few programs of `fuzz.py`: one for each driver."""

import pytest
from fuzz import run_program
from fuzz_judges import JUDGES


@pytest.mark.parametrize("seed", [1, *range(3, 4 * len(JUDGES) - 4, 4)])
def test_program(seed):
    assert not list(run_program(seed, 20))
