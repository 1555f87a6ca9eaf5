"""Fresh installs, used from outside the checkout. These need a package index."""

import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
ENV = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, **options):
    return subprocess.run(command, env=ENV, text=True, capture_output=True, **options)


def succeed(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    if not shutil.which("uv"):
        pytest.skip("uv builds and installs the package")
    folder = tmp_path_factory.mktemp("wheel")
    succeed("uv", "build", "--wheel", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def test_the_wheel_is_whole(wheel):
    names = {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}
    assert {"py.typed", "LICENSE", "digits.onnx", "digits.npz", "ptx.cuh"} <= names


@pytest.mark.parametrize(
    ("python", "source", "extra"),
    [
        ("3.14", "wheel", ""),
        ("3.14", "git", "[cuda13]"),
        ("3.15", "wheel", "[cuda13]"),
        ("3.15", "git", ""),
    ],
)
def test_demo_and_selftest_run(wheel, python, source, extra, tmp_path):
    if run("uv", "python", "find", "--no-project", python).returncode:
        pytest.skip(f"Python {python} is not on the path")
    succeed("uv", "venv", "--no-project", "--python", python, tmp_path / "venv")
    url = wheel.as_uri() if source == "wheel" else f"git+{ROOT.as_uri()}"
    succeed("uv", "pip", "install", "--python", tmp_path / "venv", f"gq-runtime{extra} @ {url}")
    program = tmp_path / "venv" / "bin" / "gq"
    assert "int8 is" in succeed(program, "demo", cwd=tmp_path)
    report = succeed(program, "selftest", cwd=tmp_path)
    assert "checks passed" in report
    assert ("cupy-cuda13x" if extra else "`cuda13` extra") in report
    if "no NVIDIA card" in report:
        refusal = run(program, "demo", "--device", "cuda", cwd=tmp_path)
        assert refusal.returncode == 1
        assert refusal.stderr.startswith("gq: error: no NVIDIA GPU")
