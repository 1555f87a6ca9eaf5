"""The two halves of a job, which may run in different processes: reading and computing."""

from collections.abc import Iterator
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


def compute(engine: Engine, batch: Batch) -> Result:
    by_sample = leads_with_samples(engine.module.main)
    if batch.filler and not all(by_sample):
        size = batch.count + batch.filler
        raise InputError(f"the model takes {size} samples at a time, and {batch.count} are left")
    outputs = zip(engine.run(batch.arrays).items(), by_sample, strict=True)
    rows = {
        name: array[: len(array) - batch.filler] if has_samples else array[None]
        for (name, array), has_samples in outputs
    }
    return Result(rows, batch.count)
