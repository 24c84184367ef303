"""CPU stand-ins for compiled GPU kernels. Each computes attention from the arguments that it is really given,
and has the real kernel's known traps."""

import contextlib
import itertools
import math
import sys
import types
import warnings
from unittest import mock

import torch
from torch.torch_version import TorchVersion

from ragged_compile.kernels.attention import dispatch, flashinfer_prefill

NAN = float("nan")


def _scores(q, k, causal, scale, left, right):
    q, k = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (q, k))
    scores = q @ k.mT * scale
    if causal:
        hidden = torch.ones(scores.shape[1:], dtype=torch.bool).triu(k.shape[1] - q.shape[1] + 1)
        scores = scores.masked_fill(hidden, -math.inf)
    ahead = torch.arange(k.shape[1]) - torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
    return scores.masked_fill(
        (ahead < -(math.inf if left is None else left)) | (ahead > (math.inf if right is None else right)), -math.inf
    )


def attention(q, k, v, causal, scale, left=None, right=None):
    """[tokens, heads, size] in, with masks aligned bottom-right. Returns the output and natural log-sum-exp."""
    scores = _scores(q, k, causal, scale, left, right)
    v = v.float().repeat_interleave(q.shape[1] // v.shape[1], 1).transpose(0, 1)
    return (scores.softmax(-1) @ v).transpose(0, 1), scores.logsumexp(-1).t()


def spans(q_offsets, k_offsets):
    assert q_offsets.dtype == k_offsets.dtype == torch.int32
    assert q_offsets.is_contiguous() and k_offsets.is_contiguous()
    pairs = (itertools.pairwise(offsets.tolist()) for offsets in (q_offsets, k_offsets))
    return [(slice(*queries), slice(*keys)) for queries, keys in zip(*pairs, strict=True)]


def check_operands(*tensors):
    for tensor in tensors:
        assert tensor.dtype in (torch.float16, torch.bfloat16)
        assert tensor.stride(2) == 1
        assert not (tensor.stride(0) % 8 or tensor.stride(1) % 8 or tensor.data_ptr() % 16), "misaligned rows"


def _flash_edges(window):
    """As in `set_params_fprop` of flash_api.cpp, any negative edge means no limit."""
    edges = window.get("window_size_left"), window.get("window_size_right")
    return [None if edge is None or edge < 0 else edge for edge in edges]


def _flash_forward(q, k, v, q_offsets, k_offsets, max_q, max_k, dropout, causal, debug, *, scale, **window):
    edges = _flash_edges(window)
    check_operands(q, k, v)
    assert q.shape[2] == v.shape[2] <= 256 and q.shape[2] % 8 == 0 and len(q_offsets) > 1
    assert len(q_offsets) - 1 <= 65_535, "invalid configuration argument"  # Segments lie along the grid's second axis.
    assert max_q > 1 or q.shape[1] == k.shape[1], "with grouped heads, max_q=1 assumes one query per segment"
    out, lse = torch.full(q.shape, NAN, dtype=q.dtype), torch.full((q.shape[1], q.shape[0]), NAN)
    for queries, keys in spans(q_offsets, k_offsets):
        if queries.stop - queries.start <= max_q and keys.stop - keys.start <= max_k:
            out[queries], lse.t()[queries] = attention(q[queries], k[keys], v[keys], causal, scale, *edges)
    return out, lse.nan_to_num(NAN, neginf=math.inf), torch.zeros(2), torch.zeros(2), torch.zeros(2)


def _flash_into(out, *arguments, **settings):
    check_operands(out)
    result, lse, *_ = _flash_forward(*arguments, **settings)
    assert result.shape == out.shape
    out.copy_(result)
    return lse


def _flash_backward(
    d_out, q, k, v, out, lse, q_offsets, k_offsets, max_q, max_k, dropout, causal, *rng, scale, **window
):
    check_operands(d_out, q, k, v, out)
    assert lse.shape == (q.shape[1], q.shape[0]) and lse.is_contiguous() and d_out.shape == out.shape == q.shape
    segments = spans(q_offsets, k_offsets)
    assert all(a.stop - a.start <= max_q and b.stop - b.start <= max_k for a, b in segments)
    return _gradients(d_out, q, k, v, out, lse, segments, causal, scale, *_flash_edges(window))


def _gradients(d_out, q, k, v, out, lse, segments, causal, scale, left, right):
    """Like the real kernels, it takes its weights from `lse` and its delta from `out`."""
    gradients, group = [torch.full(x.shape, NAN, dtype=x.dtype) for x in (q, k, v)], q.shape[1] // k.shape[1]
    for queries, keys in segments:
        if keys.start < keys.stop:
            scores = _scores(q[queries], k[keys], causal, scale, left, right)
            weights = (scores - lse[:, queries, None]).exp()
            own, result, d_result = (x[queries].float().transpose(0, 1) for x in (q, out, d_out))
            seen, values = (x[keys].float().repeat_interleave(group, 1).transpose(0, 1) for x in (k, v))
            d_scores = weights * (d_result @ values.mT - (d_result * result).sum(2, keepdim=True)) * scale
            gradients[0][queries] = (d_scores @ seen).transpose(0, 1)
            for total, part in zip(gradients[1:], (d_scores.mT @ own, weights.mT @ d_result), strict=True):
                total[keys] = part.unflatten(0, (-1, group)).sum(1).transpose(0, 1)
    return gradients


def _efficient_problem(q, k, v, bias, q_offsets, k_offsets, max_q, max_k, mask_type, window_size):
    """As in kernel_forward.h: mask type 2 is causal from the bottom right, and a window counts the query's own key."""
    assert bias is None and mask_type in (0, 2) and (mask_type or not window_size)
    assert len(q) == len(k) == len(v) == 1 and q.shape[2] == k.shape[2] == v.shape[2]
    assert q.dtype == k.dtype == v.dtype and len(q_offsets) - 1 <= 65_535
    for x in (q, k, v):
        assert x.stride(3) == 1 and not (x.shape[3] % 8 or x.stride(1) % 8 or x.stride(2) % 8), "misaligned rows"
    segments = spans(q_offsets, k_offsets)
    assert all(a.stop - a.start <= max_q and b.stop - b.start <= max_k for a, b in segments)
    return segments, bool(mask_type), window_size - 1 if window_size else None


def _efficient_forward(
    q, k, v, bias, q_offsets, k_offsets, max_q, max_k, dropout, mask_type, with_lse=False, *, scale, window_size=None
):
    segments, causal, left = _efficient_problem(
        q, k, v, bias, q_offsets, k_offsets, max_q, max_k, mask_type, window_size
    )
    out = torch.full((*q.shape[:3], v.shape[3]), NAN, dtype=q.dtype)
    lse = torch.full((len(segments), q.shape[2], math.ceil(max_q / 32) * 32), NAN)
    for index, (queries, keys) in enumerate(segments):
        if keys.start < keys.stop:
            out[0, queries], log_sums = attention(q[0, queries], k[0, keys], v[0, keys], causal, scale, left)
            lse[index, :, : len(log_sums)] = log_sums.t()
    return out, lse if with_lse else lse[..., :0], torch.zeros(()), torch.zeros(()), max_q, max_k


def _efficient_backward(
    d_out, q, k, v, bias, out, q_offsets, k_offsets, max_q, max_k, lse, *rest, scale, window_size=None
):
    segments, causal, left = _efficient_problem(q, k, v, bias, q_offsets, k_offsets, max_q, max_k, rest[3], window_size)
    assert lse.shape == (len(segments), q.shape[2], math.ceil(max_q / 32) * 32) and out.is_contiguous()
    by_query = torch.full((q.shape[2], q.shape[1]), NAN)
    for index, (queries, _) in enumerate(segments):
        by_query[:, queries] = lse[index, :, : queries.stop - queries.start]
    gradients = _gradients(d_out[0], q[0], k[0], v[0], out[0], by_query, segments, causal, scale, left, None)
    return *(x[None] for x in gradients), torch.zeros(0)


@contextlib.contextmanager
def library_kernels():
    """Gives the CPU stand-ins for torch's flash and memory-efficient attention."""
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        library.impl("_flash_attention_forward", _flash_forward, "CPU")
        if hasattr(torch.ops.aten, "_flash_attention_forward_no_dropout_inplace"):
            library.impl("_flash_attention_forward_no_dropout_inplace", _flash_into, "CPU")
        library.impl("_flash_attention_backward", _flash_backward, "CPU")
        library.impl("_efficient_attention_forward", _efficient_forward, "CPU")
        library.impl("_efficient_attention_backward", _efficient_backward, "CPU")
        yield


class FlashInferModule:
    """Takes the place of the JIT-built module under FlashInfer's real Python wrapper."""

    def __init__(self, gpu, backend, dtype, kv_dtype, out_dtype, index_dtype, head_dim, value_dim, *features):
        assert index_dtype == torch.int32 and dtype == kv_dtype == out_dtype and not (features[0] or any(features[2:]))
        self.windowed = features[1]
        self.gpu, self.backend, self.dtype, self.head_dim = gpu, backend, dtype, head_dim
        self.plans, self.runs, self.paged_runs, self.workspaces = 0, 0, 0, set()

    def plan(self, scratch, schedule, pinned, q_offsets, k_offsets, lengths, rows, batch, heads, kv_heads, *rest):
        _, for_graph, *_ = rest
        assert not self.gpu.is_capturing() and batch > 0 and rows > 0
        assert q_offsets.dtype == k_offsets.dtype == torch.int32
        assert pinned.data_ptr() not in self.gpu.in_flight, "the staging buffer was rewritten before its copy"
        self.gpu.in_flight.add(pinned.data_ptr())
        if for_graph:
            blocks = max(2 * self.gpu.multiprocessors // kv_heads, math.ceil(rows * heads / kv_heads / 128) + batch - 1)
            # From 0.7.8 on, scheduler.cuh counts a tile's rows once for a whole group of heads.
            copies = kv_heads if TorchVersion(sys.modules["flashinfer"].__version__) >= "0.7.8" else heads
            assert scratch.numel() >= copies * blocks * 128 * (self.head_dim + 1) * 4, "the workspace is too small"
            assert min(schedule.numel(), pinned.numel()) >= 13 * blocks + 4 * (rows + batch) + 128, "so is the schedule"
        schedule.view(torch.int32)[: 2 * batch + 2] = torch.cat([q_offsets, k_offsets])
        self.plans += 1
        self.workspaces.add(scratch.data_ptr())
        return [batch, heads, rows if for_graph else None]

    def ragged_run(self, scratch, schedule, info, q, k, v, q_offsets, k_offsets, out, lse, mode, layout, window, *rest):
        _, custom_mask, *_, cap, scale, _, _, _, _, _ = rest
        assert custom_mask is None and (window >= 0) == self.windowed and not cap and layout == 0
        assert info[2] is not None or not self.gpu.is_capturing(), "captured without use_cuda_graph"
        self.runs += 1
        self.gpu.launch(
            self._kernel, scratch, schedule, info, q, k, v, q_offsets, k_offsets, out, lse, mode == 1, scale, window
        )

    def paged_run(self, scratch, schedule, info, q, k, v, q_offsets, k_offsets, pages, last_page, out, lse, *rest):
        (mode, layout, window), (cap, scale) = rest[:3], rest[10:12]
        assert (mode, layout, window, cap) == (0, 0, -1, 0) and not self.gpu.is_capturing()
        assert k.shape[1] == 1 and k.stride() == v.stride() and (last_page == 1).all() and pages.dtype == torch.int32
        check_operands(k[:, 0], v[:, 0])
        self.paged_runs += 1
        self._kernel(
            scratch, schedule, info, q, k[pages, 0], v[pages, 0], q_offsets, k_offsets, out, lse, False, scale, -1
        )

    def _kernel(self, scratch, schedule, info, q, k, v, q_offsets, k_offsets, out, lse, causal, scale, window):
        batch, heads, _ = info
        check_operands(q, k, v, out)
        assert self.head_dim % 64 == 0 and {x.shape[2] for x in (q, k, v)} == {self.head_dim} and q.shape[1] == heads
        assert torch.equal(schedule.view(torch.int32)[: 2 * batch + 2], torch.cat([q_offsets, k_offsets]))

        def rows(tensor, count):  # a kernel has a pointer and strides, not a length
            return tensor.as_strided((int(count), *tensor.shape[1:]), tensor.stride())

        k, v = rows(k, k_offsets[-1]), rows(v, k_offsets[-1])
        for queries, keys in spans(q_offsets, k_offsets):
            if keys.start == keys.stop:
                continue
            result, log_sums = attention(
                rows(q, queries.stop)[queries], k[keys], v[keys], causal, scale, window if window >= 0 else None
            )
            if self.backend == "fa3":  # whole tiles of V are loaded
                result += 0 * v[keys.stop : keys.stop + 64].float().sum()
            rows(out, queries.stop)[queries] = result
            if lse is not None:
                rows(lse, queries.stop)[queries] = log_sums / math.log(2)


@contextlib.contextmanager
def flashinfer(gpu):
    """Yields the modules "built" so far, by their build arguments."""
    import flashinfer.decode
    import flashinfer.prefill

    modules, empty, pinned = {}, torch.empty, []

    def get_module(*build):
        if build not in modules:
            modules[build] = FlashInferModule(gpu, *build)
        return modules[build]

    def unpinned(*args, pin_memory=False, **kwargs):
        tensor = empty(*args, **kwargs)
        if pin_memory:
            pinned.append(tensor)  # kept, so that no later buffer takes its address
        return tensor

    class Event:
        """From 0.7.8 on, the wrapper fences its own staging buffers."""

        def __init__(self, **settings):
            pass

        def record(self, stream=None):
            pass

        def query(self):
            return not gpu.in_flight

        def synchronize(self):
            gpu.in_flight.clear()

    no_device = {"device": lambda device: contextlib.nullcontext(), "Event": Event, "current_stream": lambda *_: None}
    no_device |= {"is_current_stream_capturing": gpu.is_capturing}
    cuda = types.SimpleNamespace(**vars(torch.cuda) | no_device)
    torch_without_pinning = types.SimpleNamespace(**vars(torch) | {"empty": unpinned, "cuda": cuda})
    with (
        mock.patch.object(flashinfer.prefill, "get_batch_prefill_module", get_module),
        mock.patch.object(flashinfer.prefill, "torch", torch_without_pinning),
        mock.patch.object(flashinfer.decode, "get_batch_prefill_module", get_module),
        mock.patch.object(flashinfer.decode, "torch", torch_without_pinning),
        mock.patch.object(flashinfer_prefill, "_workspaces", {}),
        mock.patch.object(dispatch.KERNELS["flashinfer"], "_shared", {}),
        mock.patch.object(dispatch.KERNELS["flashinfer-fa3"], "_shared", {}),
    ):
        yield modules
