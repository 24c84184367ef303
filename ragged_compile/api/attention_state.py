"""`AttentionState`: ragged attention for code that already holds packed tokens, such as a serving engine."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.api.key_layout import Integers, KeyLayout, Pool, Reach
from ragged_compile.core import running
from ragged_compile.core.options import is_count, parse_options
from ragged_compile.kernels import cuda
from ragged_compile.kernels.attention.dispatch import KERNEL_NAMES
from ragged_compile.kernels.attention.static_plan import StaticPlan
from ragged_compile.ops import attention, attention_plan, host_transfer
from ragged_compile.ops.caches import cache_rows, pitch_of


def read_offsets(cu_seqlens: Tensor | Sequence[int]) -> list[int]:
    """Returns `cu_seqlens` as a list of ints, after checking that it starts at 0 and never decreases."""
    if isinstance(cu_seqlens, Tensor):
        if cu_seqlens.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"cu_seqlens must have dtype int32 or int64, not {cu_seqlens.dtype}")
        if cu_seqlens.ndim != 1:
            raise ValueError(f"cu_seqlens must have one axis, not shape {tuple(cu_seqlens.shape)}")
        cu_seqlens = cu_seqlens.tolist()
    if not (isinstance(cu_seqlens, Sequence) and all(type(offset) is int for offset in cu_seqlens)):
        raise TypeError("cu_seqlens must be an integer tensor or a list of ints")
    if not cu_seqlens or cu_seqlens[0] != 0:
        problem = f"starts at {cu_seqlens[0]}" if cu_seqlens else "is empty"
        raise ValueError(f"cu_seqlens must start at 0, but it {problem}")
    for index, (start, end) in enumerate(itertools.pairwise(cu_seqlens)):
        if end < start:
            raise ValueError(f"cu_seqlens must never decrease, but it goes from {start} to {end} at index {index + 1}")
    return list(cu_seqlens)


def planning_device(chosen: torch.device | None, cu_seqlens: Tensor | Sequence[int]) -> torch.device:
    """Returns the device for a plan: `chosen`, or else that of the offsets. Raises during a CUDA graph capture."""
    device = chosen or (cu_seqlens if isinstance(cu_seqlens, Tensor) else torch.empty(0)).device
    if (accelerator := cuda.of(device)) and accelerator.is_capturing():
        raise RuntimeError("plan can't be captured: call it outside the CUDA graph, before each replay")
    return device


class AttentionState:
    """Self-attention within segments of packed tokens. Call `plan` once per batch, then `run` once per layer.

    Call `plan` outside any graph. `run` works eagerly and under torch.compile. Given `max_tokens` and `max_segments`,
    it also works inside a CUDA graph, and one capture serves every layout within those bounds.

    With no `dtype`, any floating-point type is accepted. With no `device`, the state uses that of the first plan's
    offsets. A state holds one layout at a time, so give each thread its own.
    """

    def __init__(
        self,
        num_heads: int,
        head_dim: int,
        *,
        num_kv_heads: int | None = None,
        causal: bool = False,
        scale: float | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        kernel: str = "auto",
        max_tokens: int | None = None,
        max_segments: int | None = None,
        window: int | None = None,
        chunk: int | None = None,
    ) -> None:
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        counts = {"num_heads": num_heads, "head_dim": head_dim, "num_kv_heads": num_kv_heads}
        optional = {"max_tokens": max_tokens, "max_segments": max_segments, "window": window, "chunk": chunk}
        counts |= {name: count for name, count in optional.items() if count is not None}
        for name, count in counts.items():
            if not is_count(count):
                raise ValueError(f"{name}={count!r} is not a positive integer")
        if num_heads % num_kv_heads:
            raise ValueError(f"num_heads={num_heads} is not a multiple of num_kv_heads={num_kv_heads}")
        if (max_tokens is None) != (max_segments is None):
            raise ValueError("give both max_tokens and max_segments, or neither")
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype={dtype!r} is not a floating-point torch.dtype")
        self._heads, self._kv_heads, self._head_dim = num_heads, num_kv_heads, head_dim
        self._reach = Reach(bool(causal), window, chunk)
        self._kernel = parse_options({"kernel": kernel}, None, KERNEL_NAMES).kernel
        self._scale = head_dim**-0.5 if scale is None else float(scale)
        self._dtype = dtype
        # An empty tensor resolves "cuda" to a device with an index, which compares equal to the inputs' device.
        self._device = None if device is None else torch.empty(0, device=device).device
        self._max_tokens, self._max_segments = max_tokens, max_segments
        self._static: StaticPlan | None = None
        self._plan: tuple[Tensor, Tensor] | None = None
        self._keys: KeyLayout | None = None  # This is None with no `kv_lens`, page table, window or chunk.
        self._is_paged = False
        self._pool: Pool | None = None  # The paged cache that the plan's key rows point into.

    @torch.compiler.disable
    def plan(
        self, cu_seqlens: Tensor | Sequence[int], *, kv_lens: Integers | None = None, page_table: Integers | None = None
    ) -> None:
        """Plans a batch in which segment i is the rows from `cu_seqlens[i]` up to `cu_seqlens[i + 1]`.

        Pass the offsets on the host to avoid waiting for the device. With `kv_lens`, segment i has `kv_lens[i]` keys,
        and its queries are the last of those positions. With a `page_table` too, of shape [segments, most pages], `run`
        reads the keys from a paged cache. If this raises, the previous plan still stands.
        """
        device = planning_device(self._device, cu_seqlens)
        offsets = read_offsets(cu_seqlens)
        tokens, segments = offsets[-1], len(offsets) - 1
        if kv_lens is not None or page_table is not None or self._reach.window or self._reach.chunk:
            if self._max_tokens:
                raise ValueError("a state with max_tokens takes no kv_lens, page_table, window or chunk")
            return self._plan_keys(KeyLayout(offsets, kv_lens, page_table, self._reach), device)
        self._keys, self._is_paged = None, False
        if self._max_tokens and tokens > self._max_tokens:
            raise ValueError(f"the layout has {tokens} tokens, over max_tokens={self._max_tokens}")
        if self._max_segments and segments > self._max_segments:
            raise ValueError(f"the layout has {segments} segments, over max_segments={self._max_segments}")
        lengths = [end - start for start, end in itertools.pairwise(offsets)]
        table, header = attention_plan.plan_lengths(
            lengths, self._reach.causal, self._max_tokens or tokens, self._max_segments or 0
        )
        table, self._device = host_transfer.to_device(table, device), device
        running.count("plans")
        if self._max_tokens is None:
            self._plan = _compat.may_vary(table), _compat.may_vary(header)
        elif self._static is None:
            self._static = StaticPlan(table, header, replayed_by_user=True)
            self._plan = self._static.table, self._static.header
        else:
            self._static.load(table, header)

    def _plan_keys(self, keys: KeyLayout, device: torch.device, pool: Pool | None = None) -> None:
        """Plans from a `KeyLayout`. With a page table, that waits for `run`, whose cache shows the page size."""
        plan = None
        if keys.pages is None or pool:
            table, header = keys.planned(pool)
            plan = _compat.may_vary(host_transfer.to_device(table, device)), _compat.may_vary(header)
            running.count("plans")
        self._plan, self._keys, self._device = plan, keys, device
        self._is_paged, self._pool = keys.pages is not None, pool

    @torch.compiler.disable
    def _rows_of_pages(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Returns paged `k` and `v` as [rows, kv heads, head_dim], and plans again if the cache's layout is new."""
        for name, pages in ("k", k), ("v", v):
            if pages.ndim != 4 or pages.shape[:2] != k.shape[:2] or 0 in pages.shape:
                raise ValueError(f"{name} has shape {tuple(pages.shape)}, not [pages, page size, kv heads, head_dim]")
        trains = torch.is_grad_enabled() and (k.requires_grad or v.requires_grad)
        pitch = k.shape[1] if trains else pitch_of(k.transpose(1, 2))
        if (pool := Pool(k.shape[0], k.shape[1], pitch)) != self._pool:
            assert self._keys and self._device
            self._plan_keys(self._keys, self._device, pool)
        if trains:
            return k.flatten(0, 1), v.flatten(0, 1)
        return cache_rows(k.transpose(1, 2), pitch), cache_rows(v.transpose(1, 2), pitch)

    def run(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Computes attention over `q`, `k` and `v`, each [tokens, heads, head_dim]. The result has the shape of `q`.

        After a plan with a page table, `k` and `v` are [pages, page size, kv heads, head_dim]. With `max_tokens`, the
        inputs may have spare rows up to that bound, which come back as zeros. A CUDA graph capture needs all
        `max_tokens` rows.
        """
        if not torch.compiler.is_compiling() and (_compat.in_forward_mode() or _compat.in_func_transform()):
            raise NotImplementedError("run has no forward-mode derivative and takes no torch.func transform")
        if self._is_paged:
            k, v = self._rows_of_pages(k, v)
        if self._plan is None:
            raise RuntimeError("run was called with no plan: call plan(cu_seqlens) first")
        self._check("q", q, self._heads, q)
        self._check("k", k, self._kv_heads, q)
        self._check("v", v, self._kv_heads, q)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (q, k, v)):
            if self._static is not None:  # The next plan would overwrite the one that the backward needs.
                raise RuntimeError(
                    "a state with max_tokens has no backward; leave the bounds out, or use torch.no_grad()"
                )
            return attention.run(q, k, v, *self._plan, self._scale, self._kernel, trains=True)[0]
        out = q.new_empty(q.shape)
        attention.run_into(q, k, v, *self._plan, self._scale, self._kernel, out)
        return out

    def _check(self, name: str, tensor: Tensor, heads: int, q: Tensor) -> None:
        if tensor.ndim != 3 or tensor.shape[1] != heads or tensor.shape[2] != self._head_dim:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, not [tokens, {heads} heads, head_dim {self._head_dim}]"
            )
        if self._keys is not None:
            if name != "q" and not self._is_paged and tensor.shape[0] != self._keys.keys:
                raise ValueError(f"{name} has {tensor.shape[0]} tokens, but the plan is for {self._keys.keys} keys")
        elif tensor.shape[0] != q.shape[0]:
            raise ValueError(f"{name} has {tensor.shape[0]} tokens, but q has {q.shape[0]}")
        if tensor.dtype != (self._dtype or q.dtype) or not tensor.is_floating_point():
            wanted = self._dtype or (q.dtype if q.is_floating_point() else "a floating-point type")
            raise TypeError(f"{name} has dtype {tensor.dtype}, not {wanted}; nothing is cast silently")
        if tensor.device != self._device:
            raise ValueError(f"{name} is on device {tensor.device}, but the plan is on {self._device}; pass device=")
