"""Makes mutation explicit, so that later passes may drop, merge and reorder nodes.

    x[:, 0] += y; f(x)   ->   x1 = select_scatter(x, select(x, 1, 0) + y, 1, 0); f(x1)

Writes to the graph's inputs, or to parts of them, become one `copy_` each, at the very end. torch's own
functionalization isn't used because it decomposes `linear` and SDPA.
"""

import collections
import math
from typing import Any

import torch
from torch import fx

from ragged_compile import _compat
from ragged_compile._compat import aten
from ragged_compile.core.remarks import Reason, Refusal
from ragged_compile.ops.caches import write_columns, write_columns_in_place, write_slice
from ragged_compile.passes.graph.gradients import learned_values
from ragged_compile.passes.graph.nodes import (
    Builder,
    argument,
    arguments,
    is_random,
    is_tensor,
    mutates,
    operand,
    packet,
    replace,
    shape,
    source_line,
    value,
)
from ragged_compile.passes.lower.memory_order import is_dense, laid_out_as, memory_order
from ragged_compile.passes.rules import Op, is_a

_IN_PLACE: dict[Any, Any] = {
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_put.default: aten.index_put_.default,
    aten.slice_scatter.default: write_slice,
    write_columns: write_columns_in_place,
}
_IN_PLACE_OPERATORS = {"__iand__": "__and__", "__ior__": "__or__", "__ixor__": "__xor__"}


def _storage(node: fx.Node) -> int | None:
    return _compat.storage_id(value(node)) if is_tensor(node) else None


def _refuse(node: fx.Node, what: str) -> Refusal:
    return Refusal(Reason.UNSUPPORTED_GRAPH, f"{node.target} {what}", source_line(node))


def _functional(node: fx.Node) -> Any:
    """Returns the out-of-place form of the node's in-place op, or None if it has none."""
    declared = _compat.schema(node.target)
    written = [a.name for a in declared.arguments if a.alias_info and a.alias_info.is_write]
    if written != [declared.arguments[0].name] or len(declared.returns) != 1:
        raise _refuse(node, "writes to its arguments")
    namespace, name = declared.name.split("::")
    candidates = getattr(getattr(torch.ops, namespace), _IN_PLACE_OPERATORS.get(name, name[:-1]), None)
    signature = [(a.name, str(a.type)) for a in declared.arguments]
    for overload in candidates.overloads() if candidates else ():
        op = getattr(candidates, overload)
        if [(a.name, str(a.type)) for a in _compat.schema(op).arguments] == signature:
            return op
    return None


class _Versions:
    """The current contents of each tensor that is written to. A view is replayed on its base's latest version."""

    def __init__(self, build: Builder) -> None:
        self.build = build
        self.parent: dict[fx.Node, fx.Node] = {}
        self.latest: dict[fx.Node, fx.Node] = {}

    def base(self, node: fx.Node) -> fx.Node:
        while node in self.parent:
            node = self.parent[node]
        return node

    def read(self, node: fx.Node) -> fx.Node:
        """Returns a node that holds what `node` holds after the writes so far."""
        if self.base(node) not in self.latest:
            return node
        if node not in self.parent:
            return self.latest[node]
        return self.build.call(node.target, self.read(self.parent[node]), *node.args[1:], **node.kwargs)

    def write(self, target: fx.Node, contents: fx.Node) -> None:
        """Records that `target` holds `contents` from here on. A write to a view makes a new version of its base."""
        while target in self.parent:
            contents = self._write_through(target, contents)
            target = self.parent[target]
        is_alike = memory_order(value(target)) == memory_order(value(contents))  # A write keeps the target's layout.
        self.latest[target] = contents if is_alike else laid_out_as(value(target), contents, self.build)

    def _write_through(self, view: fx.Node, contents: fx.Node) -> fx.Node:
        """Returns the new contents of the view's parent, once `contents` are written to the view."""
        build, parent = self.build, self.parent[view]
        if view.target is aten.slice.Tensor and shape(view) == shape(parent):
            return contents
        if view.target is aten.slice.Tensor:
            return build.call(aten.slice_scatter.default, self.read(parent), contents, *view.args[1:])
        if view.target is aten.select.int:
            return build.call(aten.select_scatter.default, self.read(parent), contents, *view.args[1:])
        if view.target is aten.permute.default:
            order = [axis % value(view).ndim for axis in arguments(view)[1]]
            return build.call(aten.permute.default, contents, [order.index(axis) for axis in range(len(order))])
        if is_a(view, Op.KEEPS_ORDER) and build.can_compute(*shape(parent)):
            return build.reshape(contents, shape(parent))
        raise _refuse(view, "makes a view that is written to")


def _result(node: fx.Node, op: Any, build: Builder) -> fx.Node:
    """Builds the value that an in-place node would leave in its target, using its out-of-place form `op`."""
    target = operand(node)
    if op is None:
        raise _refuse(node, "has no out-of-place form")
    if op is not aten.copy.default:
        # The tracer leaves out an argument that has its default, and the out-of-place form may have no default for it.
        required = [x.name for x in _compat.schema(op).arguments[len(node.args) :] if not x.has_default_value()]
        named = {name: argument(node, name) for name in required} | dict(node.kwargs)
        return build.cast(build.call(op, *node.args, **named), value(target).dtype)
    source = operand(node, 1)
    if value(source).device != value(target).device or not build.can_compute(*shape(target)):
        return build.call(op, *node.args)
    source = build.call(aten.expand.default, source, build.sizes(shape(target)))
    return build.call(aten.clone.default, build.cast(source, value(target).dtype))


def _keeping_gradient(node: fx.Node, base: fx.Node, result: fx.Node, build: Builder) -> fx.Node:
    """Ties the `result` of a write that replaces all of `base` to the old contents, if a gradient flows through those.

    Autograd gives them zeros. Without the tie their weights would get no gradient, and an optimiser would skip those.
    """
    old = operand(node)
    replaces_all = packet(node) in (aten.copy_, aten.fill_, aten.zero_) and math.prod(shape(old)) == math.prod(
        shape(base)
    )
    if not (replaces_all and old in learned_values(build.graph)):
        return result
    always = build.call(aten.full.default, [], True, dtype=torch.bool, device=value(old).device)
    return build.call(aten.where.self, always, result, old)


def _cant_overlap(views: list[fx.Node]) -> bool:
    first = views[0]
    if first.target is aten.slice.Tensor:
        return len(views) == 1 and argument(first, "dim") == 0
    if any(view.target is not aten.select.int or view.args[1] != first.args[1] for view in views):
        return False
    return len(views) == 1 or all(isinstance(view.args[2], int) and view.args[2] >= 0 for view in views)


def _with_parts(whole: fx.Node) -> set[fx.Node]:
    """Returns an input and, if it is used only through views that can't overlap, those views and their own parts.

    An input that is used only as `kv[layer, 0]` and `kv[layer, 1]`, say, is as good as two inputs. Equal views are
    merged into one node.
    """
    equal = collections.defaultdict(list)
    for user in sorted(whole.users):
        equal[user.target, str(user.args[1:]), str(user.kwargs)].append(user)
    views = [first for first, *_ in equal.values()]
    if not (views and _cant_overlap(views)):
        return {whole}
    for first, *repeats in equal.values():
        for repeat in repeats:
            replace(repeat, first)
    return {whole}.union(*map(_with_parts, views))


def make_mutation_explicit(build: Builder, trains: bool) -> None:
    graph = build.graph
    written = {_storage(operand(node)) for node in graph.nodes if mutates(node) and is_tensor(node.args[0])}
    versions = _Versions(build)
    owners: dict[int | None, fx.Node] = {}
    # Parts of a written input count as separate inputs, and each call checks that they don't overlap. That isn't done
    # in training, where autograd would take a write to one part for a write to all.
    wholes = [] if trains else [node for node in graph.find_nodes(op="placeholder") if _storage(node) in written]
    inputs = {part for whole in wholes for part in _with_parts(whole)}
    for node in list(graph.nodes):
        build.before(node)
        if mutates(node):
            op, target = _functional(node), operand(node)
            if torch.Tag.inplace_view in node.target.tags:
                raise _refuse(node, "changes a tensor's shape in place")
            if is_random(node) and not is_dense(value(target)):  # Its out-of-place form would draw other numbers.
                raise _refuse(node, "draws random numbers into a part of a tensor")
        elif is_tensor(node) and _storage(node) in written:
            if owners.setdefault(_storage(node), node) is not node and node not in inputs:
                if not (node.args and is_tensor(node.args[0]) and _storage(operand(node)) == _storage(node)):
                    raise _refuse(node, "shares memory with a tensor that is written to")
                versions.parent[node] = operand(node)
                continue  # The view is replayed wherever it is read.
        elif node.op == "output":
            for base in [base for base in versions.latest if base.op != "call_function" or base in inputs]:
                versions.latest[base] = build.call(aten.copy_.default, base, versions.latest[base])
        if versions.latest:
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), versions.read)
        if mutates(node):
            result = _result(node, op, build)
            versions.write(target, _keeping_gradient(node, versions.base(target), result, build) if trains else result)
            replace(node, target)


def write_caches_in_place(graph: fx.Graph) -> None:
    """Turns an out-of-place update and its final `copy_` back into one in-place write.

    This is done only where nothing else reads the input's old contents. If the call is run again, so is the write, and
    so one that accumulates is left alone.
    """
    for write in list(graph.find_nodes(op="call_function", target=aten.copy_.default)):
        cache, new = operand(write), operand(write, 1)
        if new is cache:  # A decode step has already written it.
            replace(write, cache)
        elif new.target in _IN_PLACE and new.args[0] is cache and set(cache.users) == {new, write} and not _adds(new):
            with graph.inserting_before(new):
                in_place = graph.call_function(_IN_PLACE[new.target], new.args, new.kwargs)
            in_place.meta = new.meta
            replace(write, new)
            replace(new, in_place)


def _adds(node: fx.Node) -> bool:
    return bool(argument(node, "accumulate"))


def final_writes(graph: fx.Graph) -> dict[Any, Any]:
    """Maps each input that is written to, or part of one, to the value that it ends up holding."""
    return {node.args[0]: node.args[1] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}


def whole_of(part: fx.Node) -> fx.Node:
    """Returns the tensor that `part` is selected or sliced from, or `part` itself if it is no such view."""
    return whole_of(operand(part)) if part.target in (aten.select.int, aten.slice.Tensor) else part


def written_inputs(graph: fx.Graph) -> list[int]:
    """Returns the positions of the inputs that the graph writes to."""
    written = set(map(whole_of, final_writes(graph)))
    return [position for position, node in enumerate(graph.find_nodes(op="placeholder")) if node in written]
