"""The interface that all kernels share."""

import abc

from torch import Tensor

from ragged_compile.kernels.plan import Config, Plan


class Kernel(abc.ABC):
    name: str

    @abc.abstractmethod
    def refusal(self, config: Config, plan: Plan) -> str | None:
        """Why this kernel can't serve the call, with the remedy; None if it can."""

    def reluctance(self, config: Config, plan: Plan) -> str | None:
        """Why `"auto"` should pass it over even so."""
        return None

    @abc.abstractmethod
    def run(
        self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, config: Config, out: Tensor, lse: Tensor | None
    ) -> None:
        """Fills every row of `out`, and of `lse` if given: 0 and -inf where a query sees no key.

        Tensors are [tokens, heads, size] with a contiguous last axis. `out` is contiguous.
        """
