"""The interface that the attention kernels share, and helpers for those that call a library."""

import abc

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.kernels import cuda
from ragged_compile.kernels.attention.call import AttentionCall, Config, Gradients
from ragged_compile.kernels.attention.plan import Pattern, Plan
from ragged_compile.kernels.registry import Kernel


class AttentionKernel(Kernel[AttentionCall]):
    """A kernel of ragged attention, which writes its results into the call's tensors."""

    capturable = True  # If true, a captured `run` serves every layout that is later loaded into its static plan.

    def prepare(self, config: Config, plan: Plan) -> None:
        """Updates what the kernel keeps for a static plan that has a new layout. It is called outside any graph."""

    @abc.abstractmethod
    def run(self, call: AttentionCall) -> None:
        """Fills every row of `out`, and of `lse` if given: 0 and -inf where a query sees no key."""

    def backward(self, call: AttentionCall, gradients: Gradients) -> None:
        """Adds the call's gradients to `gradients`. A kernel with no backward must refuse `config.trains`."""
        raise NotImplementedError(self.name)


_MOST_SEGMENTS = 65_535
MAX_HEAD_DIM = 256  # This limits every kernel but torch's.

# The rest of this file is for the library kernels, which take segment offsets rather than intervals.


def library_refusal(config: Config, plan: Plan) -> str | None:
    """Returns why no library's kernel can serve this call, or None if one may."""
    device = cuda.of(config.device)
    if device is None or device.capability < (8, 0) or cuda.is_rocm():
        return "it needs an NVIDIA GPU, sm_80 or later"
    if config.dtype not in (torch.float16, torch.bfloat16):
        return f"it takes fp16 and bf16, not {config.dtype} (cast the model, or use autocast)"
    if max(config.head_dim, config.value_dim) > MAX_HEAD_DIM:
        return f"it takes head sizes up to {MAX_HEAD_DIM}"
    return segments_refusal(config, plan)


def has_too_many_segments(plan: Plan) -> bool:
    """Tells whether the segments overflow an axis of a CUDA grid, along which the libraries' kernels lay them."""
    return len(plan.q_offsets) - 1 > _MOST_SEGMENTS


def segments_refusal(config: Config, plan: Plan) -> str | None:
    """Returns why this call can't be described by segment offsets alone, or None if it can."""
    if has_too_many_segments(plan):
        return f"it takes up to {_MOST_SEGMENTS} segments"
    if plan.pattern is Pattern.INTERVALS:
        return "it takes only whole, causal or sliding segments, and this mask has other intervals"
    if config.biased or config.softcap or config.dropout:
        return "it takes no bias, soft cap or dropout"
    return None


def library_reluctance(plan: Plan) -> str | None:
    copies_a_cache = plan.indexed and plan.k_offsets[-1] > 4 * plan.size
    return "it would copy the cached keys, which Triton reads in place" if copies_a_cache else None


def widened(heads: Tensor, size: int) -> Tensor:
    """Returns `heads` zero-padded to `size`, which changes no score, and with every row on a 16-byte boundary."""
    if heads.shape[2] != size:
        return F.pad(heads, (0, size - heads.shape[2]))
    misaligned = heads.stride(0) % 8 or heads.stride(1) % 8 or heads.storage_offset() % 8
    return heads.clone(memory_format=torch.contiguous_format) if misaligned else heads


def clear_blind_rows(plan: Plan, out: Tensor, lse: Tensor | None) -> None:
    """Writes 0 and -inf for the queries that see no key, since a library leaves rows outside its segments unwritten."""
    if plan.static or plan.has_blind_segment:  # A captured graph can't know on the host which rows they are.
        lo, hi = (bound[: out.shape[0]] for bound in plan.intervals)
        blind = (lo >= hi)[:, None]
        out.masked_fill_(blind[..., None], 0)
        if lse is not None:
            lse.masked_fill_(blind, float("-inf"))
    else:
        clear_filler_rows(plan, out, lse)


def clear_filler_rows(plan: Plan, out: Tensor, lse: Tensor | None) -> None:
    """Writes 0 and -inf for the rows past the last segment, which only fill a bucket."""
    if plan.q_offsets[-1] < out.shape[0]:
        out[plan.q_offsets[-1] :].zero_()
        if lse is not None:
            lse[plan.q_offsets[-1] :].fill_(float("-inf"))
