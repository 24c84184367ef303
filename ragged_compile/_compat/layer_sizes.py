"""Gives the equal sizes of a cache's layers one symbol, so that the layers' ops are repeats of each other.

Sizes otherwise get a symbol each, since a batch's sequences and columns may be equal by chance. Dynamo guards on the
sizes that share a symbol staying equal, so a wrong guess here only costs another trace.
"""

import contextlib
import re
from collections.abc import Callable, Hashable
from typing import Any

from ragged_compile._compat import patches
from ragged_compile._compat.features import QUICK_TRACING

with QUICK_TRACING.needs():
    from torch._dynamo import guards
    from torch._dynamo.source import GetItemSource, TensorPropertySource
    from torch._dynamo.symbolic_convert import InstructionTranslator

_ATTRIBUTE_OF_AN_ITEM = re.compile(r"\[\d+\](?=\.\w+(\.(size|stride)\(\)\[\d+\])?$)")


def _role(source: Any) -> Any:
    """Returns what `cache.layers[3].keys.size()[2]` has in common with that size in other layers of the same class."""
    name, is_in_a_layer = _ATTRIBUTE_OF_AN_ITEM.subn("[]", source.name)
    while is_in_a_layer and source and not (isinstance(source, GetItemSource) and isinstance(source.index, int)):
        source = getattr(source, "base", None)
    if not (is_in_a_layer and source):
        return None
    output = InstructionTranslator.current_tx().output
    return name, type(
        source.get_value({"L": output.local_scope, "G": output.global_scope}, guards._get_closure_vars(), {})
    )


def sharing_sizes_among_layers() -> contextlib.AbstractContextManager[None]:
    """Has the traces in the block use one symbol for the sizes that have the same role and the same value."""
    known: dict[Hashable, Any] = {}

    def sharing(stock: Callable[..., Any]) -> Callable[..., Any]:
        def create_symbol(shape_env: Any, value: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
            if type(value) is not int or not (role := _role(source)):
                return stock(shape_env, value, source, *args, **kwargs)
            settings = [x for x in (*args, *kwargs.values()) if "SymbolicContext" not in type(x).__name__]
            key = shape_env, role, value, repr(settings)
            # A plain int becomes an input of the graph, so it needs a symbol that the trace hasn't yet solved for.
            is_solved = not isinstance(source, TensorPropertySource) and known.get(key) in shape_env.replacements
            if key not in known or is_solved:
                known[key] = stock(shape_env, value, source, *args, **kwargs)
            # Nor can Dynamo take a size's symbol once the trace has found it to be a constant.
            return found if (found := shape_env.replace(known[key])).is_number else known[key]

        return create_symbol

    return patches.NEW_SYMBOLS.applied(sharing)
