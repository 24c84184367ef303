"""Traces functions on symbolic sizes and compiles them with Inductor, outside Dynamo."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

from ragged_compile._compat import patches
from ragged_compile._compat.dynamo import tracing_alone

_OPTIONS: dict[str, Any] = {
    "triton.cudagraphs": False,
    # ATen draws the random numbers, so a forward with no gradients drops just what one with them does.
    "fallback_random": True,
    # Otherwise a fused kernel skips the rounding of bf16 and fp16, even a cast's.
    "emulate_precision_casts": True,
}


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Holds Dynamo's lock, and tells torch that a compile is running.

    Up to torch 2.15 tracing sets flags for the whole process, which other threads' compiled calls tolerate only in
    this state. From 2.16 on each thread has its own.
    """
    session = getattr(torch.compiler, "_compile_session_context", None)
    with tracing_alone(), session() if session else patches.COMPILING_FLAG.applied(lambda flag: True):
        yield


def symbolic_sizes(hints: Sequence[int]) -> tuple[FakeTensorMode, list[Any]]:
    """Returns a new fake mode, and a symbolic size for each hint that may be anything from 2 up.

    A hint under 2 stays a plain number.
    """
    shape_env = ShapeEnv()

    def symbolic(at: int, hint: int) -> Any:
        source = ConstantSource(f"size_{at}")
        symbol = shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC)
        return shape_env.create_symintnode(symbol, hint=hint, source=source)

    sizes = [hint if hint < 2 else symbolic(at, hint) for at, hint in enumerate(hints)]
    return FakeTensorMode(shape_env=shape_env), sizes


def size_test(mode: FakeTensorMode, sizes: Sequence[Any]) -> Callable[..., bool]:
    """Returns a function that tells whether all that was traced and compiled in this mode holds for given sizes."""
    shape_env = mode.shape_env
    assert shape_env is not None
    fixed = [size if isinstance(size, int) else None for size in sizes]
    guards = shape_env.produce_guards_expression([size for size in sizes if not isinstance(size, int)])
    code: Any = compile(guards or "True", "<size guards>", "eval")

    def serves(*given: int) -> bool:
        pairs = list(zip(given, fixed, strict=True))
        if not all(size > 1 if number is None else size == number for size, number in pairs):
            return False
        return shape_env.evaluate_guards_expression(code, [size for size, number in pairs if number is None])

    return serves


@contextlib.contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """Runs the block's ops on fake tensors of `mode`, with other dispatch modes off."""
    with _disable_current_modes(), tracing(TracingContext(mode)), mode, enable_python_dispatcher():
        yield


@contextlib.contextmanager
def tracing_in(mode: FakeTensorMode) -> Iterator[None]:
    """Enters the state in which Dynamo calls a backend."""
    with _disable_current_modes(), tracing(TracingContext(mode)):
        yield


def trace_symbolically(function: Callable[..., Any], mode: FakeTensorMode, inputs: Sequence[Any]) -> fx.GraphModule:
    """Traces a function on inputs with symbolic sizes, and drops the nodes that nothing reads."""
    with faking(mode):
        module = make_fx(function, tracing_mode="symbolic")(*inputs)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def trace_below_transforms(
    function: Callable[..., Any], examples: Sequence[Any], mode: FakeTensorMode
) -> fx.GraphModule:
    """Traces a function to ATen ops on fake tensors of the running compile, with each `vmap` carried out."""
    assert mode.shape_env is not None
    with torch.no_grad(), mode, mode.shape_env.ignore_fresh_unbacked_symbols(), enable_python_dispatcher():
        fresh = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
            if isinstance(x, torch.Tensor)
            else x
            for x in examples
        ]
        return make_fx(function)(*fresh)


@functools.cache
def probe_cpu_in_background() -> threading.Thread:
    """Starts Inductor's test of the CPU in a thread.

    It builds and runs programs, which can overlap Dynamo's tracing.
    """
    from torch._inductor import cpu_vec_isa  # It is imported here, so that the thread needn't.

    def probe() -> None:
        with contextlib.suppress(Exception):  # The compile itself will say what is wrong.
            cpu_vec_isa.valid_vec_isa_list()

    thread = threading.Thread(target=probe, name="ragged-cpu-probe")
    thread.start()
    return thread


def require_cpp_compiler() -> None:
    """Raises if Inductor finds no C++ compiler, and else waits for its test of the CPU."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    get_cpp_compiler()
    probe_cpu_in_background().join()


def inductor_compile(module: fx.GraphModule, mode: FakeTensorMode, inputs: list[Any]) -> Callable[..., Any]:
    """Compiles a module with Inductor, along with its backward if it has one."""
    import torch._inductor

    # The backward is compiled now, so that its guards are known. It may be run twice, so it keeps its inputs.
    backward = torch._functorch.config.patch(force_non_lazy_backward_lowering=True, donated_buffer=False)
    with tracing(TracingContext(mode)), backward:
        compiled = torch._inductor.compile(module, inputs, dict(_OPTIONS))
    assert callable(compiled)
    return compiled


def inductor_compile_bare(
    module: fx.GraphModule, mode: FakeTensorMode, inputs: list[Any], owned: int
) -> Callable[[list[Any]], Any]:
    """Compiles a module for inference on inputs of known strides. The result takes a list, and empties it.

    AOTAutograd's wrappers take longer than a few launches. So they are left out, unless they have views to rebuild or
    writes to record. The last `owned` inputs are the caller's own buffers, whose writes nobody needs recorded.
    """
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    bare = []

    def keep_inner(graph: fx.GraphModule, examples: list[Any], **settings: Any) -> Any:
        inner: Any = compile_fx_inner(graph, examples, **settings)
        known: Any = TracingContext.get().fw_metadata
        writes = any(each.mutates_data or each.mutates_metadata for each in known.input_info[: len(inputs) - owned])
        aliases = known.num_outputs_aliased or known.num_intermediate_bases or known.num_mutated_inp_runtime_indices
        if not (writes or aliases or known.tokens) and len(examples) == len(inputs):
            bare.append(inner.current_callable)
        return inner

    with tracing(TracingContext(mode)), torch._functorch.config.patch(enable_autograd_cache=False):
        wrapped: Any = compile_fx(module, inputs, keep_inner, _OPTIONS | {"size_asserts": False})
    return bare[0] if bare else lambda given: wrapped(*given)


def cache_folder() -> tuple[str, bool]:
    """Returns the folder of Inductor's caches, and whether that is its default rather than the user's choice."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    return cache_dir(), os.path.abspath(cache_dir()) == os.path.abspath(default_cache_dir())
