import pytest

from streamiforest.service import application
from tests.service.harness import run_in_thread


@pytest.fixture(autouse=True)
def skip_kernel_warmup(monkeypatch):
    """It saves only latency. The tests that start a process still run it."""
    monkeypatch.setattr(application, "compile_kernels", lambda _: None)


@pytest.fixture
def client():
    with run_in_thread() as service_client:
        yield service_client
