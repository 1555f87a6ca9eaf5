"""A `torch.nn.Module`, by way of PyTorch's own ONNX exporter."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gq.errors import ConfigError, UnsupportedError
from gq.formats.onnx import import_model
from gq.ir import Function, IRModule


def import_module(module: Any, example_inputs: Any) -> IRModule:
    """The module in evaluation mode. Its inputs are named after the arguments of `forward`.

    `example_inputs` is a tensor or array, a tuple of them, or a dict of them by argument. The batch
    stays dynamic wherever the module allows, and so does the length of a sequence of token ids.
    """
    if example_inputs is None:
        raise ConfigError("a torch.nn.Module needs example inputs: gq.load(module, (images,))")
    training = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        program = _export(module, example_inputs)
    finally:
        for layer, was_training in training.items():
            layer.training = was_training
    _name_axes(program)
    # A file can keep its weights outside the protobuf, whose size is limited to 2 GiB.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        program.save(path, external_data=True)
        main = import_model(path).main
    return IRModule.from_expr(Function(main.params, main.body))  # with plain output names


def _name_axes(program: Any) -> None:
    """The exporter numbers dynamic axes, and messages read better with words."""
    names: dict[str, str] = {}
    for value in program.model.graph.inputs:
        for size, word in zip(value.shape, ("batch", "sequence"), strict=False):
            if not isinstance(size, int):
                is_taken = word in names.values()
                names.setdefault(size.value, f"{value.name}_{word}" if is_taken else word)
    program.rename_axes(names)


def _export(module: Any, example_inputs: Any) -> Any:
    import torch

    by_name = isinstance(example_inputs, Mapping)
    if not by_name:
        several = isinstance(example_inputs, tuple | list)
        example_inputs = dict(enumerate(example_inputs if several else [example_inputs]))
    examples = {key: _as_example(value) for key, value in example_inputs.items()}
    if all(x.shape[:1] == (1,) for x in examples.values() if isinstance(x, torch.Tensor)):
        attempts = [{key: _doubled(x) for key, x in examples.items()}, examples]
    else:
        attempts = [examples]
    for attempt in attempts:
        axes = {key: _dynamic_axes(value) for key, value in attempt.items()}
        try:
            return torch.onnx.export(
                module,
                () if by_name else tuple(attempt.values()),
                kwargs=attempt if by_name else None,
                dynamic_shapes=axes if by_name else tuple(axes.values()),
                dynamo=True,
                verbose=False,
            )
        except ImportError as error:
            raise UnsupportedError(f"{error}; run `pip install onnxscript`") from error
        except torch.onnx.OnnxExporterError as error:
            failure = error.__cause__ or error
    reason = str(failure).strip().partition("\n")[0]
    raise UnsupportedError(f"PyTorch cannot export {type(module).__name__}: {reason}") from failure


def _as_example(value: Any) -> Any:
    import torch

    if not isinstance(value, np.ndarray):
        return value
    return torch.tensor(value, dtype=torch.float32 if value.dtype == np.float64 else None)


def _doubled(value: Any) -> Any:
    """The exporter takes a size of 1 for a constant, so a lone sample is given twice."""
    import torch

    return torch.cat([value, value]) if isinstance(value, torch.Tensor) else value


def _dynamic_axes(value: Any) -> dict[int, Any] | None:
    import torch

    if not isinstance(value, torch.Tensor):
        return None
    is_tokens = value.ndim == 2 and not value.is_floating_point()
    return dict.fromkeys(range(2 if is_tokens else min(value.ndim, 1)), torch.export.Dim.AUTO)
