"""depyf: inside `prepare_debug`, each stage and each part that runs becomes a source file."""

import sys
from typing import Any

from torch import fx

from ragged_compile import _compat


def is_dumping() -> bool:
    state = sys.modules.get("depyf.explain.global_variables")
    return state is not None and bool(state.data.get("is_inside_prepare_debug"))


def _accept_new_keywords() -> None:
    """depyf 0.20's stand-in for Inductor's loader rejects keywords that torch has since added.

    depyf puts the real loader back when its block ends, which removes this wrapper too.
    """
    loader = _compat.code_loader()
    stand_in = loader.load_by_key_path
    if stand_in.__module__.startswith("depyf"):

        def load_by_key_path(key: str, path: str, linemap: Any = None, attrs: Any = None, **newer: Any) -> Any:
            return stand_in(key, path, linemap, attrs)

        loader.load_by_key_path = load_by_key_path


def dump(label: str, module: fx.GraphModule) -> None:
    if is_dumping():
        _accept_new_keywords()
        module.recompile()
        _compat.offer_to_depyf(label, module)
