"""The GPU layer without a GPU: on a fake one, and against the real CuPy's signatures."""

import inspect
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from gq.backends.cuda.driver import detection
from gq.errors import DeviceError
from tests.cuda import fake_gpu


def test_scenarios_on_a_fake_gpu():
    scenarios = Path(__file__).with_name("gpu_scenarios.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(scenarios)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def public_names(namespace):
    return [name for name in vars(namespace) if not name.startswith("_")]


def test_the_fake_has_nothing_that_cupy_lacks():
    cupy = pytest.importorskip("cupy")
    fake = fake_gpu.fake_cupy()
    pairs = [
        (fake, cupy),
        (fake.cuda, cupy.cuda),
        (fake.cuda.runtime, cupy.cuda.runtime),
        (fake.cuda.memory, cupy.cuda.memory),
        (fake.cuda.Event, cupy.cuda.Event),
        (fake.ndarray, cupy.ndarray),
    ]
    for ours, real in pairs:
        assert [name for name in public_names(ours) if not hasattr(real, name)] == []
    assert set(public_names(fake.cuda.Stream)) - set(dir(cupy.cuda.Stream)) == {
        "queue",
        "work_until",
    }
    assert fake.cuda.runtime.memcpyDefault == cupy.cuda.runtime.memcpyDefault


@pytest.mark.parametrize("name", ["memcpyAsync", "memsetAsync", "streamWaitEvent", "setDevice"])
def test_the_fake_takes_arguments_in_cupys_order(name):
    real = getattr(pytest.importorskip("cupy").cuda.runtime, name)
    declared = re.findall(r"(\w+)[,)]", re.sub(r", [^,]*=[^)]*", "", real.__doc__.split("\n")[0]))
    ours = inspect.signature(getattr(fake_gpu.fake_cupy().cuda.runtime, name))
    assert list(ours.parameters) == declared


def pci_device(root, vendor, kind):
    folder = root / "sys/bus/pci/devices" / f"{vendor}-{kind}"
    folder.mkdir(parents=True)
    (folder / "vendor").write_text(f"{vendor}\n")
    (folder / "class").write_text(f"{kind}\n")


def test_a_gpu_is_present_even_without_its_driver(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    pci_device(tmp_path, "0x8086", "0x030000")
    pci_device(tmp_path, "0x10de", "0x040300")
    assert not detection.gpu_present(tmp_path)
    pci_device(tmp_path, "0x10de", "0x030200")
    assert detection.gpu_present(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not detection.gpu_present(tmp_path)


def failing_cupy(status, version):
    def count():
        raise fake_gpu.CUDARuntimeError(status)

    runtime = SimpleNamespace(
        CUDARuntimeError=fake_gpu.CUDARuntimeError,
        getDeviceCount=count,
        driverGetVersion=lambda: version,
    )
    return SimpleNamespace(cuda=SimpleNamespace(runtime=runtime))


@pytest.mark.parametrize(
    ("cupy", "present", "message"),
    [
        (None, True, "cannot be used: CuPy is missing; install gq with its `cuda13` extra"),
        (failing_cupy(35, 12_040), True, r"for CUDA 12\.4, is too old.*`cuda12`"),
        (failing_cupy(35, 0), True, "driver is missing; install it"),
        (failing_cupy(3, 13_000), True, "use the 'spawn' start method"),
        (failing_cupy(35, 0), False, "no NVIDIA GPU was found.*device='cpu'"),
    ],
)
def test_an_unusable_gpu_comes_with_its_remedy(monkeypatch, cupy, present, message):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(detection, "gpu_present", lambda: present)
    with pytest.raises(DeviceError, match=message):
        detection.usable_cupy(0)
