"""FlashInfer's `BatchDecodeWithPagedKVCacheWrapper`, which reads a cache in place as pages of one token.

With tensor cores it takes any grouping of heads, and runs the module that fa2's prefill has built.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ragged_compile.kernels import cuda
from ragged_compile.kernels.attention.base import widened
from ragged_compile.kernels.attention.call import AttentionCall, Config
from ragged_compile.kernels.attention.plan import Plan


def serves(call: AttentionCall) -> bool:
    """Tells whether the call is a decode step whose cache FlashInfer can read in place.

    A cache can't be padded to another head size, or realigned, without a copy.
    """
    _, k, v, plan, config, *_ = call
    is_aligned = not any(number % 8 for x in (k, v) for number in (*x.stride()[:2], x.storage_offset()))
    fits = config.head_dim == config.value_dim and config.head_dim in (64, 128, 256) and k.stride() == v.stride()
    has_no_idle_segment = len(plan.segments) == len(plan.q_offsets) - 1 and not plan.has_blind_segment
    return plan.is_decode and is_aligned and fits and has_no_idle_segment


class DecodeWrapper:
    """One FlashInfer decode wrapper, which holds one plan at a time."""

    def __init__(self, config: Config, workspace: Tensor, device: cuda.Gpu) -> None:
        from flashinfer import BatchDecodeWithPagedKVCacheWrapper

        self._config, self._device = config, device
        with torch.inference_mode(False):
            self._wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True, backend="fa2")
        self._plan: Plan | None = None
        self._wait_for_staging: Callable[[], None] = lambda: None

    def _load(self, plan: Plan) -> None:
        self._wait_for_staging()  # FlashInfer reuses one pinned buffer, whose last copy may still be queued.
        config, self._plan = self._config, None
        offsets = torch.tensor(plan.k_offsets, dtype=torch.int32, device="cpu")
        sizes = config.heads, config.kv_heads, config.head_dim, 1
        settings = {"sm_scale": config.scale, "q_data_type": config.dtype}
        self._wrapper.plan(offsets, plan.key_index, torch.ones_like(offsets[1:]), *sizes, **settings)
        self._wait_for_staging, self._plan = self._device.fence(), plan

    def run(self, call: AttentionCall) -> None:
        """Computes the call, but leaves the filler rows unwritten and the log-sum-exp in base 2."""
        q, k, v, plan, config, out, lse, *_ = call
        if plan is not self._plan:
            self._load(plan)
        rows = slice(plan.q_offsets[-1])
        results = {"out": out[rows], "lse": None if lse is None else lse[rows], "return_lse": lse is not None}
        self._wrapper.run(widened(q, config.head_dim)[rows], (k[:, None], v[:, None]), **results, enable_pdl=False)
