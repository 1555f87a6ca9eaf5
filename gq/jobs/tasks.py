"""The two halves of a job, which may run in different processes: reading and computing."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gq.engine import Engine
from gq.errors import InputError
from gq.formats.datasets import Batch, stream_batches
from gq.ir import IRModule
from gq.jobs.splitting import BatchSizer, leads_with_samples, samples_are_independent


@dataclass(frozen=True)
class Result:
    """The outputs for `count` samples. One that has no axis of samples gains an axis of one."""

    rows: dict[str, np.ndarray]
    count: int


def read_batches(model: IRModule, data: Any, size: int | None, on_gpu: bool) -> Iterator[Batch]:
    sizer = BatchSizer(model.main, on_gpu) if size is None else lambda _: size
    return stream_batches(data, model, sizer, whole=not samples_are_independent(model.main))


def compute(engine: Engine, batches: Iterable[Batch]) -> Iterator[Result]:
    """On a GPU, each batch crosses to the card while the one before it is computed."""
    by_sample = leads_with_samples(engine.module.main)
    pending: deque[Batch] = deque()

    def submit(batch: Batch) -> dict[str, np.ndarray]:
        if batch.filler and not all(by_sample):
            raise InputError(
                f"the model takes {batch.count + batch.filler} samples at a time, "
                f"and {batch.count} are left"
            )
        pending.append(batch)
        return batch.arrays

    for outputs in engine.run_batches(map(submit, batches)):
        batch = pending.popleft()
        rows = {
            name: array[: len(array) - batch.filler] if has_samples else array[None]
            for (name, array), has_samples in zip(outputs.items(), by_sample, strict=True)
        }
        yield Result(rows, batch.count)
