"""The gated delta rule on flash-linear-attention's kernels."""

import functools
import importlib
import importlib.util
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.kernels import cuda
from ragged_compile.kernels.recurrent import plan as tables
from ragged_compile.kernels.recurrent.delta_rule import DeltaCall, Inputs
from ragged_compile.kernels.recurrent.plan import RecurrentPlan
from ragged_compile.kernels.registry import Kernel

_CHUNK_SIZE = 64


@functools.cache
def _installed() -> bool:
    return importlib.util.find_spec("fla") is not None


def _call_fla(name: str, inputs: list[Tensor], state: Tensor, normalize: bool, **layout: Any) -> tuple[Tensor, Tensor]:
    """Calls the library's kernel of that name, on `inputs` that are [batch, tokens, heads, ...]."""
    q, k, v, g, beta = inputs
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    kernel = getattr(importlib.import_module("fla.ops.gated_delta_rule"), name)
    settings = {"initial_state": state.float(), "output_final_state": True, "use_qk_l2norm_in_kernel": normalize}
    return kernel(q, k, v, g=g.float(), beta=beta, **settings, **layout)


def _fla_step(inputs: Inputs, state: Tensor, normalize: bool) -> tuple[Tensor, Tensor]:
    out, state = _call_fla("fused_recurrent_gated_delta_rule", [x[:, None] for x in inputs], state, normalize)
    return out[:, 0], state


def _adjoining(plan: RecurrentPlan, chunk_size: int) -> tuple[Tensor, Tensor, Tensor, Tensor, tuple[Tensor]]:
    """Returns the rows, sequences, offsets and chunks of a layout with no gaps and no empty sequences.

    The library takes no other. It caches by a tensor's identity, so each plan gets new tensors.
    """
    present = plan.lengths.nonzero()[:, 0]
    offsets = F.pad(plan.lengths[present].cumsum(0), (1, 0))
    firsts = torch.arange(0, plan.longest, chunk_size, device="cpu")
    chunks = (firsts < plan.lengths[present, None]).nonzero().contiguous()
    # `derive` moves only tensors to the device, so the offsets in a tuple stay on the host.
    return tables.tokens(plan, plan.longest)[0], present, offsets, chunks, (offsets,)


def _fla_chunked(inputs: Inputs, state: Tensor, normalize: bool, plan: RecurrentPlan) -> tuple[Tensor, Tensor]:
    rows, present, offsets, chunks, (on_host,) = plan.derive(_adjoining, _CHUNK_SIZE, state.device)
    packed = [x.index_select(0, rows)[None] for x in inputs]
    # Left to itself, the library waits for the device twice: to read the offsets, and to send the chunks.
    layout = {"cu_seqlens": offsets, "cu_seqlens_cpu": on_host, "chunk_indices": chunks, "chunk_size": _CHUNK_SIZE}
    out, final = _call_fla("chunk_gated_delta_rule", packed, state[present], normalize, **layout)
    return inputs.v.new_zeros(inputs.v.shape).index_copy_(0, rows, out[0]), state.float().index_copy(0, present, final)


class FlaKernel(Kernel[DeltaCall]):
    """The kernel that calls flash-linear-attention, where it is installed."""

    name = "flash-linear-attention"

    def refusal(self, call: DeltaCall) -> str | None:
        q, k, v = call.inputs[:3]
        if not (cuda.of(v.device) and q.dtype == k.dtype == v.dtype and v.dtype in (torch.float16, torch.bfloat16)):
            return "it takes fp16 and bf16, on a CUDA device"
        return None if _installed() else "it isn't installed"

    def run(self, call: DeltaCall) -> tuple[Tensor, Tensor]:
        return _fla_step(*call[:3]) if call.plan is None else _fla_chunked(*call[:3], call.plan)
