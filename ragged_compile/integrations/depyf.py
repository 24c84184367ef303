"""Support for depyf. Inside its `prepare_debug`, each stage of a graph and each part that runs gets a source file."""

import sys

from torch import fx

from ragged_compile import _compat


def is_dumping() -> bool:
    state = sys.modules.get("depyf.explain.global_variables")
    return state is not None and bool(state.data.get("is_inside_prepare_debug"))


def dump(label: str, module: fx.GraphModule) -> None:
    """Hands the graph to depyf under this label, if depyf's `prepare_debug` is active."""
    if is_dumping():
        _compat.let_depyf_take_new_keywords()
        module.recompile()
        _compat.offer_to_depyf(label, module)
