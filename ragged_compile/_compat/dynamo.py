"""Runs Dynamo with the settings of `ragged_compile.compile`, and hooks into its handling of each new frame."""

import contextlib
import contextvars
import functools
import gc
import logging
import os
import sys
import types
from collections.abc import Callable, Iterator
from importlib.metadata import EntryPoint
from typing import Any

import torch
import torch._dynamo
import torch.fx.experimental._config as shape_config
from torch import Tensor
from torch._dynamo import convert_frame, eval_frame, exc, external_utils, trace_rules
from torch._dynamo.backends.registry import _BACKENDS
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ragged_compile._compat import features, patches
from ragged_compile._compat.checkpoints import allowing_undone_effects
from ragged_compile._compat.frames import is_our_backend, running_context
from ragged_compile._compat.layer_sizes import sharing_sizes_among_layers
from ragged_compile._compat.messages import reordering_messages
from ragged_compile._compat.recompiles import FixedSizes, Floats
from ragged_compile._compat.repeated_ops import remembering_results
from ragged_compile._compat.saved_frames import CompiledFrame, Mismatch, SavedFrame, recording_guards
from ragged_compile._compat.size_arithmetic import remembering_size_arithmetic
from ragged_compile._compat.tools import quiet_fake_errors
from ragged_compile._compat.unguarded_reads import add_guard, recording_reads, replaced_function

RECOMPILE_LIMIT = 128
_through_values = contextvars.ContextVar("ragged_through_values", default=False)


@contextlib.contextmanager
def tracing_alone() -> Iterator[None]:
    """Holds Dynamo's lock, and collects garbage less often: tracing allocates a great deal, and frees little."""
    with convert_frame.compile_lock:
        youngest, *others = gc.get_threshold()
        gc.set_threshold(youngest and max(youngest, 2_000_000), *others)
        try:
            yield
        finally:
            gc.set_threshold(youngest, *others)


@contextlib.contextmanager
def between_compiles() -> Iterator[bool]:
    """Yields whether no other thread is compiling. If none is, none can start until the block ends."""
    is_free = convert_frame.compile_lock.acquire(blocking=False)
    try:
        yield is_free
    finally:
        if is_free:
            convert_frame.compile_lock.release()


def inductors_threads() -> list[int]:
    """Returns the ids of the threads in which Inductor builds kernels. They stay, idle, once it has built one."""
    pool = (module := sys.modules.get("torch._inductor.async_compile")) and module.AsyncCompile.pool
    return [thread.ident for thread in list(pool()._threads)] if pool and pool.cache_info().currsize else []


def _after_fork() -> None:
    """Makes a forked process start a new pool for Inductor, since the old pool's threads weren't forked."""
    if module := sys.modules.get("torch._inductor.async_compile"):
        module.AsyncCompile.pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _RetraceError(Exception):
    """The backend wants the frame traced again, with graph breaks at tensors' values."""


@contextlib.contextmanager
def _tracing_through_values() -> Iterator[None]:
    token = _through_values.set(True)
    try:
        with quiet_fake_errors():
            yield
    finally:
        _through_values.reset(token)


def retrace_breaking_at_values() -> None:
    """Starts the frame's trace again, with a graph break at each `.item()`.

    A backend calls this. It does nothing unless it was our choice to trace through such values.
    """
    if _through_values.get():
        raise _RetraceError


class Miss:
    """A frame that Dynamo has no compiled code for. Each method gives a result for Dynamo's callback to return."""

    def __init__(self, frame: Any, convert: Callable[[], ConvertFrameReturn]) -> None:
        self._frame, self._convert, self.code = frame, convert, frame.f_code

    @property
    def is_passed_over(self) -> bool:
        """Whether Dynamo will leave the frame as it is. It does trace the wrappers that it puts around such frames."""
        return is_skipped(self.code) and self.code.co_filename != external_utils.__file__

    @property
    def whole_code(self) -> types.CodeType:
        """The code of the function as it was written, where this frame is the rest of it after a graph break."""
        resumed = ContinueExecutionCache.generated_code_metadata.get(self.code)
        return resumed.code if resumed else self.code

    @property
    def values(self) -> list[Any]:
        """The frame's arguments, and the variables that it closes over."""
        return list(self._frame.f_locals.values())

    def compile(self) -> ConvertFrameReturn:
        return self._convert()

    def compile_and_record(self) -> tuple[ConvertFrameReturn, CompiledFrame | None]:
        """Compiles the frame, and also returns what is needed to save it, if it was compiled."""
        with convert_frame.compile_lock, recording_guards() as found:
            result = self._convert()
        return result, CompiledFrame(self._frame, result, found[-1]) if result.guarded_code and found else None

    def adopt(
        self, saved: SavedFrame, make_graph: Callable[[], Callable[..., Any]], serves: Callable[[], bool] = lambda: True
    ) -> ConvertFrameReturn | Mismatch:
        """Uses a saved frame in place of a trace for as long as `serves()` holds, or returns why it doesn't fit."""
        with tracing_alone():
            return saved.adopt(self._frame, make_graph, serves)

    @staticmethod
    def pass_over() -> ConvertFrameReturn:
        """Runs the frame eagerly this once. What it calls may still be compiled."""
        return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT), apply_to_code=False)

    @staticmethod
    def run_eagerly() -> ConvertFrameReturn:
        """Runs the frame eagerly this once, with all that it calls."""
        return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False)


class _ConfiguredCallback:
    """Applies our settings while Dynamo converts a frame, so other threads and later calls never see them."""

    def __init__(
        self, convert: Any, on_trouble: Callable[[Exception | None], None], on_miss: Callable[[Miss], Any]
    ) -> None:
        self._on_miss = on_miss
        self._torchdynamo_orig_backend = convert  # Dynamo follows this name to match cache entries.
        self._on_trouble = on_trouble  # It takes Dynamo's own error, or None at the recompile limit.
        self._floats, self._fixed_sizes = Floats(), FixedSizes()
        self.rejected: set[int] = set()  # Each is the id of a code in which a fake op has raised an error.

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        return self._on_miss(Miss(frame, lambda: self._convert(frame, *args, **kwargs)))

    def _convert(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        """Traces a frame. Each time that Dynamo fails, it tries again with more cautious settings."""
        config = torch._dynamo.config
        settings: dict[str, Any] = {
            "assume_static_by_default": False,
            "specialize_float": True,
            "skip_nnmodule_hook_guards": False,
            # Otherwise a sharded module's integers, such as its head size, would be dynamic.
            "skip_fsdp_guards": False,
            "fake_tensor_cache_enabled": False,  # Its entries cost more than they save, once repeated ops are copied.
            "optimize_ddp": False,  # It would cut the graph, and pieces give DDP its gradients layer by layer anyway.
            "recompile_limit": RECOMPILE_LIMIT,
            "accumulated_recompile_limit": max(config.accumulated_recompile_limit, 32 * RECOMPILE_LIMIT),
        }
        # Tracing through values avoids graph breaks, and dynamic sizes avoid recompiles. But each trips Dynamo up on
        # some models.
        through_values = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
        if config.side_effect_replay_policy == "info":  # It would format a message for each, even with its log off.
            settings["side_effect_replay_policy"] = "silent"
        as_stock = {"assume_static_by_default": True}
        attempts: list[dict[str, Any]] = [through_values, {}, as_stock, {"suppress_errors": True}]
        for attempt in attempts:
            distinct_sizes = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
            try:
                with (
                    tracing_alone(),
                    distinct_sizes,
                    config.patch(settings | attempt),
                    features.FEW_RECOMPILES.optional(self._floats.varying),
                    features.FEW_RECOMPILES.optional(self._fixed_sizes.breaking),
                    features.SUBSTITUTES.optional(reordering_messages),
                    features.SUBSTITUTES.optional(allowing_undone_effects),
                    _tracing_through_values() if attempt is through_values else contextlib.nullcontext(),
                ):
                    result = self._torchdynamo_orig_backend(frame, *args, **kwargs)
                break
            except (exc.TorchDynamoException, AssertionError, IndexError, GuardOnDataDependentSymNode) as error:
                if isinstance(getattr(error, "inner_exception", None), _RetraceError):
                    continue
                if attempt is attempts[-1] or isinstance(error, exc.BackendCompilerFailed):
                    raise
                if attempt is as_stock:
                    self._on_trouble(error)
                    # The input was probably bad. If the eager run raises too, later calls start afresh.
                    if isinstance(error, exc.TorchRuntimeError) and id(frame.f_code) not in self.rejected:
                        self.rejected.add(id(frame.f_code))
                        return Miss.run_eagerly()
        if result.frame_exec_strategy.cur_action == FrameAction.RUN_ONLY:
            self._on_trouble(None)
        return result


def optimizer(
    backend: Any, on_trouble: Callable[[Exception | None], None], on_miss: Callable[[Miss], Any]
) -> Callable[[Any], Callable[..., Any]]:
    """Returns a decorator like `torch.compile`, but with every size dynamic and a high recompile limit."""
    context: Any = torch._dynamo.optimize(backend)
    if hasattr(context, "callback"):  # It is absent when Dynamo is disabled.
        context.callback = _ConfiguredCallback(context.callback, on_trouble, on_miss)
    return context


def blame_the_input(context: Any) -> None:
    """Tells an `optimizer` that a call has raised an error, so that it holds no failed trace against the code."""
    if isinstance(callback := getattr(context, "callback", None), _ConfiguredCallback):
        callback.rejected.clear()


def offer_backend(name: str, target: str) -> None:
    """Lets `torch.compile` find a backend by name, as an entry point does. It is imported on first use."""
    _BACKENDS.setdefault(name, EntryPoint(name, target, "torch_dynamo_backends"))


def watch_recompile_limit(on_hit: Callable[[Any], None]) -> None:
    """Calls `on_hit` with the `Caller.context` of each call that hits the recompile limit.

    Dynamo tells a backend nothing of that, so this watches its log.
    """

    def watch(record: logging.LogRecord) -> bool:
        if str(record.msg).startswith("torch._dynamo hit config."):
            on_hit(running_context())
        return True

    patches.LIMIT_LOG.target().addFilter(watch)


def watch_frames(on_miss: Callable[[Miss, Any], Any], on_replaced: Callable[[Any], None]) -> None:
    """Shows `on_miss` each frame that is about to be traced for our backend, with its `Caller.context`.

    A frame that it has traced gets a guard on what Dynamo read without one. While a function of torch's is replaced,
    nothing is traced, and `on_replaced` is given the context.
    """

    def traced(convert: Callable[[], ConvertFrameReturn]) -> ConvertFrameReturn:
        with (
            tracing_alone(),
            features.QUICK_TRACING.optional(remembering_size_arithmetic),
            features.QUICK_TRACING.optional(remembering_results),
            features.QUICK_TRACING.optional(sharing_sizes_among_layers),
            features.SAVING.optional(recording_reads) as reads,
        ):
            result = convert()
        if result.guarded_code:
            add_guard(result.guarded_code.guard_manager, reads if isinstance(reads, dict) else {})
        return result

    def watching(stock: Callable[..., ConvertFrameReturn]) -> Callable[..., ConvertFrameReturn]:
        def convert(converter: Any, frame: Any, *args: Any, **kwargs: Any) -> ConvertFrameReturn:
            as_stock = functools.partial(stock, converter, frame, *args, **kwargs)
            if not is_our_backend(converter):
                return as_stock()
            if replaced_function():
                on_replaced(running_context())
                return Miss.run_eagerly()
            return on_miss(Miss(frame, functools.partial(traced, as_stock)), running_context())

        return convert

    patches.FRAMES.install(watching)


def forget_graphs_of(code: types.CodeType) -> None:
    eval_frame.reset_code(code)


def keep_address(tensor: Tensor) -> None:
    """Marks a tensor's address as static, which lets a `torch.compile` with CUDA graphs write to it."""
    if getattr(tensor, "_dynamo_static_input_type", None) is None:
        torch._dynamo.mark_static_address(tensor)


def may_vary(tensor: Tensor) -> Tensor:
    """Tells Dynamo not to specialise on this vector's length."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def is_skipped(code: Any) -> bool:
    """Tells whether Dynamo never compiles this code as a frame of its own, as with torch's own code."""
    return trace_rules.check_file(code.co_filename).skipped
