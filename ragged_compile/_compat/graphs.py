"""Dynamo's graphs, and their lowering."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.fx.traceback
from torch import Tensor, fx
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx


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
