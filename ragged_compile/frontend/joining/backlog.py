"""The work that one call has left waiting, and the moments at which it must run."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.core.autocast import autocast_state
from ragged_compile.core.options import Options
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.core.stats import Call
from ragged_compile.frontend.joining import eager_ops
from ragged_compile.frontend.joining.halves import Halves
from ragged_compile.frontend.joining.handed_over import only_handed_over
from ragged_compile.frontend.joining.joined import Recipe, Source, Step, joined_graph, run_apart
from ragged_compile.frontend.joining.pending import Pending, Promise, fulfil, new_pending, pending_in, settle_all

_TOO_MANY = Remark(Reason.RECOMPILE_LIMIT, "the graphs of this model have been joined in too many ways")
_WEIGHTS_MOVE = Remark(Reason.GRAPH_BREAK, "the weights move in the middle of a call, so its graphs can't be joined")


def can_wait_here() -> bool:
    """Not where somebody watches the ops as they run, as a checkpoint does, or will put a history on their results."""
    return not (
        _compat.in_custom_forward()
        or _compat.has_saved_tensor_hooks()
        or _compat.in_transform()
        or _compat.in_forward_mode()
    )


class _Held(NamedTuple):
    given: Any
    alias: Any  # keeps its memory, were `data` to be replaced, and is where its gradient is taken
    version: int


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
        self._watch = _WriteWatch(self).__enter__()
        self.has_compiled = False  # Dynamo has, and its garbage may still hold tensors that the model has dropped
        self._clear()

    def _clear(self) -> None:
        self._steps: list[Step] = []
        self._held: list[_Held] = []
        self._numbers: dict[int, int] = {}  # of the tensors held, by id
        self._promised: list[tuple[weakref.ref[Any], bool]] = []  # and whether the model stores it
        self.storages: set[int] = set()

    # Waiting

    def _source(self, given: Any) -> Source:
        if type(given) is Pending:
            return given.promise.source
        if not isinstance(given, Tensor):
            self._held.append(_Held(given, given, 0))
            return len(self._held) - 1
        if id(given) not in self._numbers:
            self._numbers[id(given)] = len(self._held)
            with torch.inference_mode(given.is_inference()):  # leaving it also turns gradients on
                self._held.append(_Held(given, given.view_as(given), _compat.version_of(given)))
            self.storages.add(_compat.storage_id(given))
        return self._numbers[id(given)]

    def add(self, halves: Halves, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """Runs the half that can't wait, and returns the graph's results."""
        at_once, pending = halves.run_now(arguments), []
        if halves.taken:
            self._steps.append(Step(halves.part, tuple([self._source(arguments[at]) for at in halves.taken])))
        learned = [held.given for held in self._held if _is_learned(held.given)] if halves.part.trains else []
        for at, result in enumerate(halves.results):
            promise = Promise(self, (len(self._steps) - 1, at), result.varies)
            geometry = halves.geometry(result, arguments)
            pending.append(new_pending(result.like, *geometry, promise, learned if result.is_learned else ()))
            self._promised.append((weakref.ref(pending[-1]), result.is_stored))
        return halves.in_order(arguments, pending, at_once)

    def owns_all(self, arguments: Any) -> bool:
        return all(tensor.promise.owner is self for tensor in pending_in(arguments))

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        may_wait = self._watch and can_wait_here() and self.owns_all((args, kwargs))
        if may_wait and (found := eager_ops.as_graph(function, args, kwargs, self._options)):
            halves, arguments, restructured = found
            return restructured(self.add(halves, arguments))
        settle_all((args, kwargs))
        return function(*args, **kwargs)

    # Running

    def settle(self) -> None:
        """In the middle of the call, where any row may be read."""
        self._run(_compat.line_outside("torch", "ragged_compile"), set())

    def give_up(self) -> None:
        for step in self._steps:
            step.part.is_given_up = True
        self._run("", set(), joins=False)

    def finish(self, box: list[Any], arguments: Any, other_references: int = 0) -> None:
        """At the end of the call, with its result in `box`. If it raised, what is left is settled when it is read."""
        self._watch.__exit__(None, None, None)
        self._watch = None
        if box and self._steps:
            self._collect()
            self._run(None, only_handed_over(box, arguments, other_references))

    def _collect(self) -> None:
        if self.has_compiled:
            self.has_compiled = False
            gc.collect()

    def _inputs(self, trains: bool) -> list[Any]:
        inputs = []
        for given, alias, version in self._held:
            if isinstance(given, Tensor) and _compat.version_of(given) != version:
                raise RuntimeError(
                    "a tensor was changed in place before ragged_compile had run the layers that read it"
                )
            has_moved = isinstance(given, Tensor) and given.data_ptr() != alias.data_ptr()
            inputs.append(alias if has_moved or (trains and _is_learned(given)) else given)
            if has_moved:  # as under offloading, whose saving would be lost
                self._steps[0].part.is_given_up = True
                self._call.remark(_WEIGHTS_MOVE)
        return inputs

    def _run(self, reader: str | None, handed_over: set[int], joins: bool = True) -> None:
        if joins:
            self._collect()
        alive = [(tensor, is_stored) for promised, is_stored in self._promised if (tensor := promised()) is not None]
        kept = (at for at, (x, is_stored) in enumerate(alive) if is_stored or id(x) not in handed_over)
        wanted = tuple(tensor.promise.source for tensor, _ in alive)
        recipe = Recipe(tuple(self._steps), wanted, frozenset(() if reader else kept), self._options, self._explained)
        inputs, storages = self._inputs(recipe.trains), self.storages
        self.storages = set()
        try:
            with _running(recipe.trains):
                values = self._values(recipe, inputs, reader, joins) if alive else []
                _fulfil_all([tensor for tensor, _ in alive], values, inputs)
        finally:
            self.storages = storages
        self._clear()

    def _values(self, recipe: Recipe, inputs: list[Any], reader: str | None, joins: bool) -> Sequence[Any]:
        if not (joins and (found := joined_graph(recipe, inputs))):
            self._call.remark(
                _TOO_MANY if joins else Remark(Reason.GRAPH_BREAK, "another backend compiles a part of the model")
            )
            return run_apart(recipe, inputs)
        graph, sizes = found
        return graph.run([*sizes, *inputs], _compat.Caller(self._call.context, reader, True), self._call)


def _is_learned(given: Any) -> bool:
    return isinstance(given, Tensor) and given.requires_grad


@contextlib.contextmanager
def _running(trains: bool) -> Iterator[None]:
    """The parts spell out their own casts and gradients, whatever modes have been entered since."""
    inference = torch.inference_mode(torch.is_inference_mode_enabled() and not trains)
    with inference, torch.set_grad_enabled(trains), autocast_state({}), _compat.outside_checkpoints():
        yield


def _fulfil_all(tensors: list[Pending], values: Sequence[Tensor], inputs: list[Any]) -> None:
    taken, learned, own = set(map(id, inputs)), list(filter(_is_learned, inputs)), []
    for tensor, value in zip(tensors, values, strict=True):
        if tensor.is_contiguous() and not value.is_contiguous():
            value = value.contiguous()
        own.append(value.view_as(value) if id(value) in taken else value)
        taken.add(id(value))
    for tensor, value in zip(tensors, own, strict=True):
        if value.requires_grad:
            value.register_hook(lambda gradient: None)  # `rejoin` can't follow the swap, so it must assume a reader
        tensor.promise.outcome += tensor, learned
        fulfil(tensor, value)
