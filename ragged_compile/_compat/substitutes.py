"""Gets Dynamo through calls that would break the graph, for our backend alone."""

from collections.abc import Callable
from typing import Any

from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable, TorchInGraphFunctionVariable, UserFunctionVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.tensor import SymNodeVariable
from torch.nn.modules import transformer

detect_causal_mask = transformer._detect_is_causal_mask


def is_our_compile(tx: Any) -> bool:
    backend = tx.output.compiler_fn
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return getattr(getattr(backend, "compiler_fn", backend), "__name__", "") == "ragged"


def substitute(original: Callable[..., Any], ours: Callable[..., Any], suits: Callable[[Any], bool] | None) -> None:
    """With `suits`, only where that holds of the object whose method makes the call."""
    table = VariableBuilder._id_dispatch()

    class Substitute(UserFunctionVariable):
        def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
            caller = tx.symbolic_locals.get("self")
            if suits is None or (caller is not None and suits(getattr(caller.realize(), "value", None))):
                return super().call_function(tx, args, kwargs)
            source = AttrSource(tx.import_source(original.__module__), original.__name__)
            return UserFunctionVariable(original, source=source).call_function(tx, args, kwargs)  # type: ignore[arg-type]

    def wrap(builder: Any, function: Any) -> Any:
        if is_our_compile(builder.tx):
            builder.install_guards(GuardBuilder.CLOSURE_MATCH)
            source = AttrSource(builder.tx.import_source(ours.__module__), ours.__name__)
            return Substitute(ours, source=source)  # type: ignore[arg-type]
        del table[id(original)]
        try:
            return builder._wrap(function)
        finally:
            table[id(original)] = wrap

    table.setdefault(id(original), wrap)


def settle_flag(function: Callable[..., Any], name: str) -> None:
    """Lets a function of torch's take a comparison of sizes as its keyword `name`, by guarding on the outcome."""

    def handler(variable: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(flag := kwargs.get(name), SymNodeVariable) and is_our_compile(tx)):
            return stock and stock(variable, tx, *args, **kwargs)
        return variable.call_function(tx, args, kwargs | {name: ConstantVariable.create(flag.evaluate_expr(tx.output))})

    handlers = TorchInGraphFunctionVariable._get_handlers()
    stock, handlers[function] = handlers.get(function), handler
