"""A function of padded tensors that is traced and compiled once, for all their sizes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.remarks import first_line
from ragged_compile.runtime.by_size import BySize, without_inductor


class Unsuited(Exception):
    """The program turns out to have no lean form. Planning on the host serves it."""


class Fused:
    """A function that Inductor fuses. `for_sizes(*sizes)` returns its compiled form for those sizes.

    `function` takes the sizes and the tensors, as two lists. `examples` makes such tensors from the sizes. The last
    `owned` tensors are our own buffers.
    """

    def __init__(
        self, function: Callable[[Sequence[Any], Sequence[Tensor]], Sequence[Any]],
        examples: Callable[[Sequence[Any]], list[Tensor]], compiler: str, owned: int = 0,
    ) -> None:  # fmt: skip
        self._function, self._examples, self._compiler, self._owned = function, examples, compiler, owned
        # A compiled form takes one list: the sizes, then the tensors. It checks no strides, as Dynamo's guards have
        # done that.
        self.for_sizes = BySize(self._compile).find

    def _compile(self, mode: _compat.FakeTensorMode, sizes: list[Any]) -> Callable[..., Any]:
        def flat(*given: Any) -> tuple[Any, ...]:
            return tuple(self._function(given[: len(sizes)], given[len(sizes) :]))

        with torch.inference_mode(False), torch.no_grad():
            try:
                with _compat.faking(mode):
                    inputs = [*sizes, *self._examples(sizes)]
                module = _compat.trace_symbolically(flat, mode, inputs)
            except Exception as error:  # For example, a padded op's result may be sized by its operand's values.
                raise Unsuited(f"its eager steps can't be traced ({first_line(error)})") from error
            if self._compiler != "eager":
                try:
                    return _compat.inductor_compile_bare(module, mode, inputs, self._owned)
                except Exception as error:
                    running.report(without_inductor("the steps around a graph", error, self._compiler))
        return lambda given: module.forward(*given)
