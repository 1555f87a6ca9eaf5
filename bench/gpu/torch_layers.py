"""Single int8 layers on cuDNN and on `torch._int_mm`."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bench.gpu.rivals import Timer
from bench.gpu.settings import Settings
from bench.gpu.torch_timing import compiled, graphed, place

Makers = dict[str, Callable[[], Timer]]

_CALLS = 10  # in a graph, as when gq profiles a launch
_MOST_PLANS = 8
_MOST_LOOPED_PRODUCTS = 96


def _bytes(settings: Settings, *shape: int) -> torch.Tensor:
    return torch.randint(-127, 128, shape, dtype=torch.int8, device=place(settings))


def _scale_and_bias(settings: Settings, channels: int, depth: int) -> list[torch.Tensor]:
    spread = torch.rand(2, channels, device=place(settings)) + 0.5
    return [spread[0] / (128 * math.sqrt(depth)), spread[1].clone()]


def _requantized(sums: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return (sums * scale + bias).round().clamp(0, 127).to(torch.int8)


def _int_dense(x: torch.Tensor, w: torch.Tensor, *affine: torch.Tensor) -> torch.Tensor:
    return _requantized(torch._int_mm(x, w.T), *affine)


def _int_matmuls(a: torch.Tensor, b: torch.Tensor, *affine: torch.Tensor) -> torch.Tensor:
    return _requantized(
        torch.stack([torch._int_mm(x, w.T) for x, w in zip(a, b, strict=True)]), *affine
    )


def _both_ways(
    function: Callable[..., torch.Tensor], operands: list[torch.Tensor], settings: Settings
) -> Makers:
    def timer(form: Callable[..., torch.Tensor]) -> Timer:
        return graphed(partial(form, *operands), settings, _CALLS)

    return {
        "_int_mm": lambda: timer(function),
        "_int_mm, compiled": lambda: timer(compiled(function, settings)),
    }


def _allowed(m: int, n: int, k: int) -> tuple[int, int, int]:
    """The least sizes from these up that `_int_mm` takes."""
    return max(m, 17), -(-n // 8) * 8, -(-k // 8) * 8


def dense(batch: int, settings: Settings, *, m: int, n: int, k: int) -> Makers:
    m, n, k = _allowed(batch * m, n, k)
    operands = [_bytes(settings, m, k), _bytes(settings, n, k), *_scale_and_bias(settings, n, k)]
    return _both_ways(_int_dense, operands, settings)


def batch_matmul(batch: int, settings: Settings, *, b: int, m: int, n: int, k: int) -> Makers:
    """`_int_mm` has no batch, so it loops. An fp16 `bmm`, which users would take, runs too."""
    m, n, k = _allowed(m, n, k)
    left, right = _bytes(settings, batch * b, m, k), _bytes(settings, batch * b, n, k)
    halves = left.half() / 128, right.half().mT / 128
    makers = {"fp16 bmm": lambda: graphed(partial(torch.bmm, *halves), settings, _CALLS)}
    if batch * b <= _MOST_LOOPED_PRODUCTS:
        makers |= _both_ways(
            _int_matmuls, [left, right, *_scale_and_bias(settings, n, k)], settings
        )
    return makers


def cube(batch: int, settings: Settings, *, side: int) -> Makers:
    operands = [_bytes(settings, side, side), _bytes(settings, side, side)]
    return _both_ways(lambda x, w: torch._int_mm(x, w.T), operands, settings)


def conv2d(batch: int, settings: Settings, **sizes: int) -> Makers:
    return {"cuDNN int8": partial(_cudnn, batch, settings, **sizes)}


def _cudnn(
    batch: int, settings: Settings, *, c: int, h: int, w: int, k: int, r: int, **geometry: int
) -> Timer:
    """The fastest of its best plans that gives the right output. Few channels are padded."""
    import cudnn

    stride, pad, groups = (geometry[key] for key in ("stride", "pad", "groups"))
    channels = c if groups > 1 else 4 if c < 4 else -(-c // 16) * 16
    x = _bytes(settings, batch, h, w, channels).permute(0, 3, 1, 2)
    weight = _bytes(settings, k, r, r, channels // groups).permute(0, 3, 1, 2)
    affine = [
        v.view(1, 1, 1, k).permute(0, 3, 1, 2)
        for v in _scale_and_bias(settings, k, weight[0].numel())
    ]
    sums = torch.conv2d(x[:1].double(), weight.double(), None, stride, pad, 1, groups)
    expected = _requantized(sums, *affine)
    y = _bytes(settings, batch, *expected.shape[2:], k).permute(0, 3, 1, 2)

    handle = cudnn.create_handle()
    graph, tensors = _cudnn_graph(handle, [x, weight, *affine], y, stride, pad)

    def run(index: int, workspace: torch.Tensor) -> None:
        cudnn.set_stream(handle, torch.cuda.current_stream().cuda_stream)
        graph.execute_plan_at_index(tensors, workspace, index, handle)

    timers = []
    for index in range(min(graph.get_execution_plan_count(), _MOST_PLANS)):
        with contextlib.suppress(RuntimeError, cudnn.cudnnGraphNotSupportedError):
            graph.build_plan_at_index(index)
            workspace = _bytes(settings, max(graph.get_workspace_size_plan_at_index(index), 1))
            y.zero_()
            run(index, workspace)
            if (y[:1].int() - expected).abs().max() <= 1:
                timers.append(graphed(partial(run, index, workspace), settings, _CALLS))
    if not timers:
        raise ValueError("it has no working plan for this layer")
    return min(timers, key=lambda timer: min(timer(7)))


def _cudnn_graph(
    handle: Any, operands: list[torch.Tensor], y: torch.Tensor, stride: int, pad: int
) -> tuple[Any, dict[Any, torch.Tensor]]:
    import cudnn

    types = cudnn.data_type
    graph = cudnn.pygraph(
        handle=handle, intermediate_data_type=types.FLOAT, compute_data_type=types.FLOAT
    )
    x, weight, scale, bias = described = [graph.tensor_like(operand) for operand in operands]
    geometry = {"padding": [pad] * 2, "stride": [stride] * 2, "dilation": [1, 1]}
    sums = graph.conv_fprop(image=x, weight=weight, compute_data_type=types.INT32, **geometry)
    sums.set_data_type(types.INT32)
    result = graph.relu(input=graph.bias(input=graph.mul(a=sums, b=scale), bias=bias))
    result.set_output(True).set_data_type(types.INT8)
    result.set_dim(list(y.shape)).set_stride(list(y.stride()))
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.check_support()
    return graph, {**dict(zip(described, operands, strict=True)), result: y}


PEERS: dict[str, Callable[..., Makers]] = {
    "conv2d": conv2d,
    "dense": dense,
    "batch_matmul": batch_matmul,
    "cube": cube,
}
