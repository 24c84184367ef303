import pytest

from tests.gpu.context import Context


@pytest.fixture
def context(request):
    context = Context()
    with context.entered(times=request.path.name == "test_speed.py"):
        yield context
        context.synchronize()  # a kernel's fault shows only once it has run
