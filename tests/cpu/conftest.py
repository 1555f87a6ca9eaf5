import pytest

from gq.backends.cpu.isa import supported


@pytest.fixture(params=[isa.name for isa in supported()])
def isa(request, monkeypatch):
    """Engines built in the test use each instruction set that this processor has."""
    monkeypatch.setenv("GQ_CPU_ISA", request.param)
    return request.param
