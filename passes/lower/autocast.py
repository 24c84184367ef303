"""Makes autocast's casts explicit, so that the graph means the same with autocast off.

    with autocast(bf16): y = linear(x, w)   ->   y = linear(x.to(bf16), w.to(bf16))

Autocast's policy differs by device and release, so it is observed rather than copied: an op runs on fake
tensors with autocast on, and a set of casts is accepted if, with autocast off, kernels see the same types.
"""

from typing import Any

import torch
from torch import Tensor, fx

from ragged_compile import _compat
from ragged_compile._compat import OpOverload, aten
from ragged_compile.core.autocast import State, autocast_state
from ragged_compile.core.remarks import Reason, Refusal
from ragged_compile.passes.graph.nodes import Builder, argument, is_tensor, mutates, source_line, tensor_of, value


class _Kernels(_compat.TorchDispatchMode):
    """A dispatch mode that records the floating-point types in which kernels compute.

    It doesn't record which kernels run, because that also varies with strides.
    """

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        moves_data = op.is_view or op in (_compat.TO_COPY, _compat.UNSAFE_VIEW, aten.clone.default)
        if op.namespace != "prim" and not moves_data:
            leaves = _compat.tree_leaves((args, kwargs))
            dtypes = {leaf.dtype for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()}
            if dtypes and [dtypes] != self.seen[-1:]:
                self.seen.append(dtypes)
        return op(*args, **(kwargs or {}))


def _castable(node: Any) -> bool:
    return is_tensor(node) and value(node).is_floating_point() and value(node).dtype != torch.float64


def _observe(node: fx.Node, build: Builder, state: State, cast: torch.dtype | None) -> Any:
    """Runs the op on fake tensors under the autocast `state`, with its operands first cast to `cast`, if given.

    Returns the types that its kernels saw and the types of its results, or None if it raised.
    """

    def fetch(source: fx.Node) -> Any:
        return value(source).to(cast) if cast and _castable(source) else value(source)

    with _compat.without_guards(build.mode), torch.no_grad(), autocast_state(state):
        args, kwargs = fx.map_arg((node.args, node.kwargs), fetch)
        try:
            with _Kernels() as kernels, _compat.quiet_fake_errors():
                result = node.target(*args, **kwargs)  # type: ignore[operator]
        except RuntimeError:  # The operands have mixed types, which only autocast reconciles.
            return None
    return kernels.seen, [leaf.dtype for leaf in _compat.tree_leaves(result) if isinstance(leaf, Tensor)]


def _insert_casts(node: fx.Node, build: Builder, state: State) -> None:
    """Casts the node's operands so that it computes as it would under the autocast `state`, or refuses the graph."""
    wanted = _observe(node, build, state, None)
    for cast in (None, tensor_of(node).dtype, *state.values(), torch.float32):
        seen = _observe(node, build, {}, cast)
        # For reductions such as `sum`, CUDA's policy passes dtype=float32, which means the same as a cast.
        by_dtype = cast == torch.float32 and argument(node, "dtype", absent=False) is None
        if wanted and seen and (seen == wanted or (by_dtype and seen[1] == wanted[1])):
            for source in filter(_castable, node.all_input_nodes):
                node.replace_input_with(source, build.before(node).cast(source, cast or value(source).dtype))
            return
    raise Refusal(Reason.UNSUPPORTED_GRAPH, f"autocast mixes types inside {node.target}", source_line(node))


def make_casts_explicit(build: Builder) -> None:
    with autocast_state({}):
        for node in list(build.graph.nodes):
            state = node.meta.get("custom", {}).get("ragged_autocast")
            if state and isinstance(node.target, OpOverload) and _may_be_cast(node):
                _insert_casts(node, build, state)


def _may_be_cast(node: fx.Node) -> bool:
    return not mutates(node) and isinstance(tensor_of(node), Tensor) and any(map(_castable, node.all_input_nodes))
