"""FlashInfer's ragged prefill, through `BatchPrefillWithRaggedKVCacheWrapper`."""

import functools
import importlib.util
import logging
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from ragged_compile.core.remarks import UnavailableError
from ragged_compile.kernels import cuda
from ragged_compile.kernels.attention import flashinfer_decode
from ragged_compile.kernels.attention.base import (
    AttentionKernel,
    clear_blind_rows,
    library_refusal,
    library_reluctance,
    widened,
)
from ragged_compile.kernels.attention.call import AttentionCall, Config
from ragged_compile.kernels.attention.plan import Pattern, Plan
from ragged_compile.kernels.attention.triton.launch import mend
from ragged_compile.kernels.triton_support import triton_refusal

log = logging.getLogger("ragged_compile")

_WORKSPACE_BYTES = 128 << 20
_QUERY_TILE = 128
_REMEDY = "pip install flashinfer-python"
_workspaces: dict[torch.device, Tensor] = {}


def _padded_size(config: Config) -> int:
    """Returns the head size to pad to. Others give wrong numbers or illegal accesses, and older releases allow them."""
    return next(size for size in (64, 128, 256) if size >= max(config.head_dim, config.value_dim))


def _blocks(config: Config, plan: Plan, multiprocessors: int) -> int:
    """Returns the most thread blocks that fa2 splits keys among. It splits to fill the GPU, or always if static."""
    tiles = math.ceil(plan.size * (config.heads // config.kv_heads) / _QUERY_TILE) + len(plan.q_offsets) - 2
    return max(math.ceil(2 * multiprocessors / config.kv_heads), tiles * plan.static)


@functools.cache
def _sizes_scratch_by_group() -> bool:
    """Tells whether FlashInfer counts a tile's rows once for a whole group of heads, as it does from 0.7.8 on."""
    return TorchVersion(importlib.import_module("flashinfer").__version__) >= "0.7.8"


def _scratch_bytes(config: Config, blocks: int, tile: int = _QUERY_TILE) -> int:
    """Returns the size of the workspace in which FlashInfer keeps each block's results, in fp32."""
    rows = math.ceil(blocks * tile / (config.heads // config.kv_heads)) if _sizes_scratch_by_group() else blocks * tile
    return config.heads * rows * (_padded_size(config) + 1) * 4 + 1024


def _schedule_bytes(plan: Plan, blocks: int) -> int:
    """Returns the size of FlashInfer's schedule.

    That is a few integers for each block, row and segment, with room for its smallest tiles, of 16 rows.
    """
    return 16 * blocks * (_QUERY_TILE // 16) + 8 * (plan.size + len(plan.q_offsets)) + 4096


def _workspace(device: torch.device, size: int) -> Tensor:
    """Returns the device's shared workspace, of at least `size` bytes.

    A larger one is a new tensor, since captured wrappers hold the old one's address and keep it alive.
    """
    if device not in _workspaces or _workspaces[device].numel() < size:
        _workspaces[device] = torch.zeros(size, dtype=torch.uint8, device=device)
    return _workspaces[device]


@functools.cache
def _installed() -> bool:
    return importlib.util.find_spec("flashinfer") is not None


@functools.cache
def _is_built(backend: str, dtype: torch.dtype, size: int, windowed: bool) -> bool:
    """Tells whether FlashInfer already has this kernel's library on disk."""
    try:
        from flashinfer.jit import env, get_batch_prefill_uri

        name = get_batch_prefill_uri(backend, dtype, dtype, dtype, torch.int32, size, size, 0, windowed, False, False)
        folders = env.FLASHINFER_JIT_DIR, *env.FLASHINFER_AOT_DIRS  # The prebuilt wheels are among the latter.
        built = (path for folder in folders for path in folder.glob(f"{name}*/*.so"))
        return any(("_sm90" in path.name) == (backend == "fa3") for path in built)  # fa3's name extends fa2's.
    except (ImportError, AttributeError, TypeError):  # These names aren't a stable interface.
        return False


@functools.cache
def _announce_build(backend: str, dtype: torch.dtype, size: int, windowed: bool) -> None:
    if not _is_built(backend, dtype, size, windowed):
        message = "FlashInfer is building its %s kernel for %s, size %d. This takes minutes, once."
        log.warning(message, backend, dtype, size)


class _PrefillWrapper:
    """One FlashInfer wrapper, which holds one layout at a time."""

    def __init__(self, backend: str, config: Config, plan: Plan, device: cuda.Gpu) -> None:
        try:
            from flashinfer import BatchPrefillWithRaggedKVCacheWrapper
        except ImportError as error:
            raise UnavailableError(f"FlashInfer can't be imported ({error}); {_REMEDY}") from error
        _announce_build(backend, config.dtype, _padded_size(config), plan.pattern is Pattern.WINDOW)
        self._config, self._causal, self._device = config, plan.pattern is not Pattern.FULL, device
        self._window = plan.window[0] if plan.pattern is Pattern.WINDOW else -1
        self._wait_for_staging: Callable[[], None] | None = None
        self._offsets: tuple[list[int], list[int]] | None = None
        settings: dict[str, Any] = {}
        with torch.inference_mode(False):
            blocks = _blocks(config, plan, device.multiprocessors)
            size = _scratch_bytes(config, blocks)
            if plan.replayed_by_user:  # It may be replayed on any stream at any time, so it can't share.
                workspace = torch.zeros(size, dtype=torch.uint8, device=config.device)
            else:
                workspace = _workspace(config.device, max(size, _WORKSPACE_BYTES))
            if plan.static:
                buffers = [torch.zeros_like(offsets) for offsets in plan.device_offsets]
                settings = {"use_cuda_graph": True, "qo_indptr_buf": buffers[0], "kv_indptr_buf": buffers[1]}
            self.wrapper = BatchPrefillWithRaggedKVCacheWrapper(workspace, backend=backend, **settings)
            if plan.static:  # Each graph has a wrapper, which would hold 8 MiB on the device and 8 MiB pinned.
                self.wrapper.reset_workspace_buffer(workspace, workspace.new_empty(_schedule_bytes(plan, blocks)))
        if plan.static:  # FlashInfer takes its first plan's rows as the most that it will ever get.
            self.load(*[[0] + [plan.size] * (len(plan.q_offsets) - 1)] * 2)

    def load(self, q_offsets: list[int], k_offsets: list[int]) -> None:
        """Has FlashInfer plan for these offsets, unless it already holds them."""
        if (q_offsets, k_offsets) == self._offsets:
            return
        if self._wait_for_staging:  # FlashInfer reuses one pinned buffer, whose last copy may still be queued.
            self._wait_for_staging()
        config, self._offsets = self._config, None
        self.wrapper.plan(
            qo_indptr=torch.tensor(q_offsets, dtype=torch.int32, device="cpu"),
            kv_indptr=torch.tensor(k_offsets, dtype=torch.int32, device="cpu"),
            num_qo_heads=config.heads,
            num_kv_heads=config.kv_heads,
            head_dim_qk=_padded_size(config),
            causal=self._causal,
            window_left=self._window,
            sm_scale=config.scale,
            q_data_type=config.dtype,
        )
        self._wait_for_staging, self._offsets = self._device.fence(), (q_offsets, k_offsets)


def _offsets(plan: Plan) -> tuple[list[int], list[int]]:
    """Returns the plan's offsets, or those of one dummy token if it is empty.

    A graph that is captured on an empty layout must still hold a launch. The dummy's row is cleared afterwards.
    """
    if plan.q_offsets[-1] and plan.k_offsets[-1]:
        return plan.q_offsets, plan.k_offsets
    one_token = [0] + [1] * (len(plan.q_offsets) - 1)
    return one_token, one_token


class FlashInferKernel(AttentionKernel):
    """The kernel that calls one of FlashInfer's backends, "fa2" or "fa3"."""

    def __init__(self, name: str, backend: str) -> None:
        self.name, self._backend = name, backend
        self.capturable = backend == "fa2"  # fa3 freezes its tensors' extents in the launch.
        self._shared: dict[Any, Any] = {}  # It holds the wrappers by configuration, and for prefill by pattern too.

    def refusal(self, call: AttentionCall) -> str | None:
        if not _installed():
            return f"FlashInfer isn't installed ({_REMEDY})"
        if call.config.trains:
            return "it has no backward"
        device = cuda.of(call.config.device)
        if device and self._backend == "fa3" and device.capability[0] != 9:
            return "fa3 needs a Hopper GPU"
        if device and self._backend == "fa3" and (why := triton_refusal(call.config.device)):
            return f"a Triton kernel keeps NaN within its sequence after fa3, and {why}"
        if call.plan.pattern is Pattern.WINDOW and call.plan.window[1]:
            return "its windows have no right edge"
        return library_refusal(call.config, call.plan)

    def reluctance(self, call: AttentionCall) -> str | None:
        if call.plan.static and not self.capturable:
            return "it can't be captured"
        config, windowed = call.config, call.plan.pattern is Pattern.WINDOW
        is_imported = "flashinfer" in sys.modules
        if not is_imported or not _is_built(self._backend, config.dtype, _padded_size(config), windowed):
            return f"it isn't imported and built yet, which can take minutes (kernel={self.name!r} does that)"
        return None if self._decodes(call) else library_reluctance(call.plan)

    def _decodes(self, call: AttentionCall) -> bool:
        return self._backend == "fa2" and flashinfer_decode.serves(call)

    def _decode(self, call: AttentionCall, device: cuda.Gpu) -> None:
        config = call.config
        with device.turn():
            if config not in self._shared:
                _announce_build(self._backend, config.dtype, config.head_dim, False)
                # A tile holds one query's heads that share a KV head, and keys are split to fill the GPU.
                tile = next((size for size in (16, 64) if config.heads // config.kv_heads <= size), _QUERY_TILE)
                size = _scratch_bytes(config, math.ceil(2 * device.multiprocessors / config.kv_heads), tile)
                with torch.inference_mode(False):
                    workspace = _workspace(config.device, max(size, _WORKSPACE_BYTES))
                self._shared[config] = flashinfer_decode.DecodeWrapper(config, workspace, device)
            self._shared[config].run(call)
        if call.lse is not None:
            call.lse.mul_(math.log(2))
        clear_blind_rows(call.plan, call.out, call.lse)

    def _wrapper(self, config: Config, plan: Plan, device: cuda.Gpu) -> _PrefillWrapper:
        """Returns the wrapper for a plan. A plan that may be captured has its own, and the others share."""
        own = plan.static and self.capturable
        wrappers, key = (plan.resources, (self, config)) if own else (self._shared, (config, plan.pattern, plan.window))
        if key not in wrappers:
            wrappers[key] = _PrefillWrapper(self._backend, config, plan if own else plan.transient(), device)
        return wrappers[key]

    def prepare(self, config: Config, plan: Plan) -> None:
        device = cuda.of(config.device)
        assert device
        with device.turn():
            self._wrapper(config, plan, device).load(*_offsets(plan))

    def run(self, call: AttentionCall) -> None:
        q, k, v, plan, config, out, lse, *_ = call
        device, size = cuda.of(config.device), _padded_size(config)
        assert device
        if self._decodes(call):
            return self._decode(call, device)
        q, k, v = (widened(heads, size) for heads in (q, plan.visible_rows(k), plan.visible_rows(v)))
        result = out if size == config.value_dim else q.new_empty(q.shape)
        q_offsets, k_offsets = _offsets(plan)
        queries, keys = slice(q_offsets[-1]), slice(k_offsets[-1])
        with device.turn():
            wrapper = self._wrapper(config, plan, device)
            wrapper.load(q_offsets, k_offsets)
            log_sums = None if lse is None else lse[queries]
            results = {"out": result[queries], "lse": log_sums, "return_lse": lse is not None}
            wrapper.wrapper.run(q[queries], k[keys], v[keys], **results, enable_pdl=False)
        if result is not out:
            out.copy_(result[..., : config.value_dim])
        if lse is not None:
            lse.mul_(math.log(2))
        # fa3 reads V past a segment's end, and 0 * NaN leaks from there.
        if self._backend == "fa3" or (plan.static and not triton_refusal(config.device)):
            mend(call)
        else:
            clear_blind_rows(plan, out, lse)
