"""The attention steps that can stand between native pieces, and the numbers that their C++ stage takes on each call.

Those numbers replace the first fields of `Call` in attention.h. Each is named by an *entry*: a slot, whose address is
meant, or the place of a number among those that a `source` gives.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import increment_version

from ragged_compile.kernels.attention import cpp
from ragged_compile.kernels.attention.call import AttentionCall
from ragged_compile.kernels.attention.plan import Plan
from ragged_compile.kernels.cpu.instructions import RowFormat
from ragged_compile.ops import attention
from ragged_compile.ops.caches import cache_rows, pitch_of
from ragged_compile.ops.decode import step as decode_step
from ragged_compile.runtime.code import filled, op_of
from ragged_compile.runtime.steps import BoundStep

Slots = Mapping[int, Any]
Numbers = tuple[Plan, Sequence[int]] | None  # It is None if this call must go step by step.


def _plan_numbers(plan: Plan) -> list[int]:
    return [*plan.addresses, len(plan.q_offsets) - 1]


class PackedKeys(NamedTuple):
    """The source of attention over keys that a piece has made. Layers with one plan have equal sources."""

    table: int
    header: int
    COUNT = 5  # type: ignore[misc]

    def numbers(self, values: Slots, known: dict[Hashable, Any]) -> Numbers:
        plan = Plan.of(values[self.table], values[self.header])
        return plan, _plan_numbers(plan)


class CachedKeys(NamedTuple):
    """The source of a decode step's attention, which reads one layer's caches in place."""

    keys: int
    values: int
    plan: int
    COUNT = 12  # type: ignore[misc]

    def numbers(self, values: Slots, known: dict[Hashable, Any]) -> Numbers:
        """`known` keeps what is the same for all the caches of one layout."""
        k, v, step = values[self.keys], values[self.values], values[self.plan]
        if step.sight.column is not None:  # The caller's own tensors are written, and autograd must hear of it.
            increment_version((k, v))
        layout = self.plan, k.shape, k.stride(), v.stride(), step.may_share(k, v)
        if layout not in known:
            own = step.of(k, v, pitch := pitch_of(k))
            rows = step.sequences * pitch + own.column
            are_in_place = all(cache_rows(x, pitch).data_ptr() == x.data_ptr() for x in (k, v))
            numbers = *_plan_numbers(own.plan), k.stride(2), k.stride(1), v.stride(2), v.stride(1), rows.data_ptr()
            known[layout] = are_in_place and not (own.scores or own.cascade) and (own.plan, numbers, rows)
        return (found[0], (k.data_ptr(), v.data_ptr(), *found[1])) if (found := known[layout]) else None


class NativeAttention(NamedTuple):
    """One attention step. In a decode step `k` and `v` are the new entries, of which cross-attention has none."""

    q: int
    k: int | None
    v: int | None
    out: int
    source: PackedKeys | CachedKeys
    scale: float
    kernel: str

    @staticmethod
    def of(step: BoundStep) -> "NativeAttention | None":
        """Describes a step, or returns None unless it is attention with no bias, soft cap or other setting."""
        if not step.run or (operation := step.run.step.operation).kwargs:
            return None
        q, k, v, *read, scale, kernel = filled(operation.args, step.inputs)
        kind = {(attention.run, 2): PackedKeys, (decode_step.run, 3): CachedKeys}.get((op_of(operation), len(read)))
        return NativeAttention(q, k, v, step.outputs[0], kind(*read), scale, kernel) if kind else None

    def result_form(self, forms: Mapping[int, RowFormat], value_size: int) -> RowFormat | None:
        """Returns the format of its result, or None unless pieces give its operands in a form that the kernel takes."""
        q, *entries = given = [forms.get(slot) for slot in self[:3] if slot is not None]
        if q is None or not all(x and x.strides[2] == 1 for x in given):
            return None
        is_cached = type(self.source) is CachedKeys
        if is_cached and not all(x and (x.sizes[1] == 1 or x.strides[1] == x.sizes[2]) for x in entries):
            return None
        return RowFormat((1, q.sizes[1], value_size), (q.sizes[1] * value_size, value_size, 1), 0, q.dtype)

    @property
    def entries(self) -> list[Hashable]:
        numbers = [(self.source, at) for at in range(self.source.COUNT)]
        if type(self.source) is PackedKeys:
            return [self.q, self.out, self.k, self.v, *numbers]
        return [self.q, self.out, *numbers, *[slot for slot in (self.k, self.v) if slot is not None]]

    def encoded(self, values: Slots, out: Tensor) -> bytes | None:
        """Encodes the call that has just run, or returns None unless it ran in C++ with no fault to report."""
        if type(source := self.source) is PackedKeys:
            k, v, plan = values[self.k], values[self.v], Plan.of(values[source.table], values[source.header])  # type: ignore[index]
        else:
            keys, cached, step = map(values.get, source)
            plan = step.of(keys, cached, pitch := pitch_of(keys)).plan  # type: ignore[union-attr, arg-type]
            k, v = cache_rows(keys, pitch), cache_rows(cached, pitch)  # type: ignore[arg-type]
        call = AttentionCall.of(values[self.q], k, v, plan, self.scale, out, None)
        choice = plan.choices[self.kernel, call.config]
        return cpp.encoded(call) if isinstance(choice.kernel, cpp.CppKernel) and not choice.faults else None
