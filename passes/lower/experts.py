"""Makes a mixture of experts per-token, by cancelling its sort against its unsort.

    ids_s, p = sort(ids); y = grouped_mm(x[p // k], W, cumsum(histc(ids_s))); out = y[argsort(p)]
    ->   out = expert_matmul(x.repeat_interleave(k), W, ids)

Between the sort and the unsort, every value is some per-row value in sorted order, and per-row ops commute
with that order. If anything else reads one, as a capacity limit does, the graph is left alone.

The form that copies an expert's weights for each token, `bmm(x[:, None], W[ids])`, becomes the same op.
"""

import operator
from typing import Any

import torch
from torch import fx

from ragged_compile import _compat
from ragged_compile._compat import aten
from ragged_compile.ops.experts import expert_matmul
from ragged_compile.ops.layout import Place
from ragged_compile.passes import rules
from ragged_compile.passes.graph.nodes import (
    Builder,
    argument,
    arguments,
    operand,
    outputs,
    packet,
    redirect,
    remove_dead_nodes,
    shape,
    value,
)

# These names are of ops that mean `grouped_mm(rows, weights, offs)`. Integrations add their own.
GROUPED_MATMULS: set[str] = {_compat.GROUPED_MM}


def _uncast(node: Any) -> Any:
    """Looks back through the casts that keep every id and count, which those to a narrow type may not."""
    while isinstance(node, fx.Node) and packet(node) is aten.to and value(node).itemsize >= 4:
        node = operand(node)
    return node


def _sole_index(node: fx.Node) -> Any:
    """Returns the index of a node that indexes along axis 0 alone, and None for any other node."""
    if node.target is aten.index_select.default and argument(node, "dim") == 0:
        return argument(node, "index")
    indices = argument(node, "indices") if node.target in (aten.index.Tensor, aten.index_put.default) else []
    return indices[0] if len(indices) == 1 else None


def _written(node: fx.Node) -> fx.Node:
    return argument(node, "source") or argument(node, "values")


class _Routing:
    """One sort of expert ids. It maps each value that is in sorted order to its twin: the same rows, unsorted."""

    def __init__(self, build: Builder, sort: fx.Node) -> None:
        self.build, self.ids = build, operand(sort)
        results = {user.args[1]: user for user in sort.users if user.target is operator.getitem}
        self.order = sort if packet(sort) is aten.argsort else results.get(1)
        self.unsorted: dict[fx.Node, fx.Node] = {results[0]: self.ids} if 0 in results else {}
        self.restored: dict[fx.Node, fx.Node] = {}

    def _is_inverse(self, node: Any) -> bool:
        """Returns whether `node` is the inverse of the sort's permutation."""
        if not isinstance(node, fx.Node) or not node.args:
            return False
        if node.target is operator.getitem and node.args[1] == 1:
            node = operand(node)
        if packet(node) in (aten.argsort, aten.sort):
            return node.args[0] is self.order and not argument(node, "descending")
        if node.target is aten.scatter.src and argument(node, "index") is self.order:
            return argument(node, "src").target is aten.arange.default
        return self._scatters_back(node) and _written(node).target is aten.arange.default

    def _scatters_back(self, node: fx.Node) -> bool:
        """Returns whether `node` undoes the sort by a write, as in `empty[order] = rows`."""
        if node.target is aten.index_copy.default:
            writes = argument(node, "dim") == 0 and argument(node, "index") is self.order
        else:
            writes = node.target is aten.index_put.default and _sole_index(node) is self.order
        return writes and not argument(node, "accumulate") and shape(node) == shape(_written(node))

    def _are_offsets(self, node: Any, experts: Any) -> bool:
        """Returns whether `node` is the cumulative count of the ids 0, 1, ... `experts` - 1."""
        node = _uncast(node)
        if not isinstance(node, fx.Node) or packet(node) is not aten.cumsum:
            return False
        counts = _uncast(operand(node))
        if packet(counts) is not aten.histc:
            return False
        counted = _uncast(operand(counts))
        bins = [argument(counts, name) for name in ("bins", "min", "max")]
        return self.unsorted.get(counted, counted) is self.ids and bins == [experts, 0, experts - 1]

    def _gathered(self, node: fx.Node) -> fx.Node | None:
        """Returns the twin of `x[order]` or `x[order // k]`, which is `x` with each row repeated k times, or None."""
        index, source = _sole_index(node), operand(node)
        if index is None or node.target is aten.index_put.default or source in self.unsorted:
            return None
        floors = packet(index) is aten.floor_divide or index.kwargs.get("rounding_mode") == "floor"
        copies = index.args[1] if floors and index.args[0] is self.order else 1 if index is self.order else None
        if not isinstance(copies, int) or shape(source)[0] * copies != shape(node)[0]:
            return None
        return self.build.repeat_each(source, 0, copies)

    def _twin(self, node: fx.Node) -> fx.Node | None:
        """Adds nodes that compute the rows of `node` in unsorted order.

        Returns the last, or None if it can't be done.
        """
        if isinstance(node.target, _compat.OpOverload) and node.target.name() in GROUPED_MATMULS:
            rows, weights, offsets = arguments(node)[0], operand(node, 1), argument(node, "offs")
            plain = len(node.all_input_nodes) == 3 and value(node).dtype == value(rows).dtype
            fits = plain and rows in self.unsorted and len(shape(weights)) == 3
            if fits and self._are_offsets(offsets, shape(weights)[0]):
                return self.build.call(expert_matmul, self.unsorted[rows], weights, self.ids)
            return None
        if node.args and isinstance(node.args[0], fx.Node) and (gathered := self._gathered(node)):
            return gathered
        links = rules.links_of(node)
        if not links or self.unsorted.keys().isdisjoint(links) or shape(node)[:1] != shape(self.ids):
            return None
        for source, link in links.items():
            place = link.to_operand(Place(0), shape(node)[0])
            if place != (Place(0) if source in self.unsorted else rules.BROADCAST):
                return None
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: self.unsorted.get(source, source))
        return self.build.call(node.target, *args, **kwargs)

    def cancel(self) -> None:
        """Builds the twins, and makes the readers of each value that undoes the sort read a twin instead."""
        for node in list(self.build.graph.nodes):
            if node.op != "call_function" or self.order is None or not node > self.order:
                continue
            self.build.before(node)
            gathers_sorted = packet(node) in (aten.index, aten.index_select) and node.args[0] in self.unsorted
            if self._scatters_back(node) and _written(node) in self.unsorted:
                self.restored[node] = self.unsorted[_written(node)]
            elif gathers_sorted and self._is_inverse(_sole_index(node)):
                self.restored[node] = self.unsorted[operand(node)]
            elif twin := self._twin(node):
                self.unsorted[node] = twin
        for node, twin in self.restored.items():
            if node not in outputs(self.build.graph):
                redirect(node, twin)


def _picked_weights(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """Returns `W` and `ids` if the node is `W[ids]`, where `W` is a stack of matrices and `ids` a row of integers."""
    ids = _sole_index(node) if packet(node) in (aten.index, aten.index_select) else None
    if ids is None or len(shape(ids)) != 1 or value(ids).dtype not in (torch.int32, torch.int64):
        return None
    return (operand(node), ids) if operand(node).meta.get("is_state") and len(shape(operand(node))) == 3 else None


def _grouped_product(node: fx.Node, build: Builder) -> fx.Node | None:
    """Rewrites `bmm(x[:, None], W[ids])` and `bmm(W[ids], x[..., None])` as `expert_matmul`."""
    for side in 0, 1:  # This is the position of the weights among the operands.
        rows, matrices = operand(node, 1 - side), operand(node, side)
        picked = _picked_weights(operand(matrices) if matrices.target is aten.to.dtype else matrices)
        is_one_row = shape(rows)[2 - side] == 1
        if picked and is_one_row and value(node).is_floating_point() and build.can_compute(*shape(node)):
            weights, ids = build.cast(picked[0], value(node).dtype), picked[1]
            weights = weights if side else build.call(aten.permute.default, weights, [0, 2, 1])
            # Indexing a range keeps the meaning of a negative id, and the error for one that is too large.
            numbers = build.call(aten.arange.default, shape(weights)[0], device=value(ids).device)
            flat = build.reshape(rows, (shape(rows)[0], shape(weights)[1]))
            product = build.call(expert_matmul, flat, weights, build.call(aten.index.Tensor, numbers, [ids]))
            return build.reshape(product, shape(node))
    return None


def unsort_experts(build: Builder) -> None:
    for node in list(build.graph.nodes):
        if node.target is aten.bmm.default and (grouped := _grouped_product(node, build.before(node))):
            redirect(node, grouped)
        sorts = packet(node) in (aten.sort, aten.argsort) and not argument(node, "descending")
        if sorts and len(shape(node)) == 1 and not value(operand(node)).is_floating_point():
            _Routing(build, node).cancel()
    remove_dead_nodes(build.graph)
