"""Compiling a piece with Inductor, outside Dynamo."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from ragged_compile._compat.dynamo import tracing_alone


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Tracing sets process-wide flags; other threads' compiled calls tolerate them only in this state."""
    with tracing_alone():
        before = torch.compiler._is_compiling_flag
        torch.compiler._is_compiling_flag = True
        try:
            yield
        finally:
            torch.compiler._is_compiling_flag = before


def symbolic_size(hint: int) -> tuple[FakeTensorMode, torch.SymInt]:
    """A fake mode of its own, with one size that may be anything from 2 up."""
    shape_env, source = ShapeEnv(), ConstantSource("tokens")
    symbol = shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC)
    size = shape_env.create_symintnode(symbol, hint=hint, source=source)
    assert isinstance(size, torch.SymInt)
    return FakeTensorMode(shape_env=shape_env), size


@functools.cache
def probe_cpu_in_background() -> threading.Thread:
    """Inductor's first act is to build and run test programs, which can overlap Dynamo's tracing."""
    from torch._inductor import cpu_vec_isa  # imported here, so the thread needn't

    def probe() -> None:
        with contextlib.suppress(Exception):  # the compile itself will say what is wrong
            cpu_vec_isa.valid_vec_isa_list()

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


def cache_folder() -> str:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()
