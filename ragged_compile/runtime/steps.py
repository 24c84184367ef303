"""Gives each of a program's steps the function that runs it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from ragged_compile.ops.define import STEP_FORMS
from ragged_compile.ops.select import Selection
from ragged_compile.program import EagerStep, Kind, PieceStep, Program, RunStep, SelectStep, Slots, Step
from ragged_compile.runtime.code import as_module, filled, op_of
from ragged_compile.runtime.cpu.frozen_weights import FrozenPiece
from ragged_compile.runtime.cpu.native_piece import NativePiece
from ragged_compile.runtime.pieces import Piece


@dataclasses.dataclass(eq=False)
class BoundStep:
    """A program's `Step`, with the function that runs it. The fields that they share mean the same."""

    kind: Kind
    function: Callable[..., Any]  # It returns one value for each output.
    inputs: Slots
    outputs: Slots
    row_set: int = 0
    frees: Slots = ()
    checkpoint: int | None = None
    piece: Piece | None = None
    run: "MixerRun | None" = None
    narrowing: int | None = None

    def arguments(self, values: list[Any], sizes: Sequence[int]) -> list[Any]:
        """Gathers what `function` takes. A piece takes its token count first."""
        inputs = [values[slot] for slot in self.inputs]
        return [sizes[self.row_set], *inputs] if self.kind is Kind.PIECE else inputs

    def finish(self, values: list[Any], results: Sequence[Any]) -> None:
        """Puts the step's results in their slots, and clears the slots that no later step reads."""
        for slot, result in zip(self.outputs, results, strict=True):
            values[slot] = result
        for slot in self.frees:
            values[slot] = None


def run_steps(steps: Sequence[BoundStep], values: list[Any], sizes: Sequence[int]) -> None:
    for step in steps:
        step.finish(values, step.function(*step.arguments(values, sizes)))


def summary_of(steps: Sequence[BoundStep]) -> BoundStep:
    """Returns one step that stands for several.

    It has the slots that they read from outside, leave for later steps, and free. Its function is a placeholder.
    """
    made = [slot for step in steps for slot in step.outputs]
    freed = {slot for step in steps for slot in step.frees}
    inputs = tuple(dict.fromkeys(slot for step in steps for slot in step.inputs if slot not in made))
    outputs = tuple(slot for slot in made if slot not in freed)
    return BoundStep(Kind.EAGER, tuple, inputs, outputs, steps[0].row_set, tuple(freed.intersection(inputs)))


class MixerRun:
    """The function of a `RunStep`, which calls a mixer's ragged op."""

    def __init__(self, step: RunStep) -> None:
        self.step, op = step, op_of(step.operation)
        self.fills_buffer = op in STEP_FORMS  # Such an op can write its result into `out`.
        self._op = functools.partial(STEP_FORMS[op], layer=step.layer) if self.fills_buffer else op

    def __call__(self, *inputs: Any, **out: Tensor) -> list[Tensor]:
        args, kwargs = self.step.operation.args, self.step.operation.kwargs
        keywords = dict(zip(kwargs, filled([*kwargs.values()], inputs), strict=True))
        results = self._op(*filled(args, inputs), **keywords, **out)
        return [results] if isinstance(results, Tensor) else [results[at] for at in self.step.results]


Show = Callable[[str, fx.GraphModule], None]  # It is given each module that will run, for a debugger.


class BoundProgram:
    """A program whose steps all have their functions."""

    def __init__(self, program: Program, compiler: str, show: Show) -> None:
        self.program, self._compiler = program, compiler
        self.steps = [self._bind(number, step, show) for number, step in enumerate((*program.head, *program.body))]
        self.head, self.body = self.steps[: len(program.head)], self.steps[len(program.head) :]

    def _piece_function(self, step: PieceStep, piece: Piece) -> Callable[..., Any]:
        """Wraps a piece in what its step asks for: frozen weights, the C++ kernels, both or neither."""
        is_weight = [slot in self.program.weights for slot in step.inputs]

        def in_torch(piece: Piece) -> Callable[..., Any]:
            return FrozenPiece(piece, step.prepare, is_weight) if step.prepare else piece

        if step.native is None:
            return in_torch(piece)
        uncompiled = Piece.of(dataclasses.replace(step, to_compile=None), self._compiler)
        return NativePiece(step.native, in_torch(piece), in_torch(uncompiled), step.packs_ahead)

    def _bind(self, number: int, step: Step, show: Show) -> BoundStep:
        bound = BoundStep(step.kind, tuple, step.inputs, step.outputs, step.row_set, step.frees, step.checkpoint)
        if isinstance(step, EagerStep):
            module = as_module(step.code)
            show(f"ragged_eager_{number}", module)  # This may replace the module's `forward`.
            bound.function, bound.narrowing = module.forward, step.narrowing
        elif isinstance(step, SelectStep):
            select, arguments = self.program.selector.select, step.arguments
            bound.function = lambda *inputs: (select(*filled(arguments, inputs)),)
        elif isinstance(step, PieceStep):
            bound.piece = Piece.of(step, self._compiler)
            show(f"ragged_piece_{bound.piece.number}", bound.piece.module)
            bound.function = self._piece_function(step, bound.piece)
        else:
            assert isinstance(step, RunStep)
            bound.function = bound.run = MixerRun(step)
        return bound

    def select(self, arguments: Sequence[Any]) -> tuple[list[Any], Selection]:
        """Finds a call's rows. Nothing has been written yet, so the call may still run padded instead."""
        values = [*arguments, *self.program.initial]
        run_steps(self.head, values, ())
        return values, values[self.head[-1].outputs[0]]
