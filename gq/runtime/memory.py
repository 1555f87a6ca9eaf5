"""Placing buffers in one arena, so that those which are never live together share bytes."""

import bisect
from collections.abc import Container, Iterable, Sequence

from gq.runtime.views import Buffer


def plan_arena(
    launches: Sequence[Iterable[Buffer]], outside: Container[Buffer] = (), alignment: int = 256
) -> tuple[dict[Buffer, int], int]:
    """The byte offset of each buffer and the arena's size, given the buffers of each launch.

    Constants and the buffers in `outside` get no place.
    """
    touched = [
        [
            buffer
            for buffer in dict.fromkeys(buffers)
            if buffer.data is None and buffer not in outside
        ]
        for buffers in launches
    ]
    last_use = {buffer: index for index, buffers in enumerate(touched) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    spans: dict[Buffer, tuple[int, int]] = {}
    live: list[tuple[int, int]] = []
    total = 0
    for index, buffers in enumerate(touched):
        for buffer in buffers:
            if buffer not in offsets:
                size = max(-(-buffer.nbytes // alignment), 1) * alignment
                offsets[buffer] = start = _tightest_gap(live, size)
                spans[buffer] = (start, start + size)
                bisect.insort(live, spans[buffer])
                total = max(total, start + size)
        for buffer in buffers:
            if last_use[buffer] == index:
                live.remove(spans[buffer])
    return offsets, total


def _tightest_gap(live: list[tuple[int, int]], size: int) -> int:
    ends = [0, *(end for _, end in live)]
    gaps = [(start - end, end) for end, (start, _) in zip(ends, live, strict=False)]
    return min((gap for gap in gaps if gap[0] >= size), default=(0, ends[-1]))[1]
