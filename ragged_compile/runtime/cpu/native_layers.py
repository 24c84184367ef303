"""Runs consecutive native pieces, and the attention between them, with no Python in between.

The first call of each kind goes step by step, which lets the registry check and choose each kernel. If all that it
chose are C++ kernels, each later call of that kind is a single call into C++.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.kernels.attention.family import kind_of
from ragged_compile.kernels.cpu import cpp_pieces, stages
from ragged_compile.kernels.cpu.dispatch import PIECES, class_of
from ragged_compile.kernels.cpu.instructions import LINE, RowFormat
from ragged_compile.kernels.cpu.memory import lay_out
from ragged_compile.kernels.registry import is_order_fixed
from ragged_compile.program import Kind, Spec
from ragged_compile.runtime.cpu.native_attention import NativeAttention
from ragged_compile.runtime.cpu.native_piece import NativePiece
from ragged_compile.runtime.steps import BoundStep, summary_of


def _forms_made_by(step: BoundStep, forms: dict[int, RowFormat], specs: Mapping[int, Spec]) -> list[RowFormat] | None:
    """Returns the formats of a step's outputs, or None if it can't join the steps that made `forms`."""
    if isinstance(step.function, NativePiece):
        program = step.function.program
        wanted = {step.inputs[at]: form for at, form in program.rows}
        return list(program.outputs) if all(forms.get(slot, form) == form for slot, form in wanted.items()) else None
    layer, result = NativeAttention.of(step), specs.get(step.outputs[0]) if step.outputs else None
    form = layer.result_form(forms, result.shape[-1]) if layer and result else None
    return [form] if form else None


def _is_watched() -> bool:
    """Tells whether a tool, a dispatch mode or the profiler wants to see each step."""
    return running.is_explaining() or _compat.in_dispatch_mode() or _compat.is_profiling()


class NativeLayers:
    """Consecutive steps that run as one C++ call. It is called like a piece.

    That call takes a table, which lists the inputs, the outputs, the values between steps, the packed weights and the
    numbers of each attention's source.
    """

    def __init__(self, steps: Sequence[BoundStep], forms: dict[int, RowFormat]) -> None:
        self._steps, self.summary = steps, summary_of(steps)
        inputs, outputs = self.summary.inputs, self.summary.outputs
        position = {slot: at for at, slot in enumerate(inputs)}
        pieces = [(step, step.function) for step in steps if isinstance(step.function, NativePiece)]
        rows = {step.inputs[at]: form for step, piece in pieces for at, form in piece.program.rows}
        self._rows = [(position[slot], form) for slot, form in rows.items() if slot in position]
        self._loose = {position[step.inputs[at]] for step, piece in pieces for at in piece.program.loose}
        self._outputs = [forms[slot] for slot in outputs]
        between = {slot: form for slot, form in forms.items() if slot not in outputs}
        sizes = {slot: -(-form.width * form.dtype.itemsize // LINE) * LINE for slot, form in between.items()}
        offsets, self._row_bytes = lay_out([(*step.inputs, *step.outputs) for step in steps], sizes)
        self._offsets = list(offsets.values())
        frozen = [(step, piece) for step, piece in pieces if piece.packed]
        self._frozen = [
            (piece.packed, [position[step.inputs[at]] for at in piece.program.weights]) for step, piece in frozen
        ]
        self._layers = {step: layer for step in steps if (layer := NativeAttention.of(step))}
        self._sources = list(dict.fromkeys(layer.source for layer in self._layers.values()))
        # A cache or a plan is no operand itself, and its source gives its numbers.
        read = {slot for source in self._sources for slot in source}
        self._tensors = [at for at, slot in enumerate(inputs) if slot not in read]
        numbers = ((source, at) for source in self._sources for at in range(source.COUNT))
        entries = (*(inputs[at] for at in self._tensors), *outputs, *offsets, *(step for step, _ in frozen), *numbers)
        self._entries: dict[Hashable, int] = {entry: at for at, entry in enumerate(entries)}
        # There is an entry for each kind of call. It is None for a kind that goes step by step.
        self._stages: dict[Hashable, stages.NativeStages | None] = {}

    def __call__(self, size: int, *given: Tensor) -> Sequence[Tensor]:
        slots, layouts = dict(zip(self.summary.inputs, given, strict=True)), dict[Hashable, Any]()
        found: Any = (
            [source.numbers(slots, layouts) for source in self._sources] if size and not _is_watched() else [None]
        )
        plans = dict.fromkeys([each and each[0] for each in found])
        if not all([plan and plan.q_offsets[-1] == size and plan.k_offsets[-1] for plan in plans]):
            return self._step_by_step(size, given)
        kinds = {plan: kind_of(plan) for plan in plans}
        kind = class_of(size), torch.get_num_threads(), is_order_fixed(), *map(kinds.get, [each[0] for each in found])
        if not (known := self._stages.get(kind)):
            return self._step_by_step(size, given, None if kind in self._stages else kind)
        tensors = list(given)
        for at in self._loose:
            tensors[at] = tensors[at].contiguous()
        for at, form in self._rows:
            tensors[at] = form.dense(tensors[at], size)
        outputs = [form.empty(size) for form in self._outputs]
        packed = [prepare([given[at] for at in weights]) for prepare, weights in self._frozen if prepare]
        memory = cpp_pieces.new_memory(size * self._row_bytes + known.workspace_bytes(size))
        start = memory.data_ptr()
        values = [*map(Tensor.data_ptr, [tensors[at] for at in self._tensors] + outputs)]
        values += [start + size * offset for offset in self._offsets]
        values += [0 if each is None else each.data_ptr() for each in packed]
        for _, numbers in found:
            values += numbers
        known.run(values, size, start + size * self._row_bytes)
        return outputs

    def _step_by_step(self, size: int, given: Sequence[Tensor], new_kind: Hashable = None) -> list[Tensor]:
        """Runs the steps one by one. With `new_kind`, it also records the kernels that they chose for that kind."""
        values: Any = dict(zip(self.summary.inputs, given, strict=True))
        sizes: Any = {self.summary.row_set: size}
        found = []
        for step in self._steps:
            results = step.function(*step.arguments(values, sizes))
            if new_kind:
                found.append(self._stage(step, size, values, results))
            step.finish(values, results)
        if new_kind:
            self._stages[new_kind] = stages.NativeStages(list(filter(None, found))) if all(found) else None
        return [values[slot] for slot in self.summary.outputs]

    def _stage(self, step: BoundStep, size: int, values: Any, results: Sequence[Tensor]) -> stages.NativeStage | None:
        """Returns the C++ stage for a step that has just run, or None unless it ran in C++ with no fault to report."""
        if isinstance(step.function, NativePiece):
            call = step.function.call_of(size, [values[slot] for slot in step.inputs])
            choice, entries = PIECES.choose(call), [*step.inputs, *step.outputs, *[step] * (call.packed is not None)]
            if choice.faults or not isinstance(choice.kernel, cpp_pieces.ByOutputsKernel):
                return None
            return stages.NativeStage([self._entries[entry] for entry in entries], choice.kernel.schedule(call))
        encoded = (layer := self._layers[step]).encoded(values, results[0])
        return (
            stages.NativeStage([self._entries[entry] for entry in layer.entries], attention=encoded)
            if encoded
            else None
        )


def with_native_layers(body: Sequence[BoundStep], specs: Mapping[int, Spec]) -> Iterator[BoundStep]:
    """Yields the steps, with each run of two or more that the C++ kernels can take joined into one."""
    at = 0
    while at < len(body):
        forms: dict[int, RowFormat] = {}
        end = at
        while end < len(body) and body[end].row_set == body[at].row_set:
            if not (made := _forms_made_by(body[end], forms, specs)):
                break
            forms.update(zip(body[end].outputs, made, strict=True))
            end += 1
        if end - at < 2:
            yield body[at]
        else:
            layers = NativeLayers(body[at:end], forms)
            layers.summary.kind, layers.summary.function = Kind.PIECE, layers
            yield layers.summary
        at = max(end, at + 1)
