"""A function of padded tensors that is traced and compiled once, for all their sizes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.remarks import Reason, Remark, UnavailableError, first_line


class Unsuited(Exception):
    """The program turns out to have no lean form. Planning on the host serves it."""


class Fused:
    """`function` takes the sizes and the tensors, as two lists. `examples` makes those tensors from the sizes.

    The last `owned` tensors are our own buffers.
    """

    def __init__(
        self, function: Callable[[Sequence[Any], Sequence[Tensor]], Sequence[Any]],
        examples: Callable[[Sequence[Any]], list[Tensor]], compiler: str, owned: int = 0,
    ) -> None:  # fmt: skip
        self._function, self._examples, self._compiler, self._owned = function, examples, compiler, owned
        self._variants: list[tuple[Callable[..., Any], Callable[..., bool]]] = []

    def for_sizes(self, *sizes: int) -> Callable[..., Any]:
        """The result takes one list: the sizes, then the tensors. It checks no stride: Dynamo's guards have."""
        found = next((function for function, serves in self._variants if serves(*sizes)), None)
        if found is None:
            with _compat.compiling(), torch.inference_mode(False), torch.no_grad():
                self._variants.append(self._variant(sizes))
            found = self._variants[-1][0]
        return found

    def _variant(self, hints: Sequence[int]) -> tuple[Callable[..., Any], Callable[..., bool]]:
        mode, sizes = _compat.symbolic_sizes(hints)
        try:
            with _compat.faking(mode):
                inputs = [*sizes, *self._examples(sizes)]
            module = _compat.trace_symbolically(
                lambda *given: tuple(self._function(given[: len(sizes)], given[len(sizes) :])), mode, inputs
            )
        except Exception as error:  # such as a padded op whose result's size depends on values
            raise Unsuited(f"its eager steps can't be traced ({first_line(error)})") from error
        function: Callable[[list[Any]], Any] = lambda given: module.forward(*given)  # noqa: E731
        if self._compiler != "eager":
            try:
                function = _compat.inductor_compile_bare(module, mode, inputs, self._owned)
            except Exception as error:
                cause = f"Inductor couldn't compile the steps around a graph ({first_line(error)})"
                if self._compiler == "inductor":
                    raise UnavailableError(f"{cause}. compiler='auto' or 'eager' runs without it.") from error
                running.report(Remark(Reason.EAGER_PIECES, f"{cause}, so they run uncompiled"))
        return function, _compat.size_test(mode, sizes)
