"""Every private torch API that the package uses. Checked on torch 2.11 and 2.13."""

import contextlib
import dataclasses
import functools
import gc
import inspect
import logging
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
import torch._dynamo
import torch.fx.experimental._config as shape_config
import torch.fx.traceback
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import convert_frame, eval_frame, external_utils
from torch._dynamo.backends.registry import register_backend
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

__all__ = ["FakeTensorMode", "TorchDispatchMode", "register_backend", "tree_leaves", "tree_map_only"]

aten = torch.ops.aten
OpOverload = torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator

ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
SET_GRAD_ENABLED = torch._C._set_grad_enabled
INFERENCE_MODE_SWITCHES = (
    torch.autograd.grad_mode._enter_inference_mode,
    torch.autograd.grad_mode._exit_inference_mode,
)
GET_DATA = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
ENTER_VMAP = torch._functorch.predispatch._vmap_increment_nesting
UNSAFE_VIEW = aten._unsafe_view.default
TO_COPY = aten._to_copy.default
GROUPED_MM = "aten::_grouped_mm"
FUSED_ATTENTION = torch._native_multi_head_attention
FUSED_ENCODER_LAYER = torch._transformer_encoder_layer_fwd
cpu_flash_attention = aten._scaled_dot_product_flash_attention_for_cpu.default


# Operators and symbolic values


def schema(op: Any) -> torch.FunctionSchema:
    return op._schema


def overloads_of(op: Any) -> list[Any]:
    """Of a `torch.library.custom_op`, or of anything under `torch.ops`; empty for other objects."""
    op = getattr(op, "_opoverload", op)
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, OpOverload) else []


def expression(value: Any) -> Any:
    """A size or scalar as a Python number, or as a sympy expression if it can vary. Adds no guard."""
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    expr = value.node.expr
    if expr.free_symbols:
        return expr
    return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)](expr)


def size_hint(size: int | torch.SymInt) -> int:
    """The size in the example inputs; 0 if it depends on a tensor's values."""
    return size if isinstance(size, int) else size.node.hint or 0


def is_contiguous(fake: Tensor) -> bool:
    """Adds no guard."""
    return torch._prims_common.is_contiguous_or_false(fake)


def version_of(tensor: Tensor) -> int:
    """It rises with each write in place that autograd sees."""
    return 0 if tensor.is_inference() else tensor._version


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def build_expression(expr: sympy.Expr, symbols: Mapping[sympy.Symbol, fx.Node], graph: fx.Graph) -> fx.Node:
    """Inserts nodes that compute `expr`."""
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies = {symbol: fx.Proxy(symbols[symbol], tracer) for symbol in expr.free_symbols}
    with contextlib.suppress(fx.proxy.TraceError):
        return sympy_interp(PythonReferenceAnalysis, proxies, expr).node

    def size(*values: Any) -> Any:  # slower, but it can branch
        return sympy_interp(PythonReferenceAnalysis, dict(zip(order, values, strict=True)), expr)

    order = list(proxies)
    return graph.call_function(size, tuple(symbols[symbol] for symbol in order))


@contextlib.contextmanager
def without_guards(mode: FakeTensorMode) -> Iterator[None]:
    assert mode.shape_env is not None
    with mode, mode.shape_env.suppress_guards(), mode.shape_env.ignore_fresh_unbacked_symbols():  # noqa: SIM117
        with enable_python_dispatcher():  # on torch 2.11, C++ composites such as matmul reject symbolic sizes
            yield


# Dynamo's graphs


def tracing_fake_mode() -> FakeTensorMode:
    mode = TracingContext.get().fake_mode
    assert mode is not None
    return mode


def trace_pre_dispatch(run: Callable[..., Any], inputs: Sequence[Any], mode: FakeTensorMode) -> fx.GraphModule:
    fakes = [mode.from_tensor(value) if isinstance(value, Tensor) else value for value in inputs]
    assert mode.shape_env is not None
    with mode, mode.shape_env.ignore_fresh_unbacked_symbols(), fx.traceback.preserve_node_meta():
        return make_fx(run, pre_dispatch=True)(*fakes)


def is_model_state(placeholder: fx.Node, example: Any) -> bool:
    """Whether an input of Dynamo's graph is a parameter, a module's attribute or a global, not the call's own."""
    origin = getattr(getattr(placeholder.meta.get("grapharg"), "source", None), "guard_source", None)
    origin = getattr(origin() if callable(origin) else origin, "name", "")
    return isinstance(example, torch.nn.Parameter) or "MODULE" in origin or "GLOBAL" in origin


def input_source(placeholder: fx.Node) -> str:
    """The expression by which Dynamo reaches an input."""
    name = getattr(getattr(placeholder.meta.get("grapharg"), "source", None), "name", placeholder.name)
    return name() if callable(name) else name


def graph_break_of(graph: fx.GraphModule) -> tuple[str, str] | None:
    """The cause and source line of the break that ended this graph, if one did."""
    reason = getattr(graph, "compile_subgraph_reason", None)
    if reason is None:
        return "an unknown cause", ""
    if not reason.graph_break:
        return None
    frame = reason.user_stack[-1] if reason.user_stack else None
    return reason.reason.strip().splitlines()[0], f"{frame.filename}:{frame.lineno}" if frame else ""


# Dynamo's frames

_RESUME = "torch_dynamo_resume_in_"
_WRAPPER_FILE = eval_frame.__file__
_PASS_THROUGH = {
    torch.nn.Module._wrapped_call_impl.__code__,
    torch.nn.Module._call_impl.__code__,
}


def tail_call(function: Callable[..., Any]) -> Callable[..., Any]:
    """A plain function around any callable. Its frame reads no result, and `find_caller` knows that."""

    def ragged_tail_call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return ragged_tail_call


def _passes_result_through(code: types.CodeType) -> bool:
    if code.co_filename == external_utils.__file__:
        return code.co_name == "inner"
    return code in _PASS_THROUGH or "ragged_tail_call" in code.co_name


@dataclasses.dataclass(frozen=True)
class Caller:
    context: Any  # identifies one torch.compile(...) call
    reader: str | None  # where code that may read the graph's results is waiting; None if there is none
    resumed: bool  # whether a graph break came before


def find_caller(is_harmless: Callable[[types.FrameType], bool] = lambda frame: False) -> Caller:
    """Reads the stack between the function that calls this, a backend's result, and torch.compile's wrapper."""
    frame: types.FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_filename == _WRAPPER_FILE:
        frame = frame.f_back
    frames = []
    while frame and not (frame.f_code.co_name == "compile_wrapper" and frame.f_code.co_filename == _WRAPPER_FILE):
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


def compile_context(compiled: Any) -> Any:
    """The `Caller.context` of something that torch.compile returned or changed, else None."""
    if isinstance(compiled, eval_frame.OptimizedModule):
        return compiled.dynamo_ctx
    if isinstance(compiled, torch.nn.Module):
        return compile_context(compiled._compiled_call_impl or compiled.forward)
    code = getattr(compiled, "__code__", None)
    if code is None or code.co_name != "compile_wrapper":
        return None
    return compiled.__closure__[code.co_freevars.index("self")].cell_contents


def backend_settings(context: Any, backend: Any) -> tuple[dict[str, Any], str | None]:
    """The `options` and `mode` that a torch.compile call gives `backend`; empty if it uses another."""
    wrapper: Any = getattr(context, "callback", None)
    while hasattr(wrapper, "_torchdynamo_orig_backend"):
        wrapper = wrapper._torchdynamo_orig_backend
    settings = wrapper.kwargs if getattr(wrapper, "compiler_fn", None) is backend else {}
    return settings.get("options", {}), settings.get("mode")


def before_torch_compile(function: Any) -> Any:
    if inspect.ismethod(function):
        return types.MethodType(eval_frame.innermost_fn(function.__func__), function.__self__)
    return eval_frame.innermost_fn(function)


def original_module(module: Any) -> Any:
    return module._orig_mod if isinstance(module, eval_frame.OptimizedModule) else module


# Dynamo's settings

RECOMPILE_LIMIT = 128


@contextlib.contextmanager
def _tracing_alone() -> Iterator[None]:
    """Holds Dynamo's lock, and collects garbage less often: tracing allocates a great deal, and frees little."""
    with convert_frame.compile_lock:
        youngest, *others = gc.get_threshold()
        gc.set_threshold(youngest and max(youngest, 100_000), *others)
        try:
            yield
        finally:
            gc.set_threshold(youngest, *others)


class _ConfiguredCallback:
    """Applies our settings while Dynamo converts a frame, so other threads and later calls never see them."""

    def __init__(self, convert: Any, on_trouble: Callable[[Exception | None], None]) -> None:
        self._torchdynamo_orig_backend = convert  # Dynamo follows this name to match cache entries
        self._on_trouble = on_trouble  # takes Dynamo's own error, or None at the recompile limit

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        config = torch._dynamo.config
        settings = {
            "assume_static_by_default": False,
            "specialize_float": True,
            "optimize_ddp": False,  # it would cut the graph; pieces give DDP its gradients layer by layer anyway
            "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # transformers' layers have one
            "recompile_limit": RECOMPILE_LIMIT,
            "accumulated_recompile_limit": max(config.accumulated_recompile_limit, 32 * RECOMPILE_LIMIT),
            "reorderable_logging_functions": {*config.reorderable_logging_functions, print, warnings.warn},
        }
        # Tracing through values avoids breaks, but trips Dynamo up on some models. Last, the frame runs eagerly.
        through_values = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
        attempts: list[dict[str, Any]] = [through_values, {}, {"suppress_errors": True}]
        for attempt in attempts:
            distinct_sizes = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
            try:
                with _tracing_alone(), distinct_sizes, config.patch(settings | attempt):
                    result = self._torchdynamo_orig_backend(*args, **kwargs)
                break
            except (torch._dynamo.exc.InternalTorchDynamoError, AssertionError) as error:
                if attempt is attempts[-1]:
                    raise
                if attempt is attempts[-2]:
                    self._on_trouble(error)
        if result.frame_exec_strategy.cur_action == convert_frame.FrameAction.RUN_ONLY:
            self._on_trouble(None)
        return result


def optimize(
    function: Callable[..., Any], backend: Any, on_trouble: Callable[[Exception | None], None]
) -> Callable[..., Any]:
    """torch.compile with every size dynamic and a high recompile limit."""
    context: Any = torch._dynamo.optimize(backend)
    if hasattr(context, "callback"):  # absent when Dynamo is disabled
        context.callback = _ConfiguredCallback(context.callback, on_trouble)
    return context(function)


def watch_recompile_limit(on_hit: Callable[[Any], None]) -> None:
    """Calls `on_hit` with the `Caller.context` at fault. Dynamo tells a backend nothing, but it logs."""

    def watch(record: logging.LogRecord) -> bool:
        if str(record.msg).startswith("torch._dynamo hit config."):
            on_hit(find_caller().context)
        return True

    convert_frame.log.addFilter(watch)


# Inductor


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Tracing sets process-wide flags; other threads' compiled calls tolerate them only in this state."""
    with _tracing_alone():
        before = torch.compiler._is_compiling_flag
        torch.compiler._is_compiling_flag = True
        try:
            yield
        finally:
            torch.compiler._is_compiling_flag = before


@contextlib.contextmanager
def outside_checkpoints() -> Iterator[None]:
    """A checkpoint counts the tensors that are saved inside it, and would count those of a trace."""
    autograd, hooks = torch._C._autograd, []
    while top := autograd._top_saved_tensors_default_hooks(True):
        hooks.append(top)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pair in reversed(hooks):
            autograd._push_saved_tensors_default_hooks(*pair)


def symbolic_size(hint: int) -> tuple[FakeTensorMode, torch.SymInt]:
    """A fake mode of its own, with one size that may be anything from 2 up."""
    shape_env, source = ShapeEnv(), ConstantSource("tokens")
    symbol = shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC)
    size = shape_env.create_symintnode(symbol, hint=hint, source=source)
    assert isinstance(size, torch.SymInt)
    return FakeTensorMode(shape_env=shape_env), size


@functools.cache
def probe_cpu_in_background() -> threading.Thread:
    """Inductor's first acts are to run test programs and to hash torch's source. Both can overlap Dynamo's tracing."""
    from torch._inductor import codecache, cpu_vec_isa  # imported here, so the thread needn't

    def probe() -> None:
        with contextlib.suppress(Exception):  # the compile itself will say what is wrong
            cpu_vec_isa.valid_vec_isa_list()
            codecache.torch_key()

    thread = threading.Thread(target=probe, name="ragged-cpu-probe")
    thread.start()
    return thread


def require_cpp_compiler() -> None:
    from torch._inductor.cpp_builder import get_cpp_compiler

    get_cpp_compiler()
    probe_cpu_in_background().join()


def inductor_compile(
    module: fx.GraphModule, mode: FakeTensorMode, inputs: list[Any]
) -> tuple[Callable[..., Any], Callable[[int], bool]]:
    """Compiles a graph whose first input is its one size. Also returns the test of sizes that the code serves."""
    import torch._inductor

    # ATen draws the random numbers, so a forward with no gradients drops just what one with them does.
    options = {"triton.cudagraphs": False, "fallback_random": True}
    # The backward is compiled now, so that its guards are known. It may be run twice, so it keeps its inputs.
    backward = torch._functorch.config.patch(force_non_lazy_backward_lowering=True, donated_buffer=False)
    with tracing(TracingContext(mode)), backward:
        compiled = torch._inductor.compile(module, inputs, options)
    shape_env = mode.shape_env
    assert shape_env is not None
    guards = shape_env.produce_guards_expression(inputs[:1])
    assert callable(compiled)
    if guards is None:
        return compiled, lambda size: size > 1
    code: Any = compile(guards, "<piece guards>", "eval")
    return compiled, lambda size: size > 1 and shape_env.evaluate_guards_expression(code, [size])


# torch's logging and tracing tools, and depyf

_graph_log = torch._logging.getArtifactLogger("torch._dynamo.output_graph", "graph_code")


def wants_graph_code() -> bool:
    """Whether TORCH_LOGS=graph_code or TORCH_TRACE is on."""
    traced = any(getattr(handler, "root_dir", True) for handler in torch._logging._internal.trace_log.handlers)
    return traced or _graph_log.isEnabledFor(logging.DEBUG)


def log_graph_code(label: str, code: str) -> None:
    _graph_log.debug("===== %s =====\n%s", label, code)
    torch._logging.trace_structured(
        "artifact", lambda: {"name": label, "encoding": "string"}, payload_fn=lambda: code, expect_trace_id=False
    )


def offer_to_depyf(label: str, module: fx.GraphModule) -> None:
    """depyf patches this function. It writes the source to a file, and points `module.forward` there."""
    torch._dynamo.utils.lazy_format_graph_code(label, module)


def code_loader() -> Any:
    """The class through which Inductor loads what it generates."""
    from torch._inductor.codecache import PyCodeCache

    return PyCodeCache


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


# Memory


def borrow_memory(tensor: Tensor) -> Tensor:
    """A view of `tensor`'s memory that doesn't keep it allocated."""
    storage = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())


# Odds and ends


def varlen_flash_attention(
    qkv: Sequence[Tensor], offsets: Sequence[Tensor], longest: Sequence[int], scale: float,
    causal: bool = False, window: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and the log-sum-exp as [heads, tokens]. The public `varlen_attn` differs between releases."""
    left, right = window or (None, None)
    return aten._flash_attention_forward.default(
        *qkv, *offsets, *longest, 0.0, causal, False, scale=scale, window_size_left=left, window_size_right=right
    )[:2]


def varlen_flash_backward(
    results: Sequence[Tensor], qkv: Sequence[Tensor], offsets: Sequence[Tensor], longest: Sequence[int], scale: float,
    causal: bool, window: tuple[int, int] | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """`results` are the output's gradient, the output and the log-sum-exp."""
    (gradient, out, lse), (left, right) = results, window or (None, None)
    no_dropout = torch.zeros(2, dtype=torch.uint64, device=out.device), out.new_empty(0, dtype=torch.uint64)
    return aten._flash_attention_backward.default(
        gradient, *qkv, out, lse, *offsets, *longest, 0.0, causal, *no_dropout,
        scale=scale, window_size_left=left, window_size_right=right,
    )  # fmt: skip


def cache_folder() -> str:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()


def keep_address(tensor: Tensor) -> None:
    """Lets a torch.compile with CUDA graphs write to this input."""
    if getattr(tensor, "_dynamo_static_input_type", None) is None:
        torch._dynamo.mark_static_address(tensor)


def may_vary(tensor: Tensor) -> Tensor:
    """Tells Dynamo not to specialise on this vector's length."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def progress(items: Sequence[Any], title: str) -> Iterator[Any]:
    """A progress bar on stderr: tqdm's if that is installed, else torch's plain stand-in for it."""
    with torch.hub.tqdm(total=len(items)) as bar:
        bar.set_description(title)
        for item in items:
            yield item
            bar.update(1)


def abandon_capture(device: torch.device, pool: Any) -> None:
    """Before torch 2.13, an invalidated capture leaves the allocator still routing to its pool."""
    with contextlib.suppress(RuntimeError, AttributeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
