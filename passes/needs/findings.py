"""Records, as plain data for reports, whether each mixer is packed, and why a mixer or a linear layer isn't."""

import dataclasses

from ragged_compile import _compat
from ragged_compile._compat import aten
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.ops.row_expressions import NONE
from ragged_compile.passes.graph.nodes import ancestors, module_path, operand, packet, shape, source_line
from ragged_compile.passes.needs.propagate import Needs
from ragged_compile.passes.rules import Op, is_a

LINEAR_LAYER = "linear layer"  # This is the kind of every finding that isn't a mixer.


@dataclasses.dataclass(frozen=True)
class Finding:
    """The verdict on one mixer or linear layer."""

    name: str  # This is the node's name.
    kind: str
    mask: str
    module: str
    source: str
    remark: Remark | None  # It says why the node stays padded, and is None if the node is packed.
    wasteful: bool  # Whether it stays padded though only some of its rows are needed.


def findings_of(needs: Needs) -> tuple[Finding, ...]:
    """Returns a finding for each mixer whose output is read, and for each linear layer that couldn't be packed."""
    analysis, findings = needs.analysis, []
    for node in analysis.module.graph.nodes:
        if (mixer := analysis.mixers.get(node)) and node is mixer.output and needs.of[node] != NONE:
            what, remark = (mixer.kind, mixer.describe()), None if node in needs.packed else needs.why_padded(node)
        elif node in needs.refused:
            what, remark = (LINEAR_LAYER, ""), needs.refused[node]
        else:
            continue
        findings.append(Finding(node.name, *what, module_path(node), source_line(node), remark, node in needs.refused))
    return tuple(findings)


def shared_scale(needs: Needs) -> Remark | None:
    """Returns a remark if a quantisation scale is taken over the whole batch, and so reads the pad rows.

    A user who quantised for speed wouldn't expect that to stop the packing.
    """
    graph, tokens = needs.analysis.module.graph, needs.axes.tokens
    products = graph.find_nodes(op="call_function", target=_compat.INT_MM)
    for node in sorted(ancestors(map(operand, products), lambda node: not is_a(node, Op.MATMUL | Op.LAYER))):
        is_over_all = packet(node) in (aten.amin, aten.amax) and set(shape(node)) <= {1} and operand(node) in tokens
        if is_over_all and (space := tokens[operand(node)].space).sequences * space.columns != 1:
            detail = "a quantisation scale is taken over the whole batch, so it reads the pad rows"
            return Remark(Reason.SHARED_SCALE, detail, source_line(node))
    return None
