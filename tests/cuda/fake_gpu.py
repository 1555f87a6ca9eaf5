"""A GPU made of the emulator, behind a stand-in for CuPy and a stub of libcuda.

gq's GPU layer, NVRTC and cuda.bindings run unchanged on it. Its streams are as lazy as CUDA allows:
work is done only when something waits for it, so a missing dependency gives a wrong result.
The stub cannot be unloaded, so only a process of its own may call `install`.
"""

import ctypes
import functools
import itertools
import subprocess
import sys
import tempfile
import weakref
from collections import deque
from ctypes import POINTER, c_int, c_int64, c_uint, c_uint64, c_void_p
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from gq.backends.cuda.driver import H100, Buffer, Launch, cubin, emulator, host_abi, nvrtc
from gq.backends.cuda.driver.gpu import GpuDriver
from gq.backends.cuda.driver.tensor_map import TensorMap, Tiles, Windows

CARDS = 2
CAPACITY = 1 << 28
DRIVER_VERSION = 13_020  # gq leaves its tensor maps alone
OVERLAP_ATTRIBUTE = 6


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


class OutOfMemoryError(MemoryError):
    pass


machine = SimpleNamespace(
    emulator=emulator.EmulatorDriver(replace(H100, multiprocessors=4)),
    allocations=weakref.WeakSet(),
    freed=[],
    streams={},
    current_streams=[],
    events=weakref.WeakValueDictionary(),
    handles=itertools.count(0x1000),
    sources={},
    functions={},
    launches=[],
    index=0,
)


class Memory:
    def __init__(self, size):
        if size > CAPACITY:
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
        self.buffer = machine.emulator.allocate(size)
        self.ptr = self.buffer.address
        machine.allocations.add(self)


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self.ptr = next(machine.handles)
        machine.events[self.ptr] = self

    def record(self, stream=None):
        self.stream, self.position = stream, stream.queued

    @property
    def done(self):
        return self.stream.finished >= self.position

    def synchronize(self):
        self.stream.work_until(self.position)


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        self.ptr, self.device_id = 0 if null else next(machine.handles), machine.index
        self.work, self.queued, self.finished, self.captured = deque(), 0, 0, None
        machine.streams[self.ptr] = self

    def __enter__(self):
        assert self.device_id == machine.index, "the stream belongs to another card"
        machine.current_streams.append(self)
        return self

    def __exit__(self, *_):
        machine.current_streams.pop()

    def queue(self, work):
        if self.captured is not None:
            self.captured.append(work)
        else:
            self.work.append(work)
            self.queued += 1

    def work_until(self, position):
        while self.finished < position:
            self.work.popleft()()
            self.finished += 1

    def synchronize(self):
        assert self.captured is None
        self.work_until(self.queued)

    def record(self, event=None):
        event.record(self)
        return event

    def wait_event(self, event):
        self.queue(functools.partial(event.stream.work_until, event.position))

    def begin_capture(self, mode=None):
        self.captured = []

    def end_capture(self):
        captured, self.captured = self.captured, None
        return SimpleNamespace(launch=lambda stream: [stream.queue(work) for work in captured])


class Array:
    """A contiguous array on the card."""

    __cuda_array_interface__ = None

    def __init__(self, shape, dtype):
        self.shape, self.dtype, self.card = tuple(shape), np.dtype(dtype), machine.index
        self.nbytes = int(np.prod(shape)) * self.dtype.itemsize
        self.data = Memory(self.nbytes)

    def __dlpack_device__(self):
        return 2, self.card

    def __dlpack__(self):
        raise NotImplementedError

    def astype(self, dtype, order="K", copy=True):
        assert dtype == self.dtype
        return self

    def set(self, values):
        """Queue a copy on the current stream."""
        values = values.copy()
        current_stream().queue(lambda: machine.emulator.upload(self.data.buffer, values))

    def get(self):
        current_stream().synchronize()
        values = np.empty(self.shape, self.dtype)
        machine.emulator.download(self.data.buffer, values)
        return values


def current_stream():
    return machine.current_streams[-1] if machine.current_streams else machine.streams[0]


def pinned_memory(size):
    """Spoilt when it is freed, as the pool would give it to someone else."""
    storage = (ctypes.c_char * size)()
    handle = np.frombuffer(storage, np.uint8)
    weakref.finalize(
        handle, lambda: machine.freed.append((storage, ctypes.memset(storage, 0x55, size)))
    )
    return handle


def memcpy_async(dst, src, size, kind, stream):
    machine.streams[stream].queue(lambda: ctypes.memmove(dst, src, size))


def memset_async(ptr, value, size, stream):
    machine.streams[stream].queue(lambda: ctypes.memset(ptr, value, size))


def properties(device):
    card = machine.emulator.device
    return {
        "name": b"Fake H100",
        "major": 9,
        "minor": 0,
        "multiProcessorCount": card.multiprocessors,
        "sharedMemPerBlockOptin": card.shared_bytes_per_block,
        "sharedMemPerMultiprocessor": card.shared_bytes_per_multiprocessor,
        "l2CacheSize": card.l2_bytes,
    }


def fake_cupy():
    runtime = SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        getDeviceCount=lambda: CARDS,
        getDevice=lambda: machine.index,
        setDevice=lambda device: setattr(machine, "index", device),
        getDeviceProperties=properties,
        driverGetVersion=lambda: DRIVER_VERSION,
        memcpyDefault=4,
        memcpyAsync=memcpy_async,
        memsetAsync=memset_async,
        streamWaitEvent=lambda stream, event: machine.streams[stream].wait_event(
            machine.events[event]
        ),
    )
    cuda = SimpleNamespace(
        runtime=runtime,
        memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
        MemoryPool=lambda: SimpleNamespace(malloc=Memory, free_bytes=lambda: 0),
        Stream=Stream,
        Event=Event,
        get_current_stream=current_stream,
        get_elapsed_time=lambda start, end: float(end.position - start.position),
        alloc_pinned_memory=pinned_memory,
    )
    return SimpleNamespace(cuda=cuda, ndarray=Array, empty=Array, from_dlpack=lambda x: x.array)


# ---- libcuda, with the layouts of cuda.h


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_uint64),
        ("attributes", POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


def read(element, address, count=1):
    return tuple((element * count).from_address(address))


def cuModuleLoadData(module, image, *_):
    header = ctypes.string_at(image, 64)  # it holds the offsets of the file's last parts
    alike = (key for key in list(machine.sources) if key.startswith(header))
    [known] = [key for key in alike if ctypes.string_at(image, len(key)) == key]
    handle = c_uint64.from_address(module).value = next(machine.handles)
    machine.functions[handle] = SimpleNamespace(**machine.sources[known], shared_limit=48 << 10)


def cuModuleGetFunction(function, module, name, *_):
    assert ctypes.string_at(name).decode() == machine.functions[module].source.entry
    c_uint64.from_address(function).value = module


def cuFuncGetAttribute(value, attribute, *_):
    assert c_int(attribute).value == 1
    c_int.from_address(value).value = 0


def cuFuncSetAttribute(function, attribute, value, *_):
    assert c_int(attribute).value == 8
    machine.functions[function].shared_limit = c_int(value).value


def cuLaunchKernelEx(config, function, parameters, *_):
    config, function = LaunchConfig.from_address(config), machine.functions[function]
    assert config.shared_bytes <= function.shared_limit
    sizes = cubin.parameters(function.cubin)
    pointers = read(c_uint64, parameters, len(sizes))
    values = tuple(map(np.void, map(ctypes.string_at, pointers, sizes)))
    attributes = [(a.id, a.value[0]) for a in config.attributes[: config.attribute_count]]
    overlaps = attributes == [(OVERLAP_ATTRIBUTE, 1)]
    grid, block = tuple(config.grid), tuple(config.block)
    launch = Launch(function.source, grid, block, values, config.shared_bytes, overlaps)
    machine.launches.append(launch)
    machine.streams[config.stream].queue(lambda: run_anywhere(launch))


def run_anywhere(launch):
    """The arguments are plain bytes by now, so the kernel may touch any allocation."""
    machine.emulator.compile([launch.source])
    regions = [emulator._region(memory.buffer) for memory in machine.allocations]
    prepared = machine.emulator._prepare(launch)
    machine.emulator._launch(replace(prepared, regions=(host_abi.Region * len(regions))(*regions)))


def encode(out, dtype, rank, base, shape, strides, transfer, interleave, swizzle):
    assert (out % 64, c_int(dtype).value, c_int(rank).value, c_int(interleave).value) == (
        0,
        0,
        4,
        0,
    )
    layout = read(c_uint64, shape, 4), read(c_uint64, strides, 3), 16 << c_int(swizzle).value
    tensor = TensorMap(Buffer(base, 0, None), *layout, transfer)
    ctypes.memmove(out, host_abi.encode_tensor_map(tensor), 128)


def cuTensorMapEncodeTiled(*arguments):
    box, steps, interleave, swizzle = arguments[6:10]
    assert read(c_uint, steps, 4) == (1, 1, 1, 1)
    encode(*arguments[:6], Tiles(read(c_uint, box, 4)), interleave, swizzle)


def cuTensorMapEncodeIm2col(*arguments):
    lower, upper, channels, pixels, steps, interleave, swizzle = arguments[6:13]
    corners = read(c_int, lower, 2), read(c_int, upper, 2)
    windows = Windows(
        c_int(channels).value, c_int(pixels).value, *corners, read(c_uint, steps, 4)[1:3]
    )
    encode(*arguments[:6], windows, interleave, swizzle)


def cuGetProcAddress_v2(symbol, function, *_):
    """Newer bindings find every other call through this one."""
    found = getattr(ctypes.CDLL("libcuda.so.1"), ctypes.string_at(symbol).decode(), None)
    c_void_p.from_address(function).value = ctypes.cast(found, c_void_p).value


CALLS = (
    cuGetProcAddress_v2,
    *(cuModuleLoadData, cuModuleGetFunction, cuFuncGetAttribute, cuFuncSetAttribute),
    *(cuLaunchKernelEx, cuTensorMapEncodeTiled, cuTensorMapEncodeIm2col),
)
WORDS = 15  # the most arguments that any of them has
Hook = ctypes.CFUNCTYPE(c_int, *[c_int64] * WORDS)


def as_hook(call):
    def hook(*arguments):
        try:
            call(*arguments)
        except Exception:
            sys.excepthook(*sys.exc_info())
            return 1
        return 0

    return Hook(hook)


def load_stub():
    declared = ", ".join(f"long a{i}" for i in range(WORDS))
    passed = ", ".join(f"a{i}" for i in range(WORDS))
    text = "".join(
        f"int (*{name}_hook)({declared});\n"
        f"int {name}({declared}) {{ return {name}_hook({passed}); }}\n"
        for name in (call.__name__ for call in CALLS)
    )
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/libcuda.so.1"
        command = ["g++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path, "-xc", "-"]
        subprocess.run(command, input=text.encode(), check=True)
        library = ctypes.CDLL(path)
    hooks = list(map(as_hook, CALLS))
    for call, hook in zip(CALLS, hooks, strict=True):
        c_void_p.in_dll(library, f"{call.__name__}_hook").value = ctypes.cast(hook, c_void_p).value
    return library, hooks


@functools.cache
def install():
    compile_cubin = nvrtc.compile_cubin

    def remembering(source, arch):
        compiled = compile_cubin(source, arch)
        machine.sources[compiled.image] = {"source": source, "cubin": compiled}
        return compiled

    nvrtc.compile_cubin = remembering
    Stream(null=True)
    sys.modules["cupy"] = fake_cupy()
    return load_stub()


class FakeGpuDriver(GpuDriver):
    """Installs the fake wherever it is opened, which includes the examiner's process."""

    def __init__(self, index=0):
        install()
        super().__init__(index)
