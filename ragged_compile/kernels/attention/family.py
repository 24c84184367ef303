"""How the registry tells attention's calls apart, and checks a forward kernel."""

from collections.abc import Hashable, Sequence

from ragged_compile.kernels.attention import oracle
from ragged_compile.kernels.attention.base import has_too_many_segments, library_reluctance
from ragged_compile.kernels.attention.call import AttentionCall
from ragged_compile.kernels.attention.edge_probe import probing_the_edges
from ragged_compile.kernels.attention.plan import Plan
from ragged_compile.kernels.registry import Family, Kernel


def _pattern_of(plan: Plan) -> Hashable:
    for_libraries = library_reluctance(plan), has_too_many_segments(plan)
    return plan.pattern, bool(plan.window[1]), plan.indexed, plan.static, plan.is_decode, for_libraries


def _size_class(plan: Plan) -> Hashable:
    return plan.size.bit_length() // 3, plan.longest[1].bit_length() // 3


def kind_of(plan: Plan) -> Hashable:
    """Returns a key for the plan. A layer gets the same kernel for all plans with one key."""
    return _pattern_of(plan), _size_class(plan)


def _configuration(call: AttentionCall) -> Hashable:
    return call.config, call.bias and call.bias.values.dtype, _pattern_of(call.plan)


def _is_right(kernel: Kernel[AttentionCall], trial: AttentionCall) -> bool:
    for call in (probing_the_edges(trial), trial) if trial.plan.k_offsets[-1] else (trial,):
        kernel.run(call)
        if not oracle.spot_check(call):
            return False
    return True


def attention_family(
    name: str, kernels: Sequence[Kernel[AttentionCall]], fallback: Kernel[AttentionCall]
) -> Family[AttentionCall]:
    """Builds a family of forward kernels, which are checked against the oracle on an edge probe and on the call."""
    return Family(
        name,
        kernels,
        fallback,
        device=lambda call: call.config.device,
        configuration=_configuration,
        is_right=_is_right,
        size_class=lambda call: _size_class(call.plan),
    )
