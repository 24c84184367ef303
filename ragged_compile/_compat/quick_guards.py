"""Shortens the work that Dynamo does before each call of a graph."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from ragged_compile._compat import patches
from ragged_compile._compat.features import QUICK_GUARDS

with QUICK_GUARDS.needs():
    from torch._dynamo.bytecode_transformation import create_call_function


def _unless_on_a_weight(stock: Callable[..., None]) -> Callable[..., None]:
    """Dynamo would look for five hints about sizes on every weight in every call, though those sizes are fixed."""

    def add(manager: Any, *guard: Any) -> None:
        if "._parameters[" not in manager.get_source():
            stock(manager, *guard)

    return add


def _reading_directly(stock: Callable[..., None]) -> Callable[..., None]:
    """Each size and stride that a graph takes would be read through wrappers that only a subclass or a mode needs."""

    def reconstruct(source: Any, codegen: Any) -> None:
        output = codegen.tx.output
        is_plain = getattr(output.input_source_to_var.get(source.base), "class_type", None) is Tensor
        if source.idx is None or not is_plain or output.torch_function_mode_stack:
            return stock(source, codegen)
        method = codegen.create_load_attr(source.prop.method_name())
        codegen.add_push_null(lambda: (codegen(source.base), codegen.append_output(method)))
        codegen.extend_output([codegen.create_load_const(source.idx), *create_call_function(1, False)])

    return reconstruct


@contextlib.contextmanager
def quickening_guards() -> Iterator[None]:
    with patches.WEIGHT_MARKS.applied(_unless_on_a_weight), patches.SIZE_READS.applied(_reading_directly):
        yield
