"""The real flash-linear-attention against the plain recurrence. It must run on the CPU, under TRITON_INTERPRET=1."""

import importlib
from unittest import mock

import torch
import triton.language as tl
from triton.runtime.autotuner import Autotuner

from ragged_compile.kernels.recurrent.delta_rule import DeltaCall, Inputs
from ragged_compile.kernels.recurrent.fla import FlaKernel
from ragged_compile.kernels.recurrent.plan import RecurrentPlan
from tests.support.recurrence import delta_inputs, plain_delta


def check(starts, lengths, is_decode):
    inputs, states = Inputs(*delta_inputs(starts[-1] + lengths[-1])), torch.randn(len(starts), 4, 16, 32)
    plan = None if is_decode else RecurrentPlan(torch.tensor(starts), torch.tensor(lengths))
    out, finals = FlaKernel().run(DeltaCall(inputs, states, True, plan))
    for start, length, state, final in zip(starts, lengths, states, finals, strict=True):
        rows = slice(start, start + length)
        expected = plain_delta(*(x[rows] for x in inputs), state) if length else (out[rows], state)
        torch.testing.assert_close((out[rows], final), expected, atol=2e-3, rtol=2e-3)


def tensor_range(*bounds):
    """The interpreter counts with Python's integers, where this kernel expects Triton's."""
    return (tl.full([], step, tl.int32) for step in range(*bounds))


if __name__ == "__main__":
    importlib.import_module("fla.ops.common.chunk_delta_h").range = tensor_range
    with mock.patch.object(Autotuner, "_bench", return_value=[1.0] * 3), torch.no_grad():  # it would need a device
        check([0, 1], [1, 1], is_decode=True)
        check([0, 70, 73], [70, 0, 10], is_decode=False)
