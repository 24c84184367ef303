import pytest

from tests.null_gpu import device

collect_ignore_glob = [] if device.IS_RUNNING else ["test_*.py"]
LEAST_CARDS = {"test_decoding.py": (8, 0), "test_host_work.py": (8, 0), "test_kernels.py": (9, 0)}


@pytest.fixture(autouse=True)
def gpu(request):
    """In place of the simulator. A broken rule of CUDA's fails the test."""
    with device.installed() as null:
        if null.capability < LEAST_CARDS.get(request.path.name, (0, 0)):
            pytest.skip("this file tests what only later cards have")
        null.work_of_a_read = 0  # or every call of these small models would count as too small
        yield null
    assert not device.take_faults()
