"""The eager steps around a stretch, as three fused functions.

    marks:   the masks                       ->  what the planner reads, and the rows that the outputs will lack
    stage:   the inputs, the row index       ->  the graph's input buffers
    finish:  the graph's results, positions  ->  the outputs

Each is traced from the program's first step on, and what it doesn't use is dropped.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.ops.select_on_device import SUBSTITUTES, DeviceSelection, Planned
from ragged_compile.program import EagerStep, Kind, Program, SelectStep, Size, Step, TensorType
from ragged_compile.runtime.code import filled, interpret
from ragged_compile.runtime.cuda.lean.fused import Fused, Unsuited
from ragged_compile.runtime.cuda.stretch import Stretch


def _size(size: Size, sizes: Sequence[Any]) -> Any:
    return size if isinstance(size, int) else _compat.evaluate_size(size, *sizes)


def _picker(slots: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Returns a function that picks these slots. Unlike `itemgetter`, it gives a tuple however few they are."""
    return operator.itemgetter(*slots) if len(slots) > 1 else lambda values: tuple([values[slot] for slot in slots])


def eager_steps(program: Program) -> tuple[list[Step], list[Step]]:
    """Returns the steps before a program's only stretch, select included, and the steps after it."""
    packed = [at for at, step in enumerate(program.body) if step.kind is not Kind.EAGER]
    return [*program.head, *program.body[: packed[0]]], list(program.body[packed[-1] + 1 :])


class Edges:
    """The three fused functions of one program, and the slots that they read and fill."""

    def __init__(self, program: Program, stretch: Stretch, compiler: str) -> None:
        assert program.signature
        self._program, self._signature, self._space = program, program.signature, stretch.summary.row_set
        self._before, self._after = eager_steps(program)
        planned = {slot for slots in stretch.plan_slots for slot in slots}
        self.staged = [slot for slot in stretch.summary.inputs if slot not in program.weights | planned]
        self._results = stretch.summary.outputs
        self._is_narrow = [stretch.row_set_of(slot) != self._space for slot in self._results]
        read_after = {*program.outputs, *(slot for step in self._after for slot in step.inputs)}
        self._read = sorted(read_after.union(self.staged, *(step.inputs for step in self._before)))
        self._kept = [slot for step in self._before for slot in step.outputs if slot in read_after]

        self._types = {slot: kind for slot in self._read if isinstance(kind := self._type_of(slot), TensorType)}
        constants = [slot for slot in self._types if slot >= program.arguments]
        self._constants = tuple(program.initial[slot - program.arguments] for slot in constants)
        self._pick = _picker([slot for slot in self._types if slot < program.arguments])
        device = program.selector.spaces[self._space].device
        # These are positions in the result of `tensors_of`.
        self.on_host = [at for at, kind in enumerate(self._types.values()) if kind.device != device]
        self.sizes_of = _picker(self._signature.sizes)
        # These are the shape and dtype of one row of each of the stretch's results. They are known once a graph has
        # run.
        self.result_types: list[tuple[torch.Size, torch.dtype]] = []
        self.marks = Fused(self._marks, self._examples, compiler)
        self.stage = Fused(self._stage, self._stage_examples, compiler, owned=len(self.staged))
        self.finish = Fused(self._finish, self._finish_examples, compiler)

    def tensors_of(self, arguments: Sequence[Any]) -> tuple[Tensor, ...]:
        """Returns the arguments and constants that all three functions take as their first tensors."""
        return self._pick(arguments) + self._constants

    def _type_of(self, slot: int) -> Size | TensorType | None:
        if slot < self._program.arguments:
            if (kind := self._signature.arguments[slot]) is None:
                raise Unsuited("an argument varies by more than the batch's sizes")
            return kind
        given = self._program.initial[slot - self._program.arguments]
        return TensorType(given.shape, given.stride(), given.dtype, given.device) if isinstance(given, Tensor) else None

    def _examples(self, sizes: Sequence[Any]) -> list[Tensor]:
        def example(kind: TensorType) -> Tensor:
            shape, stride = ([_size(size, sizes) for size in each] for each in (kind.shape, kind.stride))
            return torch.empty_strided(shape, stride, dtype=kind.dtype, device=kind.device)

        return [example(kind) for kind in self._types.values()]

    def _run_before(
        self, sizes: Sequence[Any], tensors: Sequence[Tensor], planned: Planned, steps: int | None = None
    ) -> list[Any]:
        """Interprets the steps before the stretch, or only the first `steps` of them, and returns the slots."""
        kinds = self._signature.arguments
        values = [_size(kind, sizes) if isinstance(kind, Size) else None for kind in kinds] + [*self._program.initial]
        for slot, tensor in zip(self._types, tensors, strict=False):
            values[slot] = tensor
        return self._run(self._before[:steps], values, planned)

    def _run(self, steps: Sequence[Step], values: list[Any], planned: Planned) -> list[Any]:
        for step in steps:
            inputs = [values[slot] for slot in step.inputs]
            if isinstance(step, SelectStep):
                given = filled(step.arguments, inputs)
                results = [DeviceSelection(self._program.selector, given, self._space, planned)]
            else:
                assert isinstance(step, EagerStep)
                results = interpret(step.code, inputs, SUBSTITUTES)
            for slot, result in zip(step.outputs, results, strict=True):
                values[slot] = result
        return values

    def _marks(self, sizes: Sequence[Any], tensors: Sequence[Tensor]) -> list[Tensor]:
        head = self._program.head
        selection = self._run_before(sizes, tensors, Planned(), len(head))[head[-1].outputs[0]]
        # The planner fills the second with positions.
        return [selection.marks(), self._on_device(2, *selection.shape, dtype=torch.int32), *selection.omitted()]

    # `stage` takes one more size, which comes last: the number of packed rows. `finish` also takes that of narrow rows.

    def _on_device(self, *shape: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._program.selector.spaces[self._space].device)

    def buffers(self, tokens: Any) -> list[Tensor]:
        """Allocates the graph's input buffers for this many tokens."""
        specs = [self._program.specs[slot] for slot in self.staged]
        return [torch.zeros(spec.sizes(tokens), dtype=spec.dtype, device=spec.device) for spec in specs]

    def _kept_of(self, values: list[Any]) -> list[int]:
        """Returns the slots that `stage` computes and hands on to `finish`.

        A view of an input is computed again instead, since `finish` may write to that input and must know of the alias.
        """
        inputs = {_compat.storage_id(values[slot]) for slot in self._types}
        tensors = (slot for slot in self._kept if isinstance(values[slot], Tensor))
        return [slot for slot in tensors if _compat.storage_id(values[slot]) not in inputs]

    def _blank_plan(self, rows: Any) -> Planned:
        return Planned(self._on_device(rows, 2, dtype=torch.long), self._on_device(rows, dtype=torch.int32))

    def _stage_examples(self, sizes: Sequence[Any]) -> list[Tensor]:
        return [*self._examples(sizes[:-1]), *self._blank_plan(sizes[-1])[:2], *self.buffers(sizes[-1])]

    def _stage(self, sizes: Sequence[Any], tensors: Sequence[Tensor]) -> list[Tensor]:
        """Fills the graph's input buffers, and returns the tensors that `finish` reads again."""
        places, narrowing, *buffers = tensors[len(self._types) :]
        values = self._run_before(sizes[:-1], tensors, Planned(places, narrowing))
        for slot, buffer in zip(self.staged, buffers, strict=True):
            buffer.copy_(values[slot])
        return [values[slot] for slot in self._kept_of(values)]

    def _finish_examples(self, sizes: Sequence[Any]) -> list[Tensor]:
        given, rows = self._examples(sizes[:-2]), sizes[-2:]
        values = self._run_before(sizes[:-2], given, self._blank_plan(rows[0]))
        positions = self._on_device(2, *values[self._program.head[-1].outputs[0]].shape, dtype=torch.int32)
        kinds = zip(self._is_narrow, self.result_types, strict=True)
        results = [self._on_device(rows[is_narrow], *shape, dtype=dtype) for is_narrow, (shape, dtype) in kinds]
        kept = [values[slot] for slot in self._kept_of(values)]
        return [*given, positions, *results, *(x.new_empty_strided(x.shape, x.stride()) for x in kept)]

    def _finish(self, sizes: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
        positions, *made = tensors[len(self._types) :]
        planned = self._blank_plan(sizes[-2])._replace(positions=positions)
        values = self._run_before(sizes[:-2], tensors, planned)
        kept = self._kept_of(values)
        for slot, tensor in zip((*self._results, *kept), made, strict=True):
            values[slot] = tensor
        self._run(self._after, values, planned)
        return [values[slot] for slot in self._program.outputs]
