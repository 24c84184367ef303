import pytest

from tests.gpu.context import Context


@pytest.fixture
def context():
    context = Context()
    with context.entered():
        yield context
        context.synchronize()  # a kernel's fault shows only once it has run
