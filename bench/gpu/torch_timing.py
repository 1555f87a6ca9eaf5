"""Timing PyTorch as gq is timed: replays of a CUDA graph, between device events."""

import itertools
import timeit
from collections.abc import Callable

import torch
import torch._inductor.config

from bench.gpu.rivals import Timer
from bench.gpu.settings import Settings


def place(settings: Settings) -> str:
    return "cpu" if settings.rehearsal else "cuda"


def compiled(
    function: Callable[..., torch.Tensor], settings: Settings
) -> Callable[..., torch.Tensor]:
    """With frozen weights. `graphed` adds the graph, with no Python around it."""
    if settings.rehearsal:
        return torch.compile(function, backend="aot_eager", dynamic=False)
    torch._dynamo.config.recompile_limit = 256  # one function serves many shapes
    torch._inductor.config.freezing = True
    mode = "max-autotune-no-cudagraphs" if settings.autotune else "default"
    return torch.compile(function, dynamic=False, mode=mode)


@torch.no_grad()
def graphed(call: Callable[[], object], settings: Settings, calls: int = 1) -> Timer:
    """Several `calls` to a graph keep its own launch out of a short kernel's time."""
    if settings.rehearsal:
        return lambda runs: timeit.repeat(torch.no_grad()(call), number=1, repeat=runs)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(calls):
            call()

    # The default keeps alive the tensors that the graph uses.
    def timer(runs: int, _call: object = call) -> list[float]:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(runs + 1)]
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1e3 / calls for start, end in itertools.pairwise(events)]

    return timer
