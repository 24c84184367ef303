import pytest

from tests.gpu.context import Context


@pytest.fixture
def context(request):
    context = Context()
    with context.entered(times=request.path.name == "test_speed.py"):
        if context.gpu.capability < (8, 0) and "quick" not in request.node.get_closest_marker("part").args[0]:
            pytest.skip("the longer stages need sm_80 or later")
        yield context
        context.synchronize()  # a kernel's fault shows only once it has run
