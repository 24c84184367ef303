"""Runs consecutive native pieces, and the attention between them, with no Python in between.

The first call of each kind goes step by step, which lets the registry check and choose each kernel. If all that it
chose are C++ kernels, each later call of that kind is a single call into C++.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.kernels.attention import cpp as cpp_attention
from ragged_compile.kernels.attention.call import AttentionCall
from ragged_compile.kernels.attention.family import kind_of
from ragged_compile.kernels.attention.plan import Plan
from ragged_compile.kernels.cpu import cpp_pieces, stages
from ragged_compile.kernels.cpu.dispatch import PIECES, class_of
from ragged_compile.kernels.cpu.instructions import LINE, RowFormat
from ragged_compile.kernels.cpu.memory import lay_out
from ragged_compile.kernels.registry import is_order_fixed
from ragged_compile.ops import attention
from ragged_compile.program import Kind
from ragged_compile.runtime.code import filled, op_of
from ragged_compile.runtime.cpu.native_piece import NativePiece
from ragged_compile.runtime.steps import BoundStep, summary_of


def _operands(step: BoundStep) -> list[Any]:
    """Returns an attention step's operands: the slots of q, k, v and the plan's two tensors, the scale, the kernel."""
    assert step.run
    return filled(step.run.step.operation.args, step.inputs)


def _forms_made_by(step: BoundStep, forms: dict[int, RowFormat]) -> list[RowFormat] | None:
    """Returns the formats of a step's outputs, or None if it can't join the steps that made `forms`."""
    if isinstance(step.function, NativePiece):
        program = step.function.program
        wanted = {step.inputs[at]: form for at, form in program.rows}
        return list(program.outputs) if all(forms.get(slot, form) == form for slot, form in wanted.items()) else None
    if not step.run or op_of(step.run.step.operation) is not attention.run or step.run.step.operation.kwargs:
        return None
    q, k, v = (forms.get(slot) for slot in _operands(step)[:3])
    if not (q and k and v) or len(_operands(step)) > 7 or any(x.strides[2] != 1 for x in (q, k, v)):
        return None
    heads, size = q.sizes[1], v.sizes[2]
    return [RowFormat((1, heads, size), (heads * size, size if heads > 1 else heads * size, 1), 0, q.dtype)]


def _is_watched() -> bool:
    """Tells whether a tool, a dispatch mode or the profiler wants to see each step."""
    return running.is_explaining() or _compat.in_dispatch_mode() or _compat.is_profiling()


class NativeLayers:
    """Consecutive steps that run as one C++ call. It is called like a piece.

    That call takes a table, which lists the inputs, the outputs, the values between steps, the packed weights and the
    plans.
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
        plans = dict.fromkeys(tuple(_operands(step)[3:5]) for step in steps if step.run)
        self._plans = [(position[table], position[header]) for table, header in plans]
        parts = itertools.product(plans, range(stages.PLAN_VALUES))
        entries = (*inputs, *outputs, *offsets, *(step for step, _ in frozen), *parts)
        self._entries: dict[Hashable, int] = {entry: at for at, entry in enumerate(entries)}
        # There is an entry for each kind of call. It is None for a kind that goes step by step.
        self._stages: dict[Hashable, stages.NativeStages | None] = {}

    def __call__(self, size: int, *given: Tensor) -> Sequence[Tensor]:
        plans = [Plan.of(given[table], given[header]) for table, header in self._plans]
        if not size or _is_watched() or any(plan.q_offsets[-1] != size or not plan.k_offsets[-1] for plan in plans):
            return self._step_by_step(size, given)
        kind = class_of(size), torch.get_num_threads(), is_order_fixed(), *map(kind_of, plans)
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
        values = [*map(Tensor.data_ptr, tensors + outputs), *[start + size * offset for offset in self._offsets]]
        values += [0 if each is None else each.data_ptr() for each in packed]
        for plan in plans:
            values += stages.plan_values(plan)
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
        q, k, v, table, header, scale, name = _operands(step)
        plan = Plan.of(values[table], values[header])
        attended = AttentionCall.of(values[q], values[k], values[v], plan, scale, results[0], None)
        choice = plan.choices[name, attended.config]
        if choice.faults or not isinstance(choice.kernel, cpp_attention.CppKernel):
            return None
        entries = [q, k, v, *step.outputs, *(((table, header), part) for part in range(stages.PLAN_VALUES))]
        places = [self._entries[entry] for entry in entries]
        return stages.NativeStage(places, attention=cpp_attention.encoded(attended))


def with_native_layers(body: Sequence[BoundStep]) -> Iterator[BoundStep]:
    """Yields the steps, with each run of two or more that the C++ kernels can take joined into one."""
    at = 0
    while at < len(body):
        forms: dict[int, RowFormat] = {}
        end = at
        while end < len(body) and body[end].row_set == body[at].row_set and (made := _forms_made_by(body[end], forms)):
            forms.update(zip(body[end].outputs, made, strict=True))
            end += 1
        if end - at < 2:
            yield body[at]
        else:
            layers = NativeLayers(body[at:end], forms)
            layers.summary.kind, layers.summary.function = Kind.PIECE, layers
            yield layers.summary
        at = max(end, at + 1)
