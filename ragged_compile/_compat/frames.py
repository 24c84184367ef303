"""Reads Python's stack and torch's wrappers, to find who called a graph and through which `torch.compile`."""

import dataclasses
import inspect
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._dynamo import eval_frame, external_utils, output_graph
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX

REPLICATE = "_replicate_for_data_parallel"  # `nn.DataParallel` copies each module with this method.
CALL = "_compiled_call_impl"  # If this is set, a module calls it instead of itself. Dynamo and pickles ignore it.
_RESUME = f"{TORCH_DYNAMO_RESUME_IN_PREFIX}_"
_WRAPPER_FILE = eval_frame.__file__
_PASS_THROUGH = {
    id(torch.nn.Module._wrapped_call_impl.__code__),
    id(torch.nn.Module._call_impl.__code__),
}


def tail_call(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps any callable in a plain function. Its frame reads no result, and `find_caller` knows that."""

    def ragged_tail_call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return ragged_tail_call


def passes_through(function: Any) -> Any:
    """Marks a function that only hands a module's call on, as torch's own do. Dynamo leaves its frame alone."""
    _PASS_THROUGH.add(id(function.__code__))
    eval_frame.skip_code(function.__code__)
    return function


def module_being_called(frame: types.FrameType) -> torch.nn.Module | None:
    """Returns the module whose `forward` this frame is calling, or None unless the frame is `nn.Module`'s own."""
    return frame.f_locals.get("self") if frame.f_code.co_filename == torch.nn.modules.module.__file__ else None


def call_with_hooks(module: torch.nn.Module) -> Callable[..., Any]:
    """Returns the method that runs a module's hooks and its `forward`, and ignores any compiled call."""
    return module._call_impl


def hooks_of(module: torch.nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """Returns the hooks that run before a module's `forward`, and those that run after it."""
    return module._forward_pre_hooks, module._forward_hooks


def _passes_result_through(code: types.CodeType) -> bool:
    if code.co_filename == external_utils.__file__:
        return code.co_name == "inner"
    # Code is compared by identity, since a code object that Dynamo rewrote may hold constants that can't be hashed.
    return id(code) in _PASS_THROUGH or "ragged_tail_call" in code.co_name


@dataclasses.dataclass(frozen=True)
class Caller:
    """What the stack tells about the call of a graph."""

    context: Any  # It identifies one use of `torch.compile`.
    reader: str | None  # It is the line of any waiting code that may read the graph's results.
    resumed: bool  # A graph break came before this graph.


def call_as_compiled(self: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls code that Dynamo made. To `find_caller`, its frame stands for the wrapper of the context `self`."""
    return function(*args, **kwargs)


def has_graph_break(compiled: types.CodeType) -> bool:
    """Tells whether code that Dynamo made goes on in another frame, which Dynamo must see in order to compile it."""
    inner = (constant.co_name for constant in compiled.co_consts if isinstance(constant, types.CodeType))
    return any(name.startswith(("__resume_at", _RESUME)) for name in (*compiled.co_names, *inner))


def is_compile_wrapper(frame: types.FrameType) -> bool:
    code = frame.f_code
    is_dynamos = code.co_name == "compile_wrapper" and code.co_filename == _WRAPPER_FILE
    return is_dynamos or code is call_as_compiled.__code__


def line_outside(*packages: str) -> str:
    """Returns the innermost running line that is in none of these packages.

    A graph's generated code belongs to no package, and is passed over too.
    """
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("", *packages):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def find_caller(is_harmless: Callable[[types.FrameType], bool] = lambda frame: False) -> Caller:
    """Reads the stack from a running graph, which calls this, out to `torch.compile`'s wrapper.

    A frame for which `is_harmless` is true doesn't count as a reader of the graph's results.
    """
    frame: types.FrameType | None = sys._getframe(2)
    # From torch 2.16 on, a graph that runs under a mode such as `torch.device` has a second wrapper.
    while frame and frame.f_code.co_filename in (_WRAPPER_FILE, output_graph.__file__):
        frame = frame.f_back
    frames = []
    while frame and not is_compile_wrapper(frame):
        frames.append(frame)
        frame = frame.f_back
    if frame is None:
        return Caller(None, "an unknown caller", False)
    resumes = 0
    while resumes < len(frames) - 1 and frames[resumes].f_code.co_name.startswith(_RESUME):
        resumes += 1
    own_resume = f"{_RESUME}{frames[resumes].f_code.co_name}_at"
    waiting = [f for f in frames[resumes + 1 :] if not (_passes_result_through(f.f_code) or is_harmless(f))]
    if not all(f.f_code.co_name.startswith(own_resume) for f in frames[:resumes]):
        waiting.append(frames[resumes])
    reader = f"{waiting[0].f_code.co_filename}:{waiting[0].f_lineno}" if waiting else None
    return Caller(frame.f_locals.get("self"), reader, resumes > 0)


def running_context() -> Any:
    """Returns the `Caller.context` of the innermost compiled call on the stack, or None if there is none."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if is_compile_wrapper(frame))
    return next((frame.f_locals.get("self") for frame in frames), None)


def compile_context(compiled: Any) -> Any:
    """Returns the `Caller.context` of something that `torch.compile` returned or changed, and else None."""
    if isinstance(compiled, eval_frame.OptimizedModule):
        return compiled.dynamo_ctx
    if isinstance(compiled, torch.nn.Module):
        return compile_context(compiled._compiled_call_impl or compiled.forward)
    function = getattr(compiled, "__func__", compiled)
    if not inspect.isfunction(function) or function.__code__.co_name != "compile_wrapper" or not function.__closure__:
        return None
    return function.__closure__[function.__code__.co_freevars.index("self")].cell_contents


def _innermost(converter: Any) -> Any:
    """Returns the backend behind Dynamo's wrappers. Under `torch.compile`, the real one is its `compiler_fn`."""
    while hasattr(converter, "_torchdynamo_orig_backend"):
        converter = converter._torchdynamo_orig_backend
    return converter


def is_our_backend(converter: Any) -> bool:
    backend = _innermost(converter)
    return getattr(getattr(backend, "compiler_fn", backend), "__name__", "") == "ragged"


def backend_settings(context: Any) -> tuple[dict[str, Any], str | None]:
    """Returns the `options` and `mode` that a `torch.compile` call gives our backend. Another's are left out."""
    wrapper = _innermost(getattr(context, "callback", None))
    settings = getattr(wrapper, "kwargs", {}) if is_our_backend(wrapper) else {}
    return settings.get("options", {}), settings.get("mode")


def acting_package(translator: Any, acts_for_its_caller: Callable[[str, str], bool]) -> str:
    """Names the package whose code Dynamo is tracing.

    It passes over each inlined function for which `acts_for_its_caller(package, function_name)` is true.
    """
    package = translator.f_globals.get("__name__", "").partition(".")[0]
    if translator.parent and acts_for_its_caller(package, translator.f_code.co_name):
        return acting_package(translator.parent, acts_for_its_caller)
    return package


def before_torch_compile(function: Any) -> Any:
    """Returns a function or a method as it was before `torch.compile` wrapped it."""
    if inspect.ismethod(function):
        return types.MethodType(eval_frame.innermost_fn(function.__func__), function.__self__)
    return eval_frame.innermost_fn(function)


def before_module_compile(function: Any) -> Any:
    """Returns a module's call, with its hooks, as it was before `Module.compile`."""
    return function._call_impl if getattr(function, "_compiled_call_impl", None) else function


def original_module(module: Any) -> Any:
    """Returns the module inside `torch.compile`'s wrapper, or the argument itself if it isn't one."""
    return module._orig_mod if isinstance(module, eval_frame.OptimizedModule) else module


def hook_tables(modules: Iterable[torch.nn.Module]) -> list[dict[int, Any]]:
    """Returns the tables of hooks that calls of these modules consult, the global ones included."""
    names = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    tables = [getattr(torch.nn.modules.module, f"_global{name}") for name in names]
    return tables + [vars(module).get(name, {}) for module in modules for name in names]


def with_dots(source: str) -> str:
    """Rewrites the name of one of Dynamo's sources with dots, so that `x._modules['a'][0]` becomes `x.a.0`."""
    by_attribute = re.sub(r"\.__dict__\['(\w+)'\]", r".\1", source)
    return re.sub(r"(?:\._modules|\._parameters|\._buffers)?\['?([^'\]]+)'?\]", r".\1", by_attribute)


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def table_of(module: torch.nn.Module, of_parameters: bool) -> dict[str, Any]:
    """Returns the dict in which a module keeps its own parameters, or its own buffers."""
    return module._parameters if of_parameters else module._buffers
