"""A job on Ray Data: tasks read batches, and a pool of actors holds an engine each."""

import logging
import os
import pickle
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from gq.engine import Engine, build
from gq.errors import ConfigError, Error
from gq.formats.datasets.sources import list_files
from gq.ir import IRModule
from gq.jobs.tasks import Result, compute, read_batches

# Ray Data moves tables. Each row here is one batch, one result or one error, pickled.
type Rows = dict[str, np.ndarray]
_FILES_PER_READER = 1024
_BLOCK_BYTES = 1 << 16


def results_on_ray(
    module: IRModule,
    data: Any,
    device: str,
    threads: int | None,
    batch_size: int | None,
    workers: int,
) -> Generator[Result, None, None]:
    """Results in the order of the samples. Ray restarts a dead worker and repeats its work."""
    if not isinstance(data, str | os.PathLike):
        raise ConfigError("on Ray, the data must be a file or folder that every worker can read")
    files = list_files(Path(data).absolute(), module)
    parts = [files[i : i + _FILES_PER_READER] for i in range(0, len(files), _FILES_PER_READER)]
    with _connected() as ray:
        gpus = int(ray.cluster_resources().get("GPU", 0))
        on_gpu = device.startswith("cuda") or (device == "auto" and gpus > 0)
        cpus = int(ray.cluster_resources().get("CPU", 0))
        threads = threads or max(cpus // workers, 1)
        if workers > gpus if on_gpu else workers * threads > cpus:
            raise ConfigError(
                f"Ray has {cpus} CPUs and {gpus} GPUs, too few for {workers} workers with "
                f"{'a GPU' if on_gpu else f'{threads} threads'} each"
            )
        model = ray.put(module)
        dataset = ray.data.from_items([{"item": pickle.dumps(part)} for part in parts])
        dataset.context.execution_options.preserve_order = True
        dataset.context.enable_progress_bars = False
        dataset.context.target_max_block_size = _BLOCK_BYTES
        # Readers reserve almost nothing, or engines on every CPU would starve them.
        dataset = dataset.map_batches(
            _read, batch_size=1, fn_args=(model, batch_size, on_gpu), num_cpus=0.01
        ).map_batches(
            Worker,
            batch_size=1,
            fn_constructor_args=(model, device, threads),
            compute=ray.data.ActorPoolStrategy(size=workers),
            **({"num_gpus": 1} if on_gpu else {"num_cpus": threads - 0.1}),
        )
        yield from (_unpack(row["item"]) for row in dataset.iter_rows())


class Worker:
    """An actor. It builds at its first batch, so that an error reaches the user as it is."""

    def __init__(self, model: Any, device: str, threads: int) -> None:
        self._request = _fetch(model), device, threads
        self._engine: Engine | None = None

    def __call__(self, rows: Rows) -> Rows:
        try:
            self._engine = self._engine or build(*self._request)
            [result] = compute(self._engine, [_unpack(rows["item"][0])])
            return _pack(result)
        except Error as error:
            return _pack(error)


def _read(rows: Rows, model: Any, batch_size: int | None, on_gpu: bool) -> Iterator[Rows]:
    try:
        files = _unpack(rows["item"][0])
        yield from map(_pack, read_batches(_fetch(model), files, batch_size, on_gpu))
    except Error as error:
        yield _pack(error)


def _pack(item: object) -> Rows:
    return {"item": np.array([pickle.dumps(item)], object)}


def _unpack(packed: bytes) -> Any:
    item = pickle.loads(packed)
    if isinstance(item, Error):
        raise item
    return item


def _fetch(reference: Any) -> IRModule:
    import ray

    return ray.get(reference)


@contextmanager
def _connected() -> Iterator[ModuleType]:
    """Ray as the caller started it, or else the cluster at `$RAY_ADDRESS` or a local one."""
    try:
        import ray
        import ray.data
    except ImportError:
        raise ConfigError("Ray Data is missing; install gq with its `ray` extra") from None
    if ray.is_initialized():
        yield ray
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    local = {"address": "local", "_node_ip_address": "127.0.0.1", "include_dashboard": False}
    place: dict[str, Any] = local if os.environ.get("RAY_ADDRESS", "local") == "local" else {}
    ray.init(**place, logging_level=logging.ERROR, log_to_driver=False)
    try:
        yield ray
    finally:
        ray.shutdown()
