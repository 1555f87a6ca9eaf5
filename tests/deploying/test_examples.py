import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*arguments, cwd):
    env = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_DISABLE_TELEMETRY": "1"}
    return subprocess.check_output([sys.executable, *arguments], cwd=cwd, env=env, text=True)


def test_pinned_bits(tmp_path):
    assert "3 passed" in run("-m", "pytest", ROOT / "examples/test_pinned_bits.py", cwd=tmp_path)


@pytest.mark.slow
def test_classify_photo(shared, tmp_path):
    info = pytest.importorskip("timm.data").ImageNetInfo()
    photos = shared / "data" / "imagenet"
    photo = min((photos / "evaluation").iterdir())
    printed = run(ROOT / "examples/classify_photo.py", photos / "calibration", photo, cwd=tmp_path)
    assert info.index_to_description(int(photo.stem)) in printed


@pytest.mark.slow
def test_classify_text(shared, tmp_path):
    pytest.importorskip("transformers")
    sentences = "A warm, funny film.", "A dull and clumsy mess."
    calibration = shared / "data" / "sst2" / "calibration.tsv"
    printed = run(ROOT / "examples/classify_text.py", calibration, *sentences, cwd=tmp_path)
    assert printed.splitlines()[-2:] == [f"POSITIVE  {sentences[0]}", f"NEGATIVE  {sentences[1]}"]
