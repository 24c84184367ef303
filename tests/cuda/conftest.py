import pytest

from tests.null_gpu import device

collect_ignore_glob = [] if device.IS_RUNNING else ["test_*.py"]


@pytest.fixture(autouse=True)
def gpu():
    """In place of the simulator. A broken rule of CUDA's fails the test."""
    with device.installed() as null:
        null.work_of_a_read = 0  # or every call of these small models would count as too small
        yield null
    assert not device.take_faults()
