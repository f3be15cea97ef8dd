"""No block of code in the docs goes unrun."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_every_block_is_a_doctest_or_a_line_of_ci(page):
    script = (ROOT / ".ci" / "run").read_text()
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "sh":
            assert all(line.split("#")[0].strip() in script for line in block.splitlines())
        else:
            assert block.startswith(">>> ")
            assert "SKIP" not in block
