"""A grouped matrix product that reads its groups on the device. Importing this module imports Triton."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from ragged_compile.kernels.attention.triton.forward import find_tile


@triton.jit(do_not_specialize=["size"])
def grouped_product(
    rows, weights, out, offsets, experts, size, expert_stride, input_stride, output_stride,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
    UPCAST: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Multiplies one tile of one expert's rows in each program. Rows past the last expert's get zeros."""
    expert, start, end = find_tile(offsets, experts, size, BLOCK)
    if start >= end:
        return
    row, output = (start + tl.arange(0, BLOCK)).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live, columns = (row < end)[:, None], weights + expert.to(tl.int64) * expert_stride + output * output_stride
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for first in range(0, tl.where(expert < experts, INPUTS, 0), DEPTH):
        inputs = first + tl.arange(0, DEPTH)
        x = tl.load(rows + row[:, None] * INPUTS + inputs, live & (inputs < INPUTS), 0.0)
        w = tl.load(columns + inputs[:, None] * input_stride, (inputs < INPUTS)[:, None] & (output < OUTPUTS), 0.0)
        if UPCAST:
            x, w = x.to(tl.float32), w.to(tl.float32)
        total = tl.dot(x, w, total, input_precision=PRECISION)
    tl.store(out + row[:, None] * OUTPUTS + output, total.to(out.dtype.element_ty), live & (output < OUTPUTS))
