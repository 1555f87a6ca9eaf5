"""Loading, saving and exporting models."""

import os
from pathlib import Path
from typing import Any

from gq.errors import FormatError
from gq.files import check_output, replacing
from gq.formats import native
from gq.ir import Expr, Function, IRModule

_PYTORCH = "is a PyTorch checkpoint or another archive, which gq never unpickles; export the model \
with torch.onnx.export, or pass the torch.nn.Module to gq.load"
# Files that are often given in place of a model, by their first bytes.
_MISTAKES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model; run `git lfs pull`",
    b"PK\x03\x04": _PYTORCH,
    b"\x80": _PYTORCH,
    b"<": "is a web page, not a model; download the raw file",
}


def load(source: Any, example_inputs: Any = None) -> IRModule:
    """A model, from the path of an ONNX or .gq file, or from an `onnx.ModelProto`.

    A `torch.nn.Module` loads too, given `example_inputs`. Loading never runs code from a file.
    """
    if isinstance(source, IRModule | Function | Expr):
        return IRModule.from_expr(source)
    if hasattr(source, "state_dict"):
        from gq.formats.pytorch import import_module

        return import_module(source, example_inputs)
    if isinstance(source, str | os.PathLike):
        source = Path(source)
        if _is_native(source):
            return native.from_bytes(source.read_bytes(), str(source))
    elif not hasattr(source, "opset_import"):
        kind = type(source).__name__
        raise FormatError(f"gq loads a path, an onnx.ModelProto or a torch.nn.Module, not {kind}")
    from gq.formats.onnx import import_model

    return import_model(source)


def save(model: IRModule | Function | Expr, path: str | os.PathLike[str]) -> None:
    """Write a .gq file. If that fails, an earlier file at `path` stays whole."""
    check_output(path, ".gq")
    with replacing(path) as scratch:
        scratch.write_bytes(native.to_bytes(IRModule.from_expr(model)))


def export(model: Any, path: str | os.PathLike[str]) -> None:
    """Write ONNX, with int8 layers as QuantizeLinear and DequantizeLinear pairs."""
    from gq.formats.onnx import export_model

    check_output(path, ".onnx", model)
    exported = export_model(load(model))
    with replacing(path) as scratch:
        scratch.write_bytes(exported.SerializeToString())


def _is_native(path: Path) -> bool:
    """True for a .gq file, and False for what may be ONNX."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except IsADirectoryError:
        raise FormatError(f"{path} is a folder; name the .onnx or .gq file itself") from None
    except OSError as error:
        raise FormatError(f"cannot read the model {path}: {error.strerror}") from None
    if not start:
        raise FormatError(f"{path} is empty; copy or save the model again")
    if start.startswith(native.MAGIC):
        return True
    if path.suffix.lower() in (".npz", ".npy"):
        raise FormatError(f"{path} holds arrays, not a model; name an .onnx or .gq file first")
    for signature, problem in _MISTAKES.items():
        if start.startswith(signature):
            raise FormatError(f"{path} {problem}")
    if path.suffix.lower() == ".gq":
        raise FormatError(f"{path} is damaged or not a .gq file; copy or save it again")
    return False
