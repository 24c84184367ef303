"""Runs the gated delta rule on flash-linear-attention's kernels where they serve, and else on torch's own ops."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.core import stats
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.kernels import cuda
from ragged_compile.kernels.attention import oracle
from ragged_compile.kernels.recurrent import delta_rule
from ragged_compile.kernels.recurrent import plan as tables
from ragged_compile.kernels.recurrent.delta_rule import Inputs
from ragged_compile.kernels.recurrent.plan import Spans

Form = Callable[..., tuple[Tensor, Tensor]]
_verdicts: dict[Any, Remark | None] = {}  # by configuration: its fault, or None if it passed


@functools.cache
def _installed() -> bool:
    return importlib.util.find_spec("fla") is not None


def _call_fla(
    name: str, inputs: list[Tensor], state: Tensor, normalize: bool, **layout: Tensor
) -> tuple[Tensor, Tensor]:
    """`inputs` are [batch, tokens, heads, ...]."""
    q, k, v, g, beta = inputs
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    kernel = getattr(importlib.import_module("fla.ops.gated_delta_rule"), name)
    settings = {"initial_state": state.float(), "output_final_state": True, "use_qk_l2norm_in_kernel": normalize}
    return kernel(q, k, v, g=g.float(), beta=beta, **settings, **layout)


def _fla_step(inputs: Inputs, state: Tensor, normalize: bool) -> tuple[Tensor, Tensor]:
    out, state = _call_fla("fused_recurrent_gated_delta_rule", [x[:, None] for x in inputs], state, normalize)
    return out[:, 0], state


def _adjoining(spans: Spans, longest: int) -> tuple[Tensor, Tensor, Tensor]:
    """It takes no gaps and no empty sequences. It caches by a tensor's identity, so each plan's are new."""
    present = spans.lengths.nonzero()[:, 0]
    return tables.tokens(spans, longest)[0], present, F.pad(spans.lengths[present].cumsum(0), (1, 0))


def _fla_chunked(inputs: Inputs, state: Tensor, normalize: bool, spans: Spans) -> tuple[Tensor, Tensor]:
    rows, present, offsets = spans.derive(_adjoining, spans.longest, state.device)
    packed = [x.index_select(0, rows)[None] for x in inputs]
    out, final = _call_fla("chunk_gated_delta_rule", packed, state[present], normalize, cu_seqlens=offsets)
    return inputs.v.new_zeros(inputs.v.shape).index_copy_(0, rows, out[0]), state.float().index_copy(0, present, final)


def _fault(fast: Form, expected: tuple[Tensor, Tensor], arguments: tuple[Any, ...]) -> str | None:
    try:
        pairs = zip(fast(*arguments), expected, strict=True)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"flash-linear-attention failed ({type(error).__name__}: {error})"
    agrees = all(oracle.agree(*(x.to(expected[0].dtype) for x in pair)) for pair in pairs)
    return None if agrees else "flash-linear-attention disagrees with the plain form"


def _best(fast: Form, plain: Form, inputs: Inputs, state: Tensor, normalize: bool, *rest: Any) -> tuple[Tensor, Tensor]:
    """The first use of a configuration is checked against the plain form."""
    device, arguments = cuda.of(state.device), (inputs, state, normalize, *rest)
    is_half = inputs.v.dtype in (torch.float16, torch.bfloat16) and inputs.q.dtype == inputs.k.dtype == inputs.v.dtype
    key = fast, inputs.k.shape[1:], inputs.v.shape[1:], inputs.v.dtype, state.device, normalize
    if not (device and is_half and _installed()) or (key not in _verdicts and device.is_capturing()):
        return plain(*arguments)
    if key not in _verdicts:
        fault = _fault(fast, plain(*arguments), arguments)
        _verdicts[key] = Remark(Reason.KERNEL_FAILED, fault) if fault else None
    if remark := _verdicts[key]:
        stats.report(remark)
    return (plain if remark else fast)(*arguments)


def step(inputs: Inputs, state: Tensor, normalize: bool) -> tuple[Tensor, Tensor]:
    with torch.autocast(state.device.type, enabled=False):
        return _best(_fla_step, delta_rule.step, inputs, state, normalize)


def chunked(inputs: Inputs, state: Tensor, normalize: bool, spans: Spans) -> tuple[Tensor, Tensor]:
    if not spans.longest:
        return delta_rule.chunked(inputs, state, normalize, spans)
    with torch.autocast(state.device.type, enabled=False):
        return _best(_fla_chunked, delta_rule.chunked, inputs, state, normalize, spans)
