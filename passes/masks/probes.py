"""Tells the keys that a mask hides by position from those that input values hide. Only the latter are padding.

    keep = given.clone(); keep[:, 1] = False      probes: the same steps on zeros, and on ones, in place of `given`

A *probe* is a copy of the mask's computation on made-up inputs. A key that is hidden in every probe is hidden whatever
the input holds.
"""

from torch import fx

from ragged_compile._compat import OpOverload, aten, tree_leaves
from ragged_compile.passes import rules
from ragged_compile.passes.graph.nodes import (
    Builder,
    ancestors,
    argument,
    descendants,
    has_effects,
    is_random,
    is_tensor,
    operand,
    packet,
    shape,
    value,
)
from ragged_compile.passes.masks.constants import constant_of
from ragged_compile.passes.rules import Op, is_a


def _vary_together(first: fx.Node, second: fx.Node) -> bool:
    axes = range(-min(len(shape(first)), len(shape(second))), 0)
    return any(rules.varies_along(first, dim) and rules.varies_along(second, dim) for dim in axes)


def _mixes_in_positions(node: fx.Node, data: set[fx.Node]) -> bool:
    """Returns whether the op may set some elements by their position alone, whatever the input holds.

    `arange(S) < lengths[:, None]` doesn't, as each of its elements depends on the input.
    """
    tensors = [source for source in node.all_input_nodes if is_tensor(source)]
    given, fixed = [x for x in tensors if x in data], [x for x in tensors if x not in data]
    if packet(node) in (aten.pad, aten.tril, aten.triu):
        return True
    if rules.rule_of(node) is rules.pointwise:
        return any(_vary_together(x, other) for x in given for other in fixed if constant_of(other) is None)
    reads_only = packet(node) in (aten.index, aten.index_select, aten.gather) and operand(node) in data
    return bool(fixed) and not reads_only


def _can_probe(node: fx.Node, data: set[fx.Node]) -> bool:
    """Returns whether the op can safely be repeated on made-up inputs.

    Made-up values might raise where they serve as indices or as integer divisors.
    """
    if not is_tensor(node) or has_effects(node) or is_random(node) or is_a(node, Op.MATMUL | Op.LAYER):
        return False
    given = [source for source in node.all_input_nodes if source in data]
    if is_a(node, Op.DIVIDES):
        return value(node).is_floating_point() or node.args[1] not in given
    indices = [argument(node, name) for name in ("index", "indices") if isinstance(node.target, OpOverload)]
    return all(map(is_tensor, given)) and not any(index in given for index in tree_leaves(indices))


def probes_of(term: fx.Node, from_inputs: set[fx.Node], build: Builder) -> tuple[fx.Node, ...]:
    """Builds two copies of `term`: one computed from zeros in place of the input values, and one from ones.

    Returns no copies if every element of the term depends on input values.
    """
    within = ancestors([term])
    data = descendants(build.graph, from_inputs.__contains__) & within
    mixed: dict[fx.Node, None] = {}
    for node in sorted(data):
        follows = not mixed.keys().isdisjoint(node.all_input_nodes)
        if node.op == "call_function" and _can_probe(node, data) and (follows or _mixes_in_positions(node, data)):
            mixed[node] = None
    steps = sorted(ancestors([term], mixed.__contains__))
    leaves = {source for node in steps for source in node.all_input_nodes if source in data and source not in mixed}
    if not steps or not build.can_compute(*(size for leaf in leaves for size in shape(leaf))):
        return ()

    def probe(fill: int) -> fx.Node:
        copies = {}
        for leaf in sorted(leaves):
            like = value(leaf)
            one = build.call(aten.full.default, [], fill, dtype=like.dtype, device=like.device)
            copies[leaf] = build.call(aten.expand.default, one, build.sizes(shape(leaf)))
        for node in steps:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: copies.get(source, source))
            copies[node] = build.call(node.target, *args, **kwargs)
        return copies[term]

    return probe(0), probe(1)
