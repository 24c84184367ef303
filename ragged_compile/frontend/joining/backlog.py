"""The work that one call has left waiting, and the moments at which it must run."""

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.core.autocast import autocast_state
from ragged_compile.core.options import Options
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.core.running import Call
from ragged_compile.frontend.joining import eager_ops
from ragged_compile.frontend.joining.halves import Halves
from ragged_compile.frontend.joining.handed_over import only_handed_over
from ragged_compile.frontend.joining.held import Held
from ragged_compile.frontend.joining.joined import Recipe, Source, Step, joined_graph, run_apart
from ragged_compile.frontend.joining.pending import Pending, Promise, fulfil, new_pending, pending_in, settle_all
from ragged_compile.frontend.random_state import RandomState

_TOO_MANY = Remark(Reason.RECOMPILE_LIMIT, "the graphs of this model have been joined in too many ways")
_WEIGHTS_MOVE = Remark(Reason.GRAPH_BREAK, "the weights move in the middle of a call, so its graphs can't be joined")


def can_wait_here() -> bool:
    """Not where somebody watches the ops as they run, as a checkpoint does, or will put a history on their results."""
    return not (
        _compat.in_custom_forward()
        or _compat.has_saved_tensor_hooks()
        or _compat.in_backward()
        or _compat.in_transform()
        or _compat.in_forward_mode()
    )


class _WriteWatch(_compat.TorchDispatchMode):
    """Settles before anything overwrites a tensor that the waiting work reads."""

    supports_higher_order_operators = True

    def __init__(self, backlog: "Backlog") -> None:
        super().__init__()
        self.backlog = backlog

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if storages := self.backlog.storages:
            written = (x for x in _compat.written_by(op, args, kwargs or {}) if x.layout == torch.strided)
            # Further down, where a pending operand would settle itself, autograd can't be reached again.
            if pending_in((args, kwargs)) or any(
                type(x) is not Pending and _compat.storage_id(x) in storages for x in written
            ):
                with torch.overrides.enable_reentrant_dispatch(), self:
                    self.backlog.settle()
        return op(*args, **(kwargs or {}))


class Backlog:
    def __init__(self, call: Call, options: Options, explained: bool) -> None:
        self._call, self._options, self._explained = call, options, explained
        self._lock, self._thread, self._dispatch = threading.RLock(), threading.get_ident(), _compat.dispatch_state()
        self._watch = _WriteWatch(self).__enter__()
        self.has_compiled = False  # Dynamo has, and its garbage may still hold tensors that the model has dropped
        self._clear()

    def _clear(self) -> None:
        self._steps: list[Step] = []
        self._held: list[Held] = []
        self._numbers: dict[Any, int] = {}  # of the inputs held
        self._seeds: list[int] = []  # one for each step that has dropout
        self._promised: list[weakref.ref[Any]] = []
        self._spared: set[Source] = set()
        self.storages: set[int] = set()

    # Waiting

    def _source(self, given: Any, is_state: bool) -> Source:
        if type(given) is Pending:
            return given.promise.source
        key = (id(given), given.requires_grad) if isinstance(given, Tensor) else len(self._held)
        if key not in self._numbers:
            self._numbers[key] = len(self._held)
            self._held.append(Held.of(given, is_state))
            self.storages.update([_compat.storage_id(given)] if isinstance(given, Tensor) else [])
        return self._numbers[key]

    def add(self, halves: Halves, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """Runs the half that can't wait, and returns the graph's results."""
        at_once, pending = halves.run_now(arguments), []
        if halves.taken:
            taken = zip(halves.taken, halves.part.inputs, strict=True)
            self._steps.append(
                Step(halves.part, tuple([self._source(arguments[at], own.is_state) for at, own in taken]))
            )
        if halves.draws:  # now, where a checkpoint or the model's own seeding expects it
            self._seeds.append(int(torch.randint(2**62, (), device="cpu")))
        learned = [held.given for held in self._held if held.is_learned] if halves.part.trains else []
        for at, result in enumerate(halves.results):
            promise = Promise(self, (len(self._steps) - 1, at), result.varies, result.is_aliased)
            geometry = halves.geometry(result, arguments)
            pending.append(new_pending(result.like, *geometry, promise, learned if result.is_learned else ()))
            self._promised.append(weakref.ref(pending[-1]))
        return halves.in_order(arguments, pending, at_once)

    def owns_all(self, arguments: Any) -> bool:
        return all(tensor.promise.owner is self for tensor in pending_in(arguments))

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._lock:
            may_wait = self._watch and threading.get_ident() == self._thread and self.owns_all((args, kwargs))
            if may_wait and can_wait_here() and (found := eager_ops.as_graph(function, args, kwargs, self._options)):
                halves, arguments, restructured = found
                return restructured(self.add(halves, arguments))
        settle_all((args, kwargs))
        return function(*args, **kwargs)

    # Running

    def settle(self, wanted: Sequence[Tensor] = ()) -> None:
        """In the middle of the call, where any row may be read."""
        with self._lock:
            if self._steps:
                spared = self._spared_by(wanted)
                self._collect()
                self._run(_compat.line_outside("torch", "ragged_compile"), set(), spared=spared)

    def _spared_by(self, wanted: Sequence[Tensor]) -> set[Source]:
        """A value that later steps took is often held only by a finished frame, and would need all its rows.

        It goes on waiting. If it is read after all, its work runs again, and later calls don't spare it.
        """
        if not wanted or self._seeds or self._steps[0].part.spares_nothing or _compat.in_custom_forward():
            return set()
        if any(tensor.promise.is_aliased for tensor in self._alive()):  # a write through one must reach the other
            return set()
        taken = {source for step in self._steps for source in step.sources}
        return taken - {tensor.promise.source for tensor in pending_in(wanted) if tensor.promise.owner is self}

    def give_up(self) -> None:
        for step in self._steps:
            step.part.is_given_up = True
        self._call.remark(Remark(Reason.GRAPH_BREAK, "another backend compiles a part of the model"))
        self._run("", set(), joins=False)

    def finish(self, box: list[Any], arguments: Any, other_references: int = 0) -> None:
        """At the end of the call, with its result in `box`, which is empty if it raised."""
        self._watch.__exit__(None, None, None)
        self._watch = None
        if box and self._steps:
            self._collect()
            self._run(None, only_handed_over(box, arguments, other_references))
        elif self._steps:  # the model may have kept a value, and its weights may change before that is read
            with contextlib.suppress(Exception):
                self._run("", set(), joins=False)

    def _alive(self) -> list[Pending]:
        return [tensor for promised in self._promised if (tensor := promised()) is not None]

    def _collect(self) -> None:
        if self.has_compiled or any(tensor.promise.source in self._spared for tensor in self._alive()):
            self.has_compiled = False
            gc.collect()

    def _inputs(self, trains: bool) -> list[Any]:
        if any(held.has_moved for held in self._held):  # as under offloading, whose saving would be lost
            self._steps[0].part.is_given_up = True
            self._call.remark(_WEIGHTS_MOVE)
        return [held.value(trains) for held in self._held]

    def _run(
        self, reader: str | None, handed_over: set[int], joins: bool = True, spared: Collection[Source] = ()
    ) -> None:
        alive = self._alive()
        waiting = [weakref.ref(tensor) for tensor in alive if tensor.promise.source in spared]
        alive = [tensor for tensor in alive if tensor.promise.source not in spared]
        self._steps[0].part.spares_nothing |= any(tensor.promise.source in self._spared for tensor in alive)
        kept = (at for at, x in enumerate(alive) if id(x) not in handed_over)
        wanted = tuple(tensor.promise.source for tensor in alive)
        recipe = Recipe(tuple(self._steps), wanted, frozenset(() if reader else kept), self._options, self._explained)
        inputs, storages = self._inputs(recipe.trains), self.storages
        is_detoured = recipe.trains and _compat.in_custom_forward()
        self._steps[0].part.is_given_up |= is_detoured
        self.storages = set()
        try:
            with self._dispatch(), _running(recipe.trains), _seeded(self._seeds, inputs):
                values = self._values(recipe, inputs, reader, joins) if alive else []
                _fulfil_all(alive, values, inputs, is_detoured)
        finally:
            self.storages = storages
        self._promised, self._spared = waiting, set(spared)
        if not waiting:
            self._clear()

    def _values(self, recipe: Recipe, inputs: list[Any], reader: str | None, joins: bool) -> Sequence[Any]:
        if not (joins and (found := joined_graph(recipe, inputs))):
            if joins:
                self._call.remark(_TOO_MANY)
            return run_apart(recipe, inputs)
        graph, sizes = found
        return graph.run([*sizes, *inputs], _compat.Caller(self._call.context, reader, True), self._call)


@contextlib.contextmanager
def _running(trains: bool) -> Iterator[None]:
    """The parts spell out their own casts and gradients, whatever modes have been entered since."""
    inference = torch.inference_mode(torch.is_inference_mode_enabled() and not trains)
    with inference, torch.set_grad_enabled(trains), autocast_state({}), _compat.outside_checkpoints():
        yield


@contextlib.contextmanager
def _seeded(seeds: list[int], inputs: list[Any]) -> Iterator[None]:
    """Whoever is drawing numbers when the work runs notices nothing."""
    with RandomState(inputs) if seeds else contextlib.nullcontext() as state:
        if state:
            state.seed(hash(tuple(seeds)) % 2**63)
        yield


def _fulfil_all(tensors: list[Pending], values: Sequence[Tensor], inputs: list[Any], is_detoured: bool) -> None:
    taken, learned, own = set(map(id, inputs)), [x for x in inputs if isinstance(x, Tensor) and x.requires_grad], []
    for tensor, value in zip(tensors, values, strict=True):
        if tensor.is_contiguous() and not value.is_contiguous():
            value = value.contiguous()
        own.append(value.view_as(value) if id(value) in taken else value)
        taken.add(id(value))
    for tensor, value in zip(tensors, own, strict=True):
        if value.requires_grad:
            value.register_hook(lambda gradient: None)  # `rejoin` can't follow the swap, so it must assume a reader
        fulfil(tensor, value, learned, is_detoured)
