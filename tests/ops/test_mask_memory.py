"""Planning a mask that is read by value takes at most twice the mask's own memory."""

import subprocess
import sys

import pytest

MEASURE = """
import resource, torch, ragged_compile
from tests.support.models import Layer, keep_of

torch.set_grad_enabled(False)
layer = ragged_compile.compile(Layer(8, heads=1), compiler="eager")

def inputs(rows, columns):
    keep = keep_of([columns] + [columns // 8] * (rows - 1))
    return torch.randn(rows, columns, 8), keep[:, None, None].repeat(1, 1, columns, 1)

layer(*inputs(3, 40))
x, mask = inputs(16, 2048)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
layer(x, mask)
assert ragged_compile.stats(layer).packed_calls == 2
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / mask.numel())
"""


@pytest.mark.thorough
def test_a_ready_made_mask():
    assert float(subprocess.run([sys.executable, "-c", MEASURE], stdout=subprocess.PIPE, check=True).stdout) <= 2
