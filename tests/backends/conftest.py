import pytest

from gq.backends.cuda.driver.gpu import gpu_present


@pytest.fixture(params=["interpreter", "cpu", "emulator", *(["cuda"] if gpu_present() else [])])
def device(request):
    return request.param
