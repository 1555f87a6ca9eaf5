import re
from pathlib import Path

import pytest

import gq

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["relay.md", "passes.md"])
def test_the_examples_run(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.M | re.S)
    assert blocks
    names = {}
    for block in blocks:
        exec(compile(block, page, "exec"), names)


def test_gq_exports_every_tensor_operator():
    builders = {
        name
        for name, value in vars(gq.op).items()
        if "frontend" in getattr(value, "__module__", "")
    }
    assert len(builders) > 80 and builders <= set(dir(gq))
