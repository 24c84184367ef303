"""Registers the kernels that multiply each expert's rows by its weights."""

import itertools
from collections.abc import Hashable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.kernels import cuda
from ragged_compile.kernels.registry import Family, FunctionKernel, Kernel, agree
from ragged_compile.kernels.triton_support import allows_tf32, dot_constants, launch, triton_refusal, triton_reluctance

_BLOCK, _DEPTH = 64, 32


class ExpertCall(NamedTuple):
    """One product of every expert's rows with that expert's weights."""

    rows: Tensor  # They are contiguous, and sorted by expert.
    weights: Tensor  # [experts, inputs, outputs]
    offsets: Tensor  # They are int32. Expert i has the rows from offsets[i] to offsets[i + 1], and later rows give 0.


def _loop_over_experts(call: ExpertCall) -> Tensor:
    rows, weights, offsets = call
    if (gpu := cuda.of(rows.device)) and gpu.is_capturing():
        raise RuntimeError("without Triton, these experts read their row counts on the host")
    products = rows.new_zeros(len(rows), weights.shape[2])
    for weight, (start, end) in zip(weights, itertools.pairwise(offsets.tolist()), strict=True):
        if start < end:
            torch.mm(rows[start:end], weight, out=products[start:end])
    return products


class _GroupedMm(Kernel[ExpertCall]):
    """The kernel that calls torch's `grouped_mm`."""

    name = "grouped_mm"

    def refusal(self, call: ExpertCall) -> str | None:
        # In the cases that are refused here, torch would loop on the host, or raise.
        gpu = cuda.of(call.rows.device) if call.rows.is_cuda else None
        if cuda.is_rocm() or not (gpu and gpu.capability[0] in (9, 10) and call.rows.dtype == torch.bfloat16):
            return "it takes bf16, on sm_90 or sm_100"
        sizes = *call.weights.shape[1:], *(stride for stride in call.weights.stride() if stride != 1)
        return "its rows must be multiples of 16 bytes" if any(size % 8 for size in sizes) else None

    def run(self, call: ExpertCall) -> Tensor:
        rows, weights, offsets = call
        unrouted = torch.arange(len(rows), device=rows.device) >= offsets[-1]
        return F.grouped_mm(rows, weights, offs=offsets[1:].clone()).masked_fill_(unrouted[:, None], 0)


class _Triton(Kernel[ExpertCall]):
    """Our Triton kernel, which reads the experts' row counts on the device."""

    name = "triton"

    def refusal(self, call: ExpertCall) -> str | None:
        return triton_reluctance(call.rows.device) or triton_refusal(call.rows.device, call.rows.dtype)

    def run(self, call: ExpertCall) -> Tensor:
        from ragged_compile.kernels.experts.triton_product import grouped_product

        (rows, weights, offsets), (experts, inputs, outputs) = call, call.weights.shape
        out = rows.new_empty(len(rows), outputs)
        kernel = grouped_product[len(rows) // _BLOCK + experts + 1, -(-outputs // _BLOCK)]
        arguments = rows, weights, out, offsets, experts, len(rows), *weights.stride(), inputs, outputs, _BLOCK, _DEPTH
        launch(rows.device, kernel, *arguments, **dot_constants(rows.dtype, allows_tf32(rows)))
        return out


def _configuration(call: ExpertCall) -> Hashable:
    weights = call.weights
    return tuple(weights.shape), weights.stride(), weights.dtype, weights.device, allows_tf32(weights)


EXPERTS: Family[ExpertCall] = Family(
    "the experts' product",
    [_GroupedMm(), _Triton()],
    FunctionKernel("torch", _loop_over_experts),
    device=lambda call: call.rows.device,
    configuration=_configuration,
    is_right=lambda kernel, trial: agree(kernel.run(trial), EXPERTS.oracle.run(trial)),
    size_class=lambda call: len(call.rows).bit_length() // 3,
)
