"""Handles the calls of a library's own code in a packed graph, such as FSDP2's hooks and tensor-parallel layers."""

from torch import fx

from ragged_compile.core.remarks import Reason, Refusal
from ragged_compile.ops.eager_calls import eagerly
from ragged_compile.passes.graph.nodes import ancestors


def keep_eager_calls(packed: fx.Graph, lowered: fx.GraphModule) -> None:
    """Takes those calls out of the pieces, and refuses the graph if one was lost or could run twice.

    A rank that runs padded makes every call, so a rank that packs must too.
    """
    calls = packed.find_nodes(op="call_function", target=eagerly)
    if [node.args[1] for node in calls] != lowered.meta["eager_calls"]:
        detail = "a sharded module's result isn't used, so its communication would be lost"
        raise Refusal(Reason.UNSUPPORTED_GRAPH, detail)
    if not ancestors(node for node in packed.nodes if "selector" in node.meta).isdisjoint(calls):
        raise Refusal(Reason.UNSUPPORTED_GRAPH, "a mask depends on a sharded module")  # Select may run twice.
    for node in calls:
        node.meta.pop("row_set", None)
