"""Has Dynamo trace another function in place of one that it can't, for our backend alone."""

from collections.abc import Callable
from typing import Any

from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import UserFunctionVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch.nn.modules import transformer

detect_causal_mask = transformer._detect_is_causal_mask


def is_our_compile(builder: Any) -> bool:
    backend = builder.tx.output.compiler_fn
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return getattr(getattr(backend, "compiler_fn", backend), "__name__", "") == "ragged"


def substitute(original: Callable[..., Any], ours: Callable[..., Any]) -> None:
    table = VariableBuilder._id_dispatch()

    def wrap(builder: Any, function: Any) -> Any:
        if is_our_compile(builder):
            builder.install_guards(GuardBuilder.CLOSURE_MATCH)
            source = AttrSource(builder.tx.import_source(ours.__module__), ours.__name__)
            return UserFunctionVariable(ours, source=source)  # type: ignore[arg-type]
        del table[id(original)]
        try:
            return builder._wrap(function)
        finally:
            table[id(original)] = wrap

    table.setdefault(id(original), wrap)
