"""The Python side of the null GPU. It meets the package at one seam, `kernels.cuda.of`."""

import contextlib
import ctypes
import functools
import os
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from ragged_compile.kernels import cuda, registry
from ragged_compile.partial.tensor import Partial

IS_RUNNING = "NULL_GPU" in os.environ
DEVICE, CPU, aten = torch.device("cuda", 0), torch.device("cpu"), torch.ops.aten
_SIZED_BY_VALUE = {aten.nonzero, aten.masked_select, aten._unique2, aten.unique_consecutive, aten.repeat_interleave}
_SIZED_BY_VALUE |= {aten.equal, aten.is_nonzero, aten.bincount, aten.isin, aten.one_hot}
_INDEXING = aten.index, aten.index_put_, aten.index_put
_LARGEST_VALUED = 1 << 18


@functools.cache
def _library():
    library = ctypes.CDLL(os.environ["NULL_GPU"])
    library.null_shadow_offset.restype = ctypes.c_long
    library.null_trace.restype = library.null_faults.restype = ctypes.c_char_p
    return library


class Trace(list):
    """What the device was asked to do, in order."""

    def _starting(self, *words):
        return [event for event in self if event.startswith(words)]

    launches = property(lambda self: self._starting("kernel", "copy"))  # outside any graph
    captured = property(lambda self: self._starting("captured"))
    replays = property(lambda self: self._starting("replay"))
    syncs = property(lambda self: self._starting("sync"))


@contextlib.contextmanager
def traced():
    """Yields a `Trace`, which is filled on leaving."""
    trace = Trace()
    _library().null_set_tracing(1)
    try:
        yield trace
    finally:
        _library().null_set_tracing(0)
        trace += _library().null_trace().decode().splitlines()


def take_faults():
    """The broken rules since the last call."""
    faults = _library().null_faults().decode().splitlines()
    _library().null_clear_faults()
    return faults


@contextlib.contextmanager
def dropping_copies():
    _library().null_drop_copies(1)
    try:
        yield
    finally:
        _library().null_drop_copies(0)


def _is_on_device(item):
    return isinstance(item, torch.Tensor) and item.is_cuda


def on_host(item):
    """A CUDA tensor's bytes, as a CPU tensor."""
    if not _is_on_device(item):
        return CPU if isinstance(item, torch.device) else item
    if not item.numel():
        return torch.empty(item.shape, dtype=item.dtype, device=CPU)
    storage = item.untyped_storage()
    address = storage.data_ptr() + _library().null_shadow_offset()
    storage = torch._C._construct_storage_from_data_pointer(address, CPU, storage.nbytes())
    return torch.empty(0, dtype=item.dtype, device=CPU).set_(storage, item.storage_offset(), item.shape, item.stride())


class Values(TorchDispatchMode):
    """Gives small eager ops real results, so that masks can be read back. The CUDA op still runs, with its checks."""

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if Partial in types:  # It then dispatches first, and the ops that it runs come back here.
            return NotImplemented
        kwargs = kwargs or {}
        computes = getattr(op, "namespace", "") == "aten" and not (types or op.is_view or "empty" in op.name())
        is_idle = torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing()
        if is_idle or not computes or op.overloadpacket in (aten.set_, aten.resize_):
            return op(*args, **kwargs)

        def run_on_host():
            return op(*tree_map(on_host, args), **tree_map(on_host, kwargs))

        takes_device = any(map(_is_on_device, tree_leaves((args, kwargs))))
        by_mask = op.overloadpacket in _INDEXING and any(x is not None and x.dtype == torch.bool for x in args[1])
        if takes_device and (by_mask or op.overloadpacket in _SIZED_BY_VALUE):
            torch.cuda.current_stream().synchronize()  # as the real op would
            result = tree_map(lambda x: x.to(DEVICE, non_blocking=True) if torch.is_tensor(x) else x, run_on_host())
            return args[0] if op._schema.is_mutable else result
        result = op(*args, **kwargs)
        tensors = list(filter(_is_on_device, tree_leaves(result)))
        if tensors and tensors[0].numel() <= _LARGEST_VALUED and not any(w in op.name() for w in ("attention", "mm")):
            with contextlib.suppress(RuntimeError, IndexError):  # its operands may come from a kernel, and be garbage
                for tensor, real in zip(tensors, tree_leaves(run_on_host()), strict=False):
                    on_host(tensor).copy_(real)
        return result


class NullGpu(cuda.Gpu):
    """The real `Gpu`, less its belief in what kernels compute."""

    tokens = sequences = 0  # what the planning kernel would have counted; `expect` sets them
    narrows = False  # the last "mask" is then a narrow set, of one row for each sequence

    def expect(self, mask):
        """The next lean calls are on this mask, padded on the right."""
        self.tokens, self.sequences = int(on_host(mask).count_nonzero()), len(mask)

    def holds(self, condition):
        return super().holds(condition) or True

    def read(self, mailbox):
        found = [[self.tokens, self.tokens, 0] for _ in super().read(mailbox)]
        found[-1][1] = self.sequences if self.narrows else self.tokens
        return found


@contextlib.contextmanager
def installed():
    torch.backends.cudnn.enabled = False  # it has no stand-in
    torch.backends.cuda.enable_cudnn_sdp(False)
    gpu = NullGpu(DEVICE)
    registry.forget()
    with mock.patch.object(cuda, "of", lambda device: gpu if device.type == "cuda" else None):
        yield gpu
