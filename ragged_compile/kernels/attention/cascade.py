"""Cascade attention: the queries of a group attend to their shared prefix together, and each to its own keys apart.

The two results are merged by their log-sum-exps. That reads a prefix once, but costs a second call and the merge, so
the registry times it against plain attention.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

from ragged_compile.kernels.attention import dispatch
from ragged_compile.kernels.attention.call import AttentionCall, empty_lse
from ragged_compile.kernels.attention.plan import Plan
from ragged_compile.kernels.registry import Family, FunctionKernel, Kernel, agree


@dataclasses.dataclass(frozen=True)
class Cascade:
    """The two plans of a decode step in which groups of sequences share a prefix."""

    together: Plan  # It has a segment for each group's prefix, with the queries in `order`.
    apart: Plan  # It has a segment for each query's own keys.
    order: Tensor  # It sorts the queries by group, and `inverse` undoes that.
    inverse: Tensor
    kernels: dict[Any, Kernel["_CascadeCall"]] = dataclasses.field(default_factory=dict)  # The keys are `Config`s.


class _CascadeCall(NamedTuple):
    """One layer's attention in both forms. `whole` is the plain call, and `kernel` is the `kernel` option."""

    cascade: Cascade
    whole: AttentionCall
    kernel: str


def _attend_plainly(call: _CascadeCall) -> None:
    dispatch.attend(call.kernel, call.whole)


def _attend_in_two_parts(call: _CascadeCall) -> None:
    (cascade, whole, kernel), count = call, call.cascade.together.size
    q, own_lse = whole.q.index_select(0, cascade.order), empty_lse(whole.q)
    out, lse = whole.out.new_empty(count, *whole.out.shape[1:]), empty_lse(q)
    dispatch.attend(kernel, whole._replace(q=q, plan=cascade.together, out=out, lse=lse, sinks=None))
    dispatch.attend(kernel, whole._replace(plan=cascade.apart, lse=own_lse))
    share = (lse.index_select(0, cascade.inverse) - own_lse[:count]).sigmoid_()
    whole.out[:count].lerp_(out.index_select(0, cascade.inverse), share[..., None].to(out.dtype))


def _size_class(call: _CascadeCall) -> Hashable:
    read = call.cascade.together.k_offsets[-1] + call.cascade.apart.k_offsets[-1]
    return (call.whole.plan.k_offsets[-1] - read).bit_length(), read.bit_length() // 2


def _is_right(kernel: Kernel[_CascadeCall], trial: _CascadeCall) -> bool:
    _attend_plainly(trial)
    expected = trial.whole.out.clone()
    kernel.run(trial)
    return agree(trial.whole.out, expected)


_PLAIN = FunctionKernel("plain", _attend_plainly)
CASCADES = Family(
    "a shared prefix",
    [FunctionKernel("cascade", _attend_in_two_parts), _PLAIN],
    _PLAIN,
    device=lambda call: call.whole.config.device,
    configuration=lambda call: (call.whole.config, call.kernel, call.whole.sinks is None),
    is_right=_is_right,
    size_class=_size_class,
)


def attend(cascade: Cascade, whole: AttentionCall, kernel: str) -> None:
    """Runs one layer's attention as a cascade or plainly, whichever the registry chooses."""
    call = _CascadeCall(cascade, whole, kernel)
    if whole.config not in cascade.kernels:
        cascade.kernels[whole.config] = CASCADES.choose(call).kernel
    cascade.kernels[whole.config].run(call)
