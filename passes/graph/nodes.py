"""Helpers that read, insert and replace the nodes of a lowered FX graph."""

import inspect
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from ragged_compile import _compat
from ragged_compile._compat import OpOverload, aten, expression
from ragged_compile.ops.dropout import attend_and_drop

_NOT_THE_USERS = tuple(
    os.path.dirname(inspect.getfile(sys.modules[name])) + os.sep for name in ("torch", "ragged_compile")
)
_FRAME = re.compile(r'File "(.+)", line (\d+)')
_PROVENANCE = ("stack_trace", "nn_module_stack", "custom")  # "custom" holds a node's checkpoint and autocast state.


def value(node: fx.Node) -> Any:
    """Returns the node's fake value from tracing, or None if it has none."""
    return node.meta.get("val")


def is_tensor(item: Any) -> bool:
    return isinstance(item, fx.Node) and isinstance(value(item), Tensor)


def tensor_of(node: fx.Node) -> Any:
    """Returns the node's fake tensor.

    For an op with several results of one shape, such as `topk`, that is the first.
    """
    result = value(node)
    return result[0] if isinstance(result, list | tuple) and result else result


def shape(node: fx.Node) -> tuple[Any, ...]:
    """Returns the node's sizes as ints and sympy expressions, so that comparing them adds no guard."""
    return tuple(map(expression, tensor_of(node).shape))


def packet(node: fx.Node) -> Any:
    """Returns the node's op without its overload: `aten.add` for `aten.add.Tensor`. Other targets come as they are."""
    return node.target.overloadpacket if isinstance(node.target, OpOverload) else node.target


def argument(node: fx.Node, name: str, absent: Any = None) -> Any:
    """Returns an ATen node's argument by name, however it was passed, or `absent` if this overload lacks it."""
    for position, declared in enumerate(_compat.schema(node.target).arguments):
        if declared.name == name:
            if position < len(node.args):
                return node.args[position]
            return node.kwargs.get(name, declared.default_value)
    return absent


def arguments(node: fx.Node) -> tuple[Any, ...]:
    """Returns `node.args`, typed so that callers needn't narrow each item."""
    return node.args


def operand(node: fx.Node, position: int = 0) -> fx.Node:
    """Returns a positional argument that is known to be a node."""
    result = node.args[position]
    assert isinstance(result, fx.Node)
    return result


def number(item: Any) -> float | None:
    """Returns the value of a Python number or of a constant tensor with one element, and None for anything else."""
    if isinstance(item, fx.Node) and item.target is aten.full.default and set(shape(item)) <= {1}:
        fill: Any = item.args[1]
        item = fill if isinstance(fill, fx.Node) else torch.full((), fill, dtype=value(item).dtype, device="cpu").item()
    return float(item) if isinstance(item, int | float) else None


def outputs(graph: fx.Graph) -> list[Any]:
    return list(arguments(graph.output_node())[0])


def is_sdpa(node: fx.Node) -> bool:
    """Returns whether the node is torch's fused attention, or our form of it with dropout.

    The two give their operands and settings the same names.
    """
    return node.target in (aten.scaled_dot_product_attention.default, attend_and_drop)


def is_random(node: fx.Node) -> bool:
    if node.target is aten.scaled_dot_product_attention.default:
        return argument(node, "dropout_p") != 0
    return isinstance(node.target, OpOverload) and torch.Tag.nondeterministic_seeded in node.target.tags


def is_foreign(node: fx.Node) -> bool:
    """Returns whether the node is a user's custom op, or one of torch's raw kernels for quantised weights.

    Such an op may draw random numbers, or rely on the order of elements in memory, without declaring it.
    """
    op = node.target
    return isinstance(op, OpOverload) and (
        op.namespace not in ("aten", "prims", "ragged") or op.name() in _compat.PACKED_PRODUCTS
    )


def mutates(node: fx.Node) -> bool:
    """Returns whether the op's schema says that it writes to an argument."""
    return isinstance(node.target, OpOverload) and _compat.schema(node.target).is_mutable


def has_effects(node: fx.Node) -> bool:
    """Returns whether the node must keep its place in the graph, even if nothing uses its result.

    A random op counts. It runs padded and in order, so that it draws the same numbers in every form of the graph.
    """
    if node.op != "call_function":
        return node.op != "get_attr"
    if isinstance(node.target, OpOverload):
        declared = _compat.schema(node.target)
        return declared.is_mutable or not declared.returns or is_random(node)
    return node.is_impure()


def ancestors(nodes: Iterable[fx.Node], through: Callable[[fx.Node], bool] = lambda node: True) -> set[fx.Node]:
    """Returns `nodes` and all that they depend on. The search leaves out, and stops at, nodes that fail `through`."""
    found, pending = set(), list(nodes)
    while pending:
        node = pending.pop()
        if node not in found and through(node):
            found.add(node)
            pending += node.all_input_nodes
    return found


def descendants(graph: fx.Graph, is_root: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """Returns the nodes that satisfy `is_root`, and all that depend on them."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if is_root(node) or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def source_line(node: fx.Node) -> str:
    """Returns the `file:line` that made the node, from the innermost frame outside torch and this package, if any."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    users = [frame for frame in frames if not frame[0].startswith(_NOT_THE_USERS)] or frames
    return ":".join(users[-1]) if users else ""


def example_of(node: fx.Node) -> Any:
    """Returns the fake value of a node of Dynamo's graph."""
    return node.meta.get("example_value")


def symbols_in(sizes: Iterable[Any]) -> set[sympy.Symbol]:
    """Returns the symbols that these sizes depend on."""
    return {symbol for size in sizes for symbol in getattr(expression(size), "free_symbols", ())}


def attribute_path(source: str) -> str:
    """Turns a source of Dynamo's, such as `L['self']._modules['head']._parameters['weight']`, into `head.weight`."""
    path = _compat.with_dots(source)
    # A module that has a `Watcher` is reached by way of it, but that detour is no part of the module's name.
    path = path.replace(f".{_compat.CALL}._module", "")
    return re.sub(r"^[LG]\.(?:(?:self|kwargs|args\.0(?=\.))(?:\.|$))?", "", path)


def module_path(node: fx.Node) -> str:
    """Returns the path of the module that ran the node, such as `encoder.layer.0.attention`, or an empty string."""
    stack = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    stack = [path for path in stack if path.startswith("L[")] or stack  # A global helper is part of its caller.
    return attribute_path(re.sub(r"\[slice\([^)]*\)\]", "", stack[-1])) if stack else ""


def checkpoint_of(node: fx.Node) -> int | None:
    """Returns the number of the activation checkpoint that the node came from, or None."""
    return node.meta.get("custom", {}).get("ragged_checkpoint")


def provenance(node: fx.Node) -> dict[str, Any]:
    """Returns the metadata that says where the node came from, for the nodes that are made from it to inherit."""
    return {key: node.meta[key] for key in _PROVENANCE if key in node.meta}


class Builder:
    """A cursor in a lowered graph, which inserts nodes and gives each its fake value."""

    def __init__(self, graph: fx.Graph, mode: _compat.FakeTensorMode) -> None:
        self.graph, self.mode = graph, mode
        self._cursor = self._origin = graph.output_node()
        self._symbols: dict[Any, fx.Node] = {}
        for node in graph.find_nodes(op="placeholder"):
            if isinstance(value(node), torch.SymInt):
                self._symbols.setdefault(expression(value(node)), node)

    def before(self, node: fx.Node, like: fx.Node | None = None) -> "Builder":
        """Moves the cursor to just before `node`. New nodes take the source line of `like`, or else of `node`."""
        self._cursor, self._origin = node, like or node
        return self

    def _insert(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Node:
        with self.graph.inserting_before(self._cursor):
            node = self.graph.call_function(op, args, kwargs)
        node.meta.update(provenance(self._origin))
        return node

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Inserts a call at the cursor, and runs it on fake tensors to find its value."""
        node = self._insert(op, args, kwargs)
        self._evaluate(node)
        return node

    def respell(self, original: fx.Node, op: Any, *args: Any) -> fx.Node:
        """Inserts a call that has the same result as `original`.

        It reuses the fake value of `original`, because working out a symbolic value again is slow.
        """
        node = self._insert(op, args, {})
        node.meta["val"] = value(original)
        return node

    def _evaluate(self, node: fx.Node) -> None:
        args, kwargs = fx.map_arg((node.args, node.kwargs), value)
        with _compat.without_guards(self.mode), torch.no_grad():
            node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]

    def can_compute(self, *sizes: Any) -> bool:
        """Returns whether the sizes follow from the graph's integer inputs, and so depend on no tensor's values."""
        return all(type(size) is int or sympy.sympify(size).free_symbols <= self._symbols.keys() for size in sizes)

    def hint(self, size: Any) -> int:
        """Returns the value that a size has on the example inputs."""
        if isinstance(size, int):
            return size
        hints = {symbol: _compat.size_hint(value(self._symbols[symbol])) for symbol in size.free_symbols}
        return int(size.xreplace(hints))

    def holds(self, larger: Any, smaller: Any) -> bool:
        """Returns whether `larger >= smaller`, and makes Dynamo guard on the answer.

        It is False, with no guard, if either size can't be computed.
        """
        difference = self.size(sympy.expand(larger - smaller)) if self.can_compute(larger, smaller) else -1
        return bool((value(difference) if isinstance(difference, fx.Node) else difference) >= 0)

    def size(self, size: Any) -> fx.Node | int:
        """Returns a size as an int, or as a node that computes it from the graph's integer inputs and no tensor."""
        if not sympy.sympify(size).free_symbols:
            return int(size)
        last = self._cursor.prev
        with self.graph.inserting_before(self._cursor):
            result = _compat.build_expression(size, self._symbols, self.graph)
        while (last := last.next) is not self._cursor:
            self._evaluate(last)
        return result

    def sizes(self, sizes: Sequence[Any]) -> list[fx.Node | int]:
        return [self.size(size) for size in sizes]

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return node if value(node).dtype == dtype else self.call(aten.to.dtype, node, dtype)

    def reshape(self, node: fx.Node, sizes: Sequence[Any]) -> fx.Node:
        if shape(node) == tuple(sizes):
            return node
        result = self.call(aten.reshape.default, node, self.sizes(sizes))
        if shape(result) != tuple(sizes):  # A fake reshape to equal example sizes keeps the operand's symbols.
            with _compat.without_guards(self.mode):
                wanted = fx.map_arg(arguments(result)[1], value)
                result.meta["val"] = value(result).as_strided(wanted, value(result).stride())
        return result

    def repeat(self, node: fx.Node, outer: Sequence[Any], inner: Sequence[Any]) -> fx.Node:
        """Repeats each axis as a whole `outer[axis]` times, and each of its elements `inner[axis]` times."""
        axes = list(zip(outer, shape(node), inner, strict=True))
        sizes = [(size, part == 1) for axis in axes for part, size in enumerate(axis) if part == 1 or size != 1]
        if all(own for _, own in sizes):
            return node
        widened = self.reshape(node, [size if own else 1 for size, own in sizes])
        expanded = self.call(aten.expand.default, widened, self.sizes([size for size, _ in sizes]))
        return self.reshape(expanded, [math.prod(axis) for axis in axes])

    def repeat_each(self, node: fx.Node, dim: int, times: Any) -> fx.Node:
        """Repeats each element along `dim`, as `repeat_interleave` does."""
        ones = [1] * len(shape(node))
        return self.repeat(node, ones, [times if axis == dim % len(ones) else 1 for axis in range(len(ones))])


def redirect(node: fx.Node, replacement: Any) -> None:
    """Makes the users of `node` take `replacement`, which is a node or a constant."""
    for user in list(node.users):
        given = user.args, user.kwargs
        user.args, user.kwargs = fx.map_arg(given, lambda used: replacement if used is node else used)


def replace(node: fx.Node, replacement: Any) -> None:
    """Redirects the users of `node` to `replacement`, and erases `node`."""
    redirect(node, replacement)
    node.graph.erase_node(node)


def remove_dead_nodes(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and not has_effects(node):
            graph.erase_node(node)
