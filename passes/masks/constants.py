"""Evaluates the constant parts of a mask at compile time, by running its ops on tiny tensors."""

from typing import Any

import torch
from torch import Tensor, fx

from ragged_compile._compat import aten
from ragged_compile.passes import rules
from ragged_compile.passes.graph.nodes import ancestors, arguments, is_tensor, packet, value

_MOST_CONDITIONS = 4


def constant_of(item: Any) -> Any:
    """Returns the one value that a constant node holds, or None. Anything but a node is returned as it is."""
    cases = cases_of(item) if isinstance(item, fx.Node) else None
    if cases is None:
        return None if isinstance(item, fx.Node) else item
    return cases[1].flatten()[0].item() if cases[0] is None else None


def cases_of(node: fx.Node, depth: int = 12) -> tuple[fx.Node | None, Tensor] | None:
    """Evaluates a node that is a function of at most one boolean node.

    Returns that boolean node, and the values for false and for true. For a constant, None takes the boolean node's
    place. For any other kind of node, the whole result is None.
    """
    if not is_tensor(node):
        return None
    if node.target is aten.full.default and not node.all_input_nodes:
        return None, torch.full([2] * bool(node.args[0]), arguments(node)[1], dtype=value(node).dtype, device="cpu")
    if depth and rules.rule_of(node) is rules.pointwise and packet(node) is not aten.expand:
        known: dict[fx.Node, Any] = {source: cases_of(source, depth - 1) for source in node.all_input_nodes}
        if all(known.values()) and len(conditions := {cases[0] for cases in known.values()} - {None}) <= 1:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: known[source][1])
            return next(iter(conditions), None), node.target(*args, **kwargs)  # type: ignore[operator]
    if value(node).dtype == torch.bool and value(node).ndim == 4:
        return node, torch.tensor([False, True], device="cpu")
    return None


def truth_table(node: fx.Node) -> tuple[dict[fx.Node, Tensor], Tensor] | None:
    """Evaluates arithmetic on several boolean nodes, such as a sum of masks, for every combination of their values.

    Returns each boolean node's column of the truth table, and the column of `node`. Returns None if the node is not of
    that kind.
    """

    def is_arithmetic(part: fx.Node) -> bool:
        computes = rules.rule_of(part) is rules.pointwise and packet(part) is not aten.expand
        return computes and (part is node or value(part).dtype != torch.bool)

    steps = ancestors([node], is_arithmetic)
    leaves = {source: cases_of(source) for step in steps for source in step.all_input_nodes if source not in steps}
    conditions = sorted({cases[0] for cases in leaves.values() if cases and cases[0]})
    if not (all(leaves.values()) and 1 < len(conditions) <= _MOST_CONDITIONS) or set(conditions) == set(node.args):
        return None
    case = torch.arange(2 ** len(conditions), device="cpu")
    columns = {condition: (case >> bit & 1).bool() for bit, condition in enumerate(conditions)}
    known = {}
    for leaf, cases in leaves.items():
        assert cases
        known[leaf] = cases[1][columns[cases[0]].long()] if cases[0] else cases[1][:1] if cases[1].ndim else cases[1]
    for step in sorted(steps):
        args, kwargs = fx.map_arg((step.args, step.kwargs), known.__getitem__)
        known[step] = step.target(*args, **kwargs)  # type: ignore[operator]
    return columns, known[node]
