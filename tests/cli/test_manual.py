"""The manual's `gq` commands and Python blocks run, with a small model standing in for theirs.

A block right after an HTML comment that begins `<!-- needs` is left out.
"""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import gq
from tests.cli.support import invoke, write_samples

ROOT = Path(__file__).parents[2]
TOPICS = "api", "architecture", "cli", "deploying", "file-format", "onnx", "quantizing"
PAGES = ["README.md", *(f"docs/{name}.md" for name in TOPICS)]
BLOCK = re.compile(r"(<!-- needs[^\n]*\n+)?^```(\w*)\n(.*?)^```", re.M | re.S)
COMMAND = re.compile(r"^(?:\$ )?(?:uv run |[\w./]*/)?(?:gq|python -m gq) (.*)", re.M)


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_samples(tmp_path)
    shutil.copy("model.onnx", "resnet50.onnx")
    gq.save(gq.quantize(gq.load("model.onnx"), dataset="calibration.npz"), "model.gq")
    names, ran = {"images": np.load("images.npz")["input"]}, 0
    for needs, language, code in BLOCK.findall((ROOT / page).read_text("utf-8")):
        if language == "python" and not needs:
            exec(compile(code, page, "exec"), names)
            ran += 1
        elif language in ("sh", "bash", "console") and not needs:
            for line in COMMAND.findall(code.replace("\\\n", "")):
                outcome = invoke(capsys, *shlex.split(line, comments=True))
                assert outcome.status == 0, f"gq {line}: {outcome.err}"
                ran += 1
    assert ran
