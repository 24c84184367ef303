"""Records and guards what Dynamo reads with no guard, because it takes it to be fixed for the life of a process.

Each read has a *fact*: a text that describes its result, and that can be worked out again and compared.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import re
import sys
import types
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ragged_compile._compat import patches
from ragged_compile._compat.features import SAVING
from ragged_compile._compat.identity import digest_of_code

with SAVING.needs():
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, is_from_local_source
    from torch._dynamo.variables import PythonModuleVariable, SkipFunctionVariable, TorchInGraphFunctionVariable
    from torch.utils._contextlib import _DecoratorContextManager

_MISSES_CLASS_CONSTANTS = torch.torch_version.TorchVersion(torch.__version__) < "2.13"
_ADDRESS = re.compile(" at 0x[0-9a-f]+")
# These functions aren't called again. They are pure, or change something, or tell of a mode that has a guard of its own
# or that the trace itself sets.
_NOT_ASKED_AGAIN = re.compile(
    r"^(math|_?operator|builtins|typing|itertools|functools|collections|re|torch\.(compiler|_dynamo|fx|jit))\."
    r"|compiling|exporting|tracing|autocast|grad|inference|nesting|function_|functorch|[._](set|enter|exit|push|pop)_"
)


class NameRead(NamedTuple):
    """A test of whether a module has a name. With no module, it is a read of an environment variable."""

    module: str | None
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}" if self.module else f"the environment variable {self.name}"

    def fact(self) -> str:
        """Describes the present result. A variable may hold a secret, so only its hash is kept."""
        if self.module:
            return "defined" if hasattr(sys.modules.get(self.module), self.name) else "undefined"
        text = os.environ.get(self.name)
        if text is None:
            return "unset"
        return f"set to a value whose hash is {hashlib.sha256(os.fsencode(text)).hexdigest()[:8]}"


class FoldedCall(NamedTuple):
    """A call whose result Dynamo has put into the graph as a constant, such as `dist.get_world_size()`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        return f"the result of {getattr(self.function, '__qualname__', self.function)}"

    def fact(self) -> str:
        try:
            return _ADDRESS.sub("", repr(self.function(*self.args, **dict(self.kwargs))))
        except Exception as error:
            return f"a {type(error).__name__}"


def error_filters() -> list[Any]:
    """Lists the kinds of warning that may be raised as errors. A trace can't put off a warning of those kinds."""
    return [kind for action, _, kind, *_ in warnings.filters if action == "error"]


_ERROR_FILTERS = FoldedCall(error_filters, (), ())


class Definition(NamedTuple):
    """A function of `torch.nn`, or the `forward` of one of its layers. Dynamo assumes that nobody patches those."""

    module: str
    path: str

    def __str__(self) -> str:
        return f"{self.module}.{self.path}"

    def fact(self) -> str:
        found: Any = sys.modules.get(self.module)
        for name in self.path.split("."):
            found = getattr(found, name, None)
        code = getattr(found, "__code__", None)
        return f"the {code.co_name} of line {code.co_firstlineno}" if code else f"a {type(found).__name__}"


_known_methods: tuple[dict[str, object], str] = {}, ""


class TensorMethods(NamedTuple):
    """The methods that the program has put on `torch.Tensor`. A graph calls them by name, and no guard covers them."""

    def __str__(self) -> str:
        return "what has been put on torch.Tensor"

    def fact(self) -> str:
        global _known_methods
        if vars(Tensor) != _known_methods[0]:
            own = {name: x for name, x in vars(Tensor).items() if inspect.isfunction(x) and not _is_torchs_own(x)}
            _known_methods = dict(vars(Tensor)), ", ".join(f"{n} {digest_of_code(x.__code__)}" for n, x in own.items())
        return _known_methods[1] or "nothing"


def _definition_of(function: Any) -> Definition | None:
    called = vars(function := function.realize()).get("value", vars(function).get("fn"))
    is_layer = isinstance(called, nn.Module)
    if not (is_layer or isinstance(called, types.FunctionType)):
        return None
    owner: Any = type(called) if is_layer else called
    if not str(owner.__module__).startswith("torch.nn."):
        return None
    return Definition(owner.__module__, f"{owner.__qualname__}.forward" if is_layer else owner.__qualname__)


def _folded_call(function: Any, args: Any, kwargs: Any, result: Any) -> FoldedCall | None:
    """Returns the record of a call that Dynamo has folded into a constant.

    Returns None for a call that was traced, whose result follows from guarded values, or that mustn't be made again.
    """
    if not isinstance(function := function.realize(), TorchInGraphFunctionVariable | SkipFunctionVariable):
        return None
    name = f"{getattr(function.value, '__module__', '')}.{getattr(function.value, '__name__', '')}"
    if _NOT_ASKED_AGAIN.search(name) or isinstance(function.value, type):
        return None
    if not result.is_python_constant() or result.as_python_constant() is None:
        return None
    given = [variable.realize() for variable in (*args, *kwargs.values())]
    if not all(x.is_python_constant() or "ProcessGroup" in type(vars(x).get("value")).__name__ for x in given):
        return None
    values = [_frozen(x.as_python_constant()) if x.is_python_constant() else x.value for x in given]
    if not all(isinstance(value, Hashable) for value in values):
        return None
    return FoldedCall(function.value, tuple(values[: len(args)]), tuple(zip(kwargs, values[len(args) :], strict=True)))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


Read = NameRead | FoldedCall | Definition | TensorMethods
Reads = dict[Read, str]

_last_look: tuple[dict[str, object], str | None] = {}, None


@functools.cache
def _functionals_written_in_python() -> list[str]:
    return re.findall(r"^def ([a-z]\w*)\(", inspect.getsource(F), re.MULTILINE)


def _is_torchs_own(function: object) -> bool:
    """Tells whether torch defined a function. It goes by the globals, since `functools.wraps` copies `__module__`."""
    return inspect.isbuiltin(function) or getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.")


def replaced_function() -> str | None:
    """Names a Python function of `torch.nn.functional` that the program has replaced, if there is one.

    Graphs and tensor subclasses call such a function by its name, so a wrapper around the original would run twice.
    """
    global _last_look
    if _last_look[0] != vars(F):
        names = (name for name in _functionals_written_in_python() if name in vars(F))
        _last_look = dict(vars(F)), next((name for name in names if not _is_torchs_own(vars(F)[name])), None)
    return _last_look[1]


def has_patched_tensor_methods() -> bool:
    """Tells whether the program has given `torch.Tensor` a method of its own, whose code no guard would cover."""
    return TensorMethods().fact() != "nothing"


def _may_change(read: Read) -> bool:
    """Tells whether a read's result may change within a process, as torch's own state and the environment do."""
    if isinstance(read, FoldedCall):
        return str(getattr(read.function, "__module__", "")).startswith(("torch", "ragged_compile"))
    return not isinstance(read, NameRead) or read.module is None


def add_guard(guard_manager: Any, reads: Reads, serves: Callable[[], bool] = lambda: True) -> None:
    """Has a compiled frame serve a call only while those reads still give what they gave when it was traced."""
    facts = [(read, fact) for read, fact in reads.items() if _may_change(read)]

    def holds(local_variables: object) -> bool:
        return serves() and not replaced_function() and all([read.fact() == fact for read, fact in facts])

    guard_manager.root.add_epilogue_lambda_guard(holds, ["torch's functions and the environment are unchanged"], None)


@contextlib.contextmanager
def recording_reads() -> Iterator[Reads]:
    """Yields a dict that collects each unguarded read of the block's traces, with its fact."""
    reads: Reads = {TensorMethods(): TensorMethods().fact()}

    def note(module: str | None, name: str) -> None:
        if (read := NameRead(module, name)) not in reads:
            reads[read] = read.fact()

    def before_inlining(translator: Any, parent: Any, code: Any, names: Any, *args: Any, **kwargs: Any) -> None:
        if code is type(os.environ).__getitem__.__code__ and names["key"].is_python_constant():
            note(None, str(names["key"].as_python_constant()))

    def before_call(translator: Any, function: Any, args: Any, kwargs: Any) -> None:
        is_lookup = len(args) > 1 and _looks_a_name_up(function) and args[1].is_python_constant()
        if is_lookup and isinstance(args[0].realize(), PythonModuleVariable):
            note(args[0].value.__name__, str(args[1].as_python_constant()))
        _guard_decorator(function.realize())
        if vars(function.realize()).get("value") is warnings.warn:
            reads[_ERROR_FILTERS] = _ERROR_FILTERS.fact()
        if definition := _definition_of(function):
            reads[definition] = definition.fact()

    def around_call(stock: Callable[..., Any]) -> Callable[..., Any]:
        def call_function(translator: Any, function: Any, args: Any, kwargs: Any) -> None:
            before_call(translator, function, args, kwargs)
            stock(translator, function, args, kwargs)
            if (folded := _folded_call(function, args, kwargs, translator.stack[-1])) and folded not in reads:
                reads[folded] = folded.fact()

        return call_function

    def before_builtin(translator: Any, instruction: Any) -> None:
        if home := translator.f_globals.get("__name__"):
            note(home, instruction.argval)

    with (
        patches.ENVIRONMENT_READS.applied(patches.preceded_by(before_inlining)),
        patches.MODULE_READS.applied(around_call),
        patches.BUILTIN_READS.applied(patches.preceded_by(before_builtin)),
        patches.ALIASES.applied(_guarding_aliases),
        patches.CLASS_CONSTANTS.applied(_guarding_constants) if _MISSES_CLASS_CONSTANTS else contextlib.nullcontext(),
    ):
        yield reads


def _guard_decorator(called: Any) -> None:
    """Guards the kind of a decorator such as `torch.no_grad()`, of which Dynamo checks only that it has a method."""
    decorator = getattr(vars(called).get("value"), "__self__", None)
    if called.source and isinstance(decorator, _DecoratorContextManager):
        install_guard((source := AttrSource(called.source, "__self__")).make_guard(GuardBuilder.TYPE_MATCH))
        if hasattr(decorator, "mode"):
            install_guard(AttrSource(source, "mode").make_guard(GuardBuilder.CONSTANT_MATCH))


def _guarding_aliases(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a patch that guards that a global and a part of an argument are still one object.

    Dynamo checks only the first of the two that it meets, so it wouldn't notice the other being replaced.
    """

    def make_dupe_guard(source: Any, first: Any) -> Any:
        is_alias = first and first != source and is_from_local_source(first) != is_from_local_source(source)
        return functools.partial(GuardBuilder.DUPLICATE_INPUT, source_b=first) if is_alias else stock(source, first)

    return make_dupe_guard


def _guarding_constants(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a patch that guards a number or a text that is read from a class, as newer Dynamos do themselves."""

    def var_getattr(variable: Any, tx: Any, name: str) -> Any:
        found, value = stock(variable, tx, name), inspect.getattr_static(variable.value, name, ...)
        if variable.source and not name.startswith("__") and type(value) in (bool, int, float, str, type(None)):
            install_guard(AttrSource(variable.source, name).make_guard(GuardBuilder.CONSTANT_MATCH))
        return found

    return var_getattr


def _looks_a_name_up(function: Any) -> bool:
    function = function.realize()
    is_builtin = "Builtin" in type(function).__name__ and function.is_python_constant()
    return is_builtin and function.as_python_constant() in (getattr, hasattr)
