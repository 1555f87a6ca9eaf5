import ast
import subprocess
import sys
from pathlib import Path

import gq

PACKAGE = Path(gq.__file__).parent
# Each may import those before it. Any part that is not listed sits just under the CLI.
LAYERS = [
    "errors", "files", "cache", "progress", "ir", "ops", "passes", "runtime", "backends",
    "formats", "engine", "quantization", "", "cli", "__main__",
]  # fmt: skip


def height(part):
    return LAYERS.index(part if part in LAYERS else "")


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        names = [alias.name for alias in getattr(node, "names", ()) if isinstance(alias, ast.alias)]
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{name}" for name in names]
        yield from (name.split(".")[1] for name in names if name.startswith("gq."))


def test_imports_run_one_way():
    upward = [
        f"{path.relative_to(PACKAGE)} imports gq.{part}"
        for path in PACKAGE.rglob("*.py")
        for part in imported_parts(path)
        if part != "__version__"
        and height(part) > height(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
    ]
    assert not upward


def test_importing_gq_loads_no_heavy_library():
    code = "import sys, gq; print(*{'numba', 'onnx', 'cupy', 'torch', 'rich'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == ""


def test_every_public_name_resolves():
    assert all(getattr(gq, name) is not None for name in dir(gq) if not name.startswith("_"))
