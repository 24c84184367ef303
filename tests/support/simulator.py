"""CUDA graphs on the CPU, with the rules that a GPU leaves unchecked turned into errors or NaN.

A capture records kernels with their addresses and frozen scalars, and computes nothing. A replay runs only
those kernels. Results live in a pool whose free blocks are reused, and which is poisoned between calls.
"""

import contextlib
import threading
import timeit
import weakref
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ragged_compile._compat import borrow_memory
from ragged_compile.kernels import cuda, registry
from ragged_compile.kernels.recurrent import fla
from ragged_compile.ops import attention, experts

aten = torch.ops.aten
READS_BACK = {
    *(aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select),
    *(aten._unique2, aten.unique_consecutive, aten.repeat_interleave),
}
HOST_WORK = {aten.lift_fresh, aten._pin_memory, torch.ops.ragged.plan}
PYTHON_READS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu}


class CaptureError(RuntimeError):
    pass


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def reads_back(op, args):
    by_mask = op.overloadpacket is aten.index and any(i.dtype == torch.bool for i in tensors_in(args[1]))
    return by_mask or op.overloadpacket in READS_BACK


class Pool:
    def __init__(self):
        self.blocks = []  # [memory, a weak reference to its tenant]

    @property
    def bytes(self):
        return sum(memory.numel() for memory, _ in self.blocks)

    def holds(self, tensor):
        return any(tensor.untyped_storage().data_ptr() == memory.data_ptr() for memory, _ in self.blocks)

    def place(self, tensor):
        """A copy of `tensor` in the smallest free block, and that block."""
        size = max(8, -(-tensor.untyped_storage().nbytes() // 8) * 8)
        free = [block for block in self.blocks if block[0].numel() >= size and block[1].expired()]
        if not free:
            with torch.inference_mode(False):
                free = [[torch.empty(size, dtype=torch.uint8), None]]
            self.blocks += free
        block = min(free, key=lambda block: block[0].numel())
        placed = borrow_memory(block[0]).view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
        block[1] = StorageWeakRef(placed.untyped_storage())
        return placed.copy_(tensor), block[0]

    def poison(self):
        for memory, _ in self.blocks:
            memory.fill_(0xFF)  # NaN in every float type


class Graph(TorchDispatchMode):
    def __init__(self, pool):
        super().__init__()
        self.pool = pool
        self.kernels = []
        self.outside = []  # (weak reference, address) of each storage that the graph doesn't own
        self.undo = []

    def record(self, kernel, args, kwargs, results=()):
        for tensor in tensors_in((args, kwargs)):
            if not self.pool.holds(tensor):
                storage = tensor.untyped_storage()
                self.outside.append((StorageWeakRef(storage), storage.data_ptr()))
        with torch.inference_mode(False):
            self.kernels.append((kernel, *tree_map_only(torch.Tensor, borrow_memory, (args, kwargs, results))))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if reads_back(op, args) or op.overloadpacket in HOST_WORK:
            raise CaptureError(f"{op} involves the host, which a capture forbids")
        if op in (attention.run, attention.run_into):  # record what it launches, so its host decisions freeze
            with self, NoPythonReads():
                return (attention._run if op is attention.run else attention._run_into)(*args, **kwargs)
        if op is experts.expert_matmul:
            with self, NoPythonReads():
                return experts._expert_matmul(*args)
        if op._schema.is_mutable:
            self.undo.append((borrow_memory(args[0]), args[0].clone(), args[0].untyped_storage()))
        result = op(*args, **kwargs)
        inputs = {tensor.untyped_storage().data_ptr() for tensor in tensors_in((args, kwargs))}
        if all(tensor.untyped_storage().data_ptr() in inputs for tensor in tensors_in(result)):
            if op._schema.is_mutable:
                self.record(op, args, kwargs)
            return result
        result = tree_map_only(torch.Tensor, self._place, result)
        self.record(op, args, kwargs, tensors_in(result))
        return result

    def _place(self, tensor):
        placed, memory = self.pool.place(tensor)
        self.undo.append((memory, 0xFF, None))
        return placed

    def forget_results(self):
        for target, before, _ in reversed(self.undo):
            target.fill_(before) if isinstance(before, int) else target.copy_(before)
        self.undo.clear()

    def replay(self):
        for reference, address in self.outside:
            storage = torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
            if storage is None or storage.data_ptr() != address:
                raise CaptureError("the graph reads memory that has been freed or moved since its capture")
        for kernel, args, kwargs, targets in self.kernels:
            results = kernel(*args, **kwargs)
            for target, result in zip(targets, tensors_in(results), strict=False):
                target.copy_(result)


class NoPythonReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in PYTHON_READS:
            raise CaptureError(f"{function.__name__} involves the host, which a capture forbids")
        return function(*args, **(kwargs or {}))


class SimulatedGpu(cuda.Gpu):
    least_segments, work_of_a_read = 8, 0  # the interpreter is slow, and models here are tiny

    def __init__(self):
        self.name, self.capability, self.multiprocessors = "simulator", (9, 0), 4
        self.pool, self.tenants = Pool(), weakref.WeakSet()
        self.reads = 0
        self.in_flight = set()  # pinned buffers whose copy is still queued
        self._lock = threading.RLock()
        self._thread = threading.local()

    @property
    def graph(self):
        return getattr(self._thread, "graph", None)

    def is_capturing(self):
        return self.graph is not None

    @contextlib.contextmanager
    def turn(self):
        with self._lock:
            outermost, self._thread.has_turn = not getattr(self._thread, "has_turn", False), True
            try:
                yield
            finally:
                if outermost:
                    self._thread.has_turn = False
                    if not self.is_capturing():
                        self.pool.poison()

    def fence(self):
        if self.is_capturing():
            raise CaptureError("an event involves the host, which a capture forbids")
        queued = set(self.in_flight)
        return lambda: self.in_flight.difference_update(queued)

    def seconds(self, function, repeats=1):
        return timeit.timeit(function, number=1)

    def mailbox(self, *shape):
        return torch.zeros(shape, dtype=torch.int32)

    def read(self, mailbox):
        self.reads += 1
        return mailbox.tolist()

    def pool_bytes(self):
        return self.pool.bytes

    def renew_pool(self):
        self.pool.poison()
        self.pool = Pool()

    def launch(self, kernel, *args, **kwargs):
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            if self.graph:
                self.graph.record(kernel, args, kwargs)
            else:
                kernel(*args, **kwargs)

    def capture_as_user(self, function, pool=None):
        """Like `torch.cuda.graph`: no warm-up, and a pool of its own."""
        if self.is_capturing():
            raise CaptureError("one capture at a time")
        graph = self._thread.graph = Graph(pool or Pool())
        try:
            with graph, NoPythonReads():
                results = function()
        finally:
            self._thread.graph = None
            graph.forget_results()
        return graph.replay, results

    def capture(self, function):
        function()
        replay, results = self.capture_as_user(function, self.pool)

        def replay_in_turn():
            if not getattr(self._thread, "has_turn", False):
                raise CaptureError("a replay outside a turn may interleave with another in the shared pool")
            replay()

        return replay_in_turn, results


@contextlib.contextmanager
def installed():
    simulated = SimulatedGpu()
    registry.forget()
    # The real flash-linear-attention can't run on a CPU, even where it is installed.
    with mock.patch.object(cuda, "of", lambda device: simulated), mock.patch.object(fla, "_installed", lambda: False):
        yield simulated
    registry.forget()
