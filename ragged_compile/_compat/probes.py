"""Tries each feature on a tiny function, to see that torch's private parts still behave as we expect.

A name that has gone raises by itself. These probes are for the changes that raise nothing, such as a renamed class
after which a stored tensor is no longer noticed. They run once, before the first trace.
"""

import contextlib
import copy
import dataclasses
import functools
import logging
import math
import os
import pickle
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo import utils
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import checkpoint

from ragged_compile._compat import (
    autograd,
    checkpoints,
    dynamo,
    features,
    frames,
    graphs,
    held_guards,
    identity,
    inductor,
    messages,
    patches,
    recompiles,
    repeated_ops,
    saved_frames,
    size_arithmetic,
    substitutes,
    tensors,
)
from ragged_compile._compat.features import expect
from ragged_compile._compat.unguarded_reads import FoldedCall, NameRead

_log = logging.Logger("ragged_compile.probe", logging.CRITICAL)  # It lies outside the tree that users configure.


def _ones(*sizes: int) -> Tensor:
    return torch.ones(sizes, dtype=torch.float32, device="cpu")


@dataclasses.dataclass(eq=False)
class _ProbeBackend:
    """Keeps what `look` says of each graph, and who called each. Its name switches our patches on."""

    look: Callable[[fx.GraphModule, Sequence[Any]], Any] = lambda module, inputs: module
    seen: list[Any] = dataclasses.field(default_factory=list)
    callers: list[frames.Caller] = dataclasses.field(default_factory=list)
    __name__ = "ragged"

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self.seen.append(self.look(module, inputs))

        def run(*arguments: Any) -> Any:
            self.callers.append(frames.find_caller())
            return module(*arguments)

        return run

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch._dynamo.optimize(self, dynamic=True)(_uncached(function))

    def configured(self, function: Callable[..., Any], on_miss: Callable[[dynamo.Miss], Any]) -> Callable[..., Any]:
        return dynamo.optimizer(self, lambda error: None, on_miss)(_uncached(function))


def _uncached(function: Any) -> Callable[..., Any]:
    """Copies a function with a new code object, for which Dynamo has nothing cached."""
    return types.FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)


class _Keeper(nn.Module):
    """A model that stores tensors, reads an attribute and uses `vmap`, all of which the core's probe must notice."""

    def __init__(self) -> None:
        super().__init__()
        self.inner, self.mask, self.kept = nn.Identity(), _ones(2), list[Tensor]()

    def forward(self, x: Tensor) -> Tensor:
        self.last = x.cos()
        self.kept.append(x.sin())
        return self.inner(torch.vmap(torch.neg)(x * self.mask))


def _look_at_keeper(module: fx.GraphModule, inputs: Sequence[Any]) -> dict[str, Any]:
    nodes, given = module.graph.nodes, zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    return {
        "stored": {node.target for store in graphs.stores_of(module) for node in store.nodes},
        "state": sorted(bool(graphs.is_model_state(node, x)) for node, x in given if isinstance(x, Tensor)),
        "vmap": [change for node in nodes if (change := autograd.vmap_depth_change(node.target))],
        "transforms": [
            sum(test(node.target) for node in nodes) for test in (autograd.starts_transform, autograd.ends_transform)
        ],
        "break": _look_for_a_break(module, inputs),
    }


def _look_for_a_break(module: fx.GraphModule, inputs: Sequence[Any]) -> tuple[str, str] | None:
    graphs.guard_hooks(module)
    return graphs.graph_break_of(module)


def _breaking_hook(module: nn.Module, given: Any, result: Tensor) -> Tensor:
    result = result + 1
    torch._dynamo.graph_break()
    return result


def _core() -> None:
    backend, model = _ProbeBackend(_look_at_keeper), _Keeper()
    compiled = backend.configured(_Keeper.forward, dynamo.Miss.compile)
    compiled(model, _ones(2))
    expect(len(backend.seen) == 1 and backend.seen[0]["break"] is None, "a plain function makes one unbroken graph")
    seen, caller = backend.seen[0], backend.callers[0]
    expect(seen["stored"] == {"cos", "sin"}, "what a model stores is noticed")
    expect(seen["state"] == [False, True], "a module's attribute can be told from an argument")
    expect((seen["vmap"], seen["transforms"]) == ([1, -1], [1, 1]), "a vmap's start and end are noticed")
    expect(caller.context is frames.compile_context(compiled) and not caller.reader, "a graph's caller is found")

    backend, inner = _ProbeBackend(_look_for_a_break), model.inner
    compiled = backend.configured(lambda x: inner(x + 1) * 1, dynamo.Miss.compile)
    compiled(_ones(2))
    inner.register_forward_hook(_breaking_hook)
    expect(compiled(_ones(2)).tolist() == [3, 3], "a hook that is added later runs")
    expect(backend.seen[1] and any(caller.reader for caller in backend.callers), "a graph break is noticed")

    with torch.inference_mode(False):
        x = _ones(2)
        expect(tensors.version_of(x) < tensors.version_of(x.add_(1)), "a write raises a tensor's version")
    with inductor.compiling():
        expect(torch.compiler.is_compiling(), "torch knows when we compile")


@torch.compiler.disable
def _untraced(x: Tensor) -> Tensor:
    return x


def _partial() -> None:
    """Probes what partial tensors need of Dynamo. The tensors have their own probe, which a loaded program runs too."""

    def function(x: Tensor) -> Any:
        kept = x.cos()
        return _untraced(x.sin()), kept

    backend = _ProbeBackend(lambda module, inputs: {node.target for node in graphs.given_to_untraced_code(module)})
    backend.compiled(function)(_ones(2))
    expect(backend.seen[0] == {"sin"}, "the arguments of a function that isn't traced are noticed")


def _original() -> int:
    return 1


def _replacement() -> int:
    return 2


class _Substituted:
    """A class whose method the probe of substitutes replaces."""

    def original(self) -> int:
        return 1


def _replacing_method(self: _Substituted) -> int:
    return 2 + self.original()


class _Negated(torch.autograd.Function):
    """A function with a custom backward, which must stay out of the graph."""

    forward = staticmethod(lambda context, x: -x)
    backward = staticmethod(lambda context, *gradients: -gradients[0])  # type: ignore[assignment]


_Negated.backward.__module__ = "model"  # Our own backwards would be traced.


def _with_backwards(x: Tensor) -> Tensor:
    (y := x.sin()).register_hook(torch.neg)
    return _Negated.apply(y.cos()).exp()


def _substitutes() -> None:
    def function(x: Tensor) -> Tensor:
        x = x * _original() * holder.original()
        _log.debug("a message")
        return x

    substitutes.substitute(_original, _replacement, None)
    substitutes.substitute_method(_Substituted.original, _replacing_method)
    backend, holder = _ProbeBackend(_look_for_a_break), _Substituted()
    with messages.reordering_messages():
        result = backend.compiled(function)(_ones(2, 2))
    expect(backend.seen == [None], "a log message doesn't break the graph")
    expect(result[0, 0] == 6, "a substitute is traced")

    def block(x: Tensor) -> Tensor:
        runs.append(1)
        return x.sin()

    runs: list[int] = []
    backend = _ProbeBackend(lambda module, inputs: list(module.children()))
    with checkpoints.allowing_undone_effects():
        backend.compiled(lambda x: checkpoint(block, x, use_reentrant=False))(_ones(1))
    expect(not any(backend.seen), "a checkpoint with a side effect stays out of the graph")
    as_a_models = types.FunctionType(_with_backwards.__code__, globals() | {"__name__": "model"})
    with torch.inference_mode(False), torch.enable_grad():
        backend.compiled(as_a_models)(_ones(1).requires_grad_())
    expect(backend.seen and not any(backend.seen), "a tensor hook and a custom backward stay out of the graph")


def _few_recompiles() -> None:
    backend = _ProbeBackend()
    compiled = backend.compiled(lambda x, scale: x * scale)
    with torch._dynamo.config.patch(specialize_float=True), recompiles.Floats().varying():
        results = [compiled(_ones(1), scale).item() for scale in (2.0, 3.0, 4.0)]
    expect(results == [2, 3, 4] and len(backend.seen) == 2, "a float that has changed needs no further graph")


def _quick_tracing() -> None:
    _, (first, second) = inductor.symbolic_sizes([3, 5])
    with size_arithmetic.remembering_size_arithmetic():
        sizes = [first * second, first * second, first * first, second - first]
    expect(list(map(tensors.size_hint, sizes)) == [15, 15, 9, 2], "arithmetic on sizes is remembered rightly")

    def lower(x: Tensor) -> Tensor:
        repeats = repeated_ops.RepeatedCalls()
        for _ in range(3):
            x = repeats.trace(torch.sin, (x,), {}, functools.partial(torch.sin, x))
        return x

    mode, sizes = inductor.symbolic_sizes([3, 5])
    with torch.inference_mode(False), mode, repeated_ops.remembering_results():
        found, graph = [torch.empty(sizes, device="cpu")], fx.Graph()
        for name in ("t", "exp") * 3:
            found.append(utils.run_node(None, graph.call_method(name), (found[-1],), {}, None))
    storages = list(map(tensors.storage_id, found))
    expect(storages[-2] == storages[-3] != storages[-1] and found[-2]._base is found[-3], "a repeated view is a view")
    lowered, x = graphs.trace_pre_dispatch(lower, found[:1], mode), torch.ones(2, 3, device="cpu")
    expect(torch.equal(lowered(x), x.sin().sin().sin()), "a repeated op is lowered as the first was")


def _quick_guards() -> None:
    backend, owner = _ProbeBackend(), types.SimpleNamespace(scale=2)
    method = types.MethodType(_uncached(lambda self, x: x * self.scale), owner)
    (compiled := torch._dynamo.optimize(backend)(method))(_ones(2))
    held = held_guards.HeldFrame(method, context := frames.compile_context(compiled))
    run, owner.scale = held.serving([_ones(2)], {}), 3
    expect(run and run(_ones(2)).tolist() == [2, 2] and backend.callers[-1].context is context, "held code can be run")
    expect(held.serving([_ones(2)], {}) and not held.serving([_ones(2, 2)], {}), "only the arguments are checked again")


@torch.compiler.assume_constant_result
def _folded() -> int:
    return 1


def _saving() -> None:
    def function(x: Tensor, scale: str) -> Tensor:
        return abs(x) * (
            len(scale)
            + len(os.environ.get("RAGGED_PROBE", ""))
            + hasattr(math, "probe")
            + torch.distributed.is_available()
        )

    backend, recorded, outcomes = _ProbeBackend(), list[Any](), list[Any]()

    def record(miss: dynamo.Miss) -> Any:
        result, frame = miss.compile_and_record()
        recorded.append(frame)
        return result

    def adopt(miss: dynamo.Miss) -> Any:
        if miss.code.co_name != function.__name__:
            return miss.run_eagerly()
        outcomes.append(miss.adopt(saved, lambda: backend.seen[0]))
        return miss.run_eagerly() if isinstance(outcomes[-1], saved_frames.Mismatch) else outcomes[-1]

    expected = backend.configured(function, record)(_ones(2), "ab")
    saved = recorded[0].saved()
    reads = {NameRead(None, "RAGGED_PROBE"), NameRead("math", "probe"), NameRead(__name__, "abs")}
    expect(
        {*reads, FoldedCall(torch.distributed.is_available, (), ())} <= pickle.loads(saved.body).reads.keys(),
        "what Dynamo reads with no guard is recorded",
    )
    loaded = backend.configured(function, adopt)
    expect(torch.equal(loaded(_ones(3), "ab")[1:], expected), "a saved frame gives the same values")
    loaded(_ones(2), "abc")
    fits = [not isinstance(outcome, saved_frames.Mismatch) for outcome in outcomes]
    expect(fits == [True, False], "a saved frame serves the calls that it was made for, and no others")
    with contextlib.suppress(identity.Unportable):
        identity.Describer().describe(_folded)
        expect(False, "a function whose result is folded into the graph is noticed")


# The core's probe traces with the features before it, where those are on. Saving needs the core.
_PROBES = {
    features.SUBSTITUTES: _substitutes,
    features.FEW_RECOMPILES: _few_recompiles,
    features.QUICK_TRACING: _quick_tracing,
    features.CORE: _core,
    features.PARTIAL: _partial,
    features.SAVING: _saving,
    features.QUICK_GUARDS: _quick_guards,
}


@contextlib.contextmanager
def _unnoticed() -> Iterator[None]:
    """Keeps the user's settings from applying to the probes, and the probes out of Dynamo's counters."""
    counters = copy.deepcopy(utils.counters)
    usual = {"disable": False, "suppress_errors": False, "error_on_recompile": False, "recompile_limit": 8}
    usual["optimize_ddp"] = False
    try:
        with (
            torch.compiler.set_stance("default"),
            torch._dynamo.config.patch(usual),
            _disable_current_modes(),
            autograd.outside_checkpoints(),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            yield
    finally:
        utils.counters.clear()
        utils.counters.update(counters)


def _run() -> None:
    for patch in patches.PATCHES:
        if patch.lifetime is not patches.Lifetime.DEPYF:  # Its owner takes a second to import.
            with patch.feature.needs():
                patch.stock()
    with features.CORE.needs(), dynamo.tracing_alone(), _unnoticed():
        for feature, probe in _PROBES.items():
            if feature.is_on:
                with feature.needs():
                    probe()


def run_probes() -> None:
    """Switches off each feature that fails."""
    if os.environ.get("TORCHDYNAMO_DISABLE") != "1":
        torch.compiler.disable(_run)()
