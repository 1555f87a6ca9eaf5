"""A job from start to finish: a model, a dataset, and an .npz of the outputs."""

import os
import zipfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from gq.engine import build
from gq.errors import InputError, check_count
from gq.files import check_output, replacing
from gq.formats.datasets import count_samples
from gq.formats.datasets.sources import list_files
from gq.formats.datasets.writing import GrowingArray
from gq.formats.models import load
from gq.ir import Function, IRModule
from gq.jobs.splitting import leads_with_samples
from gq.jobs.tasks import Result, compute, read_batches
from gq.progress import Progress, silent


def run_dataset(
    model: Any,
    data: Any,
    output: str | os.PathLike[str],
    *,
    device: str = "auto",
    threads: int | None = None,
    batch_size: int | None = None,
    ray_workers: int = 0,
    progress: Progress = silent,
) -> int:
    """Run `model` over `data` in flat memory, write an .npz, and return the number of samples.

    `data` takes the same forms as a calibration dataset. The file is keyed by output name, and
    replaces an earlier one only when it is complete. With `ray_workers`, that many engines share
    the work on Ray Data, and `data` must be a path that every worker can read.
    """
    check_count("batch_size", batch_size)
    check_count("ray_workers", ray_workers or None)
    module = load(model)
    files = list_files(Path(data), module) if isinstance(data, str | os.PathLike) else []
    check_output(output, ".npz", model, *(f for f in files if f.suffix.lower() == ".npz"))
    if ray_workers:
        from gq.jobs.distributed import results_on_ray

        results = results_on_ray(module, data, device, threads, batch_size, ray_workers)
    else:
        results = _results(module, data, device, threads, batch_size)
    with closing(results):
        reported = _reported(results, count_samples(data, module), progress)
        return _write(reported, module.main, Path(output))


def _results(
    module: IRModule, data: Any, device: str, threads: int | None, batch_size: int | None
) -> Generator[Result, None, None]:
    engine = build(module, device, threads)
    yield from compute(engine, read_batches(module, data, batch_size, engine.device == "cuda"))


def _reported(results: Iterable[Result], total: int | None, progress: Progress) -> Iterator[Result]:
    done = 0
    progress("Running", done, total)
    for result in results:
        yield result
        done += result.count
        progress("Running", done, total)


def _write(results: Iterable[Result], function: Function, path: Path) -> int:
    samples = None
    with replacing(path) as scratch, ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(scratch, "w"))
        arrays = {
            name: stack.enter_context(closing(GrowingArray(scratch.parent)))
            for name in function.output_names
        }
        for result in results:
            samples = (samples or 0) + result.count
            for name, rows in result.rows.items():
                arrays[name].append(rows)
        if samples is None:
            raise InputError("the data is empty, so there is nothing to run")
        for name, has_samples in zip(arrays, leads_with_samples(function), strict=True):
            arrays[name].write_to(archive, name, unwrap_lone_row=not has_samples)
    return samples
