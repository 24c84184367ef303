"""How the registry tells attention's calls apart, and checks a forward kernel."""

from collections.abc import Hashable

import torch

from ragged_compile.kernels.attention import oracle
from ragged_compile.kernels.attention.base import library_reluctance
from ragged_compile.kernels.attention.call import AttentionCall
from ragged_compile.kernels.registry import Family, Kernel


class AttentionFamily(Family[AttentionCall]):
    def device(self, call: AttentionCall) -> torch.device:
        return call.config.device

    def configuration(self, call: AttentionCall) -> Hashable:
        plan = call.plan
        bias = call.bias and call.bias.values.dtype
        return (
            call.config,
            bias,
            plan.pattern,
            bool(plan.window[1]),
            plan.indexed,
            plan.static,
            library_reluctance(plan),
        )

    def size_class(self, call: AttentionCall) -> Hashable:
        return call.plan.size.bit_length() // 3, call.plan.longest[1].bit_length() // 3

    def is_right(self, kernel: Kernel[AttentionCall], trial: AttentionCall) -> bool:
        kernel.run(trial)
        return oracle.spot_check(trial)

    def describe(self, call: AttentionCall) -> str:
        return f"{call.config.heads} heads of {call.config.head_dim} over {call.plan.size} tokens"
