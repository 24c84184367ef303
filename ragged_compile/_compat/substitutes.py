"""Gets Dynamo through calls that would break the graph, for our backend alone."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from ragged_compile._compat import patches
from ragged_compile._compat.features import SUBSTITUTES
from ragged_compile._compat.frames import acting_package, is_our_backend

with SUBSTITUTES.needs():
    from torch._dynamo.exc import unimplemented
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.polyfills import getattr_and_trace
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables import ConstantVariable, UserFunctionVariable
    from torch._dynamo.variables.tensor import SymNodeVariable, TensorVariable
    from torch.nn.modules.transformer import _detect_is_causal_mask

_HAS_MPS = torch.backends.mps.is_available()


def is_our_compile(tx: Any) -> bool:
    return is_our_backend(tx.output.compiler_fn)


def _variable_of(function: Any, tx: Any, kind: Any = None) -> Any:
    """Returns Dynamo's variable for a function that its module holds under its own name."""
    source = AttrSource(tx.import_source(function.__module__), function.__name__)
    return (kind or UserFunctionVariable)(function, source=source)


def substitute(original: Callable[..., Any], ours: Callable[..., Any], suits: Callable[[Any], bool] | None) -> None:
    """Has Dynamo trace `ours` in place of `original`.

    With `suits`, it does so only where that is true of the object whose method makes the call.
    """
    table = patches.FUNCTIONS.target()()

    class Substitute(UserFunctionVariable):
        """Dynamo's variable for `ours`. It calls the original for a caller that doesn't suit."""

        def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
            caller = tx.symbolic_locals.get("self")
            if suits is None or (caller is not None and suits(getattr(caller.realize(), "value", None))):
                return super().call_function(tx, args, kwargs)
            return _variable_of(original, tx).call_function(tx, args, kwargs)

    def wrap(builder: Any, function: Any) -> Any:
        if SUBSTITUTES.is_on and is_our_compile(builder.tx):
            builder.install_guards(GuardBuilder.CLOSURE_MATCH)
            return _variable_of(ours, builder.tx, Substitute)
        del table[id(original)]
        try:
            return builder._wrap(function)
        finally:
            table[id(original)] = wrap

    table.setdefault(id(original), wrap)


def _is_under_torch_compile(tx: Any) -> bool:
    """Tells whether Dynamo is inside a function that the model itself gave to `torch.compile`."""
    return tx is not None and (tx.f_code is getattr_and_trace.__code__ or _is_under_torch_compile(tx.parent))


def substitute_method(original: Callable[..., Any], ours: Callable[..., Any], only_if_compiled: bool = False) -> None:
    """Has Dynamo trace `ours` in place of a function that it inlines without looking it up in its table.

    `ours` may call the original. With `only_if_compiled`, this applies only under the model's own `torch.compile`.
    """

    def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
        def inline(tx: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
            is_original = function.get_code() is original.__code__
            applies = is_original and (not only_if_compiled or _is_under_torch_compile(tx))
            if applies and tx.f_code is not ours.__code__ and SUBSTITUTES.is_on and is_our_compile(tx):
                function = _variable_of(ours, tx)
            return stock(tx, function, *args, **kwargs)

        return inline

    patches.METHODS.install(wrap)


def helpers_of(function: Any) -> dict[tuple[str, str], Any]:
    """Returns the functions that a function names among its globals, each by its module's name and its own."""
    names = (inner := inspect.unwrap(function)).__globals__
    return {(names["__name__"], x): names[x] for x in inner.__code__.co_names if inspect.isfunction(names.get(x))}


def wrap_functions(choose: Callable[[Any], Callable[..., Any] | None]) -> None:
    """Has Dynamo trace `ours(function, ...)` in place of each function for which `choose` returns such an `ours`."""

    def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
        def inline(tx: Any, function: Any, args: Any, *rest: Any, **named: Any) -> Any:
            ours = choose(vars(function).get("fn"))
            if ours and tx.f_code is not ours.__code__ and SUBSTITUTES.is_on and is_our_compile(tx):
                for home, name in helpers_of(function.fn):  # It is `choose` that has looked at these, and not Dynamo.
                    install_guard(AttrSource(tx.import_source(home), name).make_guard(GuardBuilder.CLOSURE_MATCH))
                function, args = _variable_of(ours, tx), [function, *args]
            return stock(tx, function, args, *rest, **named)

        return inline

    patches.METHODS.install(wrap)


def substitute_causal_hint(ours: Callable[..., Any], suits: Callable[[Any], bool]) -> None:
    """Substitutes the function by which torch.nn's transformers tell whether a mask is causal."""
    substitute(_detect_is_causal_mask, ours, suits)


def _is_wrapped_by_a_transform(x: torch.Tensor) -> bool:
    return torch._C._are_functorch_transforms_active() and torch._C._functorch.maybe_get_level(x) != -1


def _mps_is_available() -> bool:
    return _HAS_MPS


def answer_questions() -> None:
    """Substitutes two questions that libraries ask before they choose an attention kernel, and Dynamo can't answer."""
    substitute(torch._C._functorch.is_functorch_wrapped_tensor, _is_wrapped_by_a_transform, None)
    substitute(torch.backends.mps.is_available, _mps_is_available, None)


def _mend_arguments(function: Callable[..., Any], mend: Callable[[Any, Any, Any], tuple[Any, Any] | None]) -> None:
    """Has Dynamo call a function of torch's with the arguments that `mend` returns, unless that is None."""

    def handler(variable: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if SUBSTITUTES.is_on and is_our_compile(tx) and (mended := mend(tx, args, kwargs)):
            return variable.call_function(tx, *mended)
        return stock and stock(variable, tx, *args, **kwargs)

    handlers = patches.FLAGS.target()()
    stock, handlers[function] = handlers.get(function), handler


def settle_flag(function: Callable[..., Any], name: str) -> None:
    """Lets a function of torch's take a comparison of sizes as its keyword `name`, by guarding on the outcome."""

    def settled(tx: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if not isinstance(flag := kwargs.get(name), SymNodeVariable):
            return None
        return args, kwargs | {name: ConstantVariable.create(flag.evaluate_expr(tx.output))}

    _mend_arguments(function, settled)


def accept_byte_conditions() -> None:
    """Lets `torch.where` take a uint8 condition, as in eager. pytorch-crf's masks are of that type."""

    def as_bool(tx: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if not (args and isinstance(args[0], TensorVariable) and args[0].dtype is torch.uint8):
            return None
        return [args[0].call_method(tx, "bool", [], {}), *args[1:]], kwargs

    _mend_arguments(torch.where, as_bool)


def _breaking(why: str, applies: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    """Returns a patch for a method of one of Dynamo's variables, which breaks the graph where `applies` is true.

    It never does under `fullgraph=True`, where the user has asked for no break.
    """

    def before(variable: Any, tx: Any, *unused: Any, **settings: Any) -> None:
        if applies(variable, tx) and SUBSTITUTES.is_on and is_our_compile(tx) and not tx.output.root_tx.one_graph:
            unimplemented(gb_type=why, context="", explanation="Only eager gets that right.", hints=[])

    return patches.preceded_by(before)


def leave_backwards_to_eager() -> None:
    """Breaks the graph at a model's custom backward or tensor hook, so that those run eagerly.

    If traced, such a backward would keep the Python values from the time of the forward, and have no derivative.
    """

    def is_foreign_function(variable: Any, tx: Any) -> bool:
        return not str(variable.bwd_fn.__module__).startswith("ragged_compile.")

    def is_foreign_hook(variable: Any, tx: Any) -> bool:
        # A mode such as `torch.device` only passes a call on.
        return acting_package(tx, lambda _, name: name == "__torch_function__") not in ("torch", "ragged_compile")

    patches.CUSTOM_BACKWARDS.install(_breaking("a custom backward", is_foreign_function))
    patches.TENSOR_HOOKS.install(_breaking("a tensor hook", is_foreign_hook))
