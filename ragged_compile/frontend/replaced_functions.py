"""Notices that a program has replaced a Python function of `torch.nn.functional`.

Graphs and tensor subclasses call such a function by its name, so a wrapper around the original would run twice.
"""

import functools
import inspect
import re

import torch.nn.functional as F

from ragged_compile.core.remarks import Reason, Remark

_last_look: tuple[dict[str, object], Remark | None] = {}, None


@functools.cache
def _names_defined_in_python() -> list[str]:
    return re.findall(r"^def ([a-z]\w*)\(", inspect.getsource(F), re.MULTILINE)


def _is_torchs_own(function: object) -> bool:
    """`functools.wraps` copies a function's module name, but not its globals."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return inspect.isbuiltin(function) or home.startswith("torch.")


def replaced_function() -> Remark | None:
    global _last_look
    if _last_look[0] != vars(F):
        names = (name for name in _names_defined_in_python() if name in vars(F) and not _is_torchs_own(vars(F)[name]))
        remarks = (Remark(Reason.UNSUPPORTED_GRAPH, f"torch.nn.functional.{name} has been replaced") for name in names)
        _last_look = dict(vars(F)), next(remarks, None)
    return _last_look[1]
