"""Splits a packed graph at select, run, pack and unpack, into pieces that vary only in their token count.

    eager -> select -> eager (plan, pack) -> piece -> run -> piece -> ... -> eager (unpack, heads, writes)

Padded work moves before the first piece or after the last wherever it can, so that the pieces between
mixers are whole layers, and equal layers give equal pieces.
"""

import itertools
import operator
from typing import Any

from torch import fx
from torch.fx.passes.split_module import split_module

from ragged_compile import _compat
from ragged_compile.core.remarks import Reason, Refusal
from ragged_compile.ops import unpack
from ragged_compile.ops.eager_calls import eagerly
from ragged_compile.ops.offloaded import fetch_weight
from ragged_compile.passes.graph.nodes import ancestors, checkpoint_of, descendants, is_random, operand, source_line
from ragged_compile.passes.native.carve import Carver
from ragged_compile.program import Kind

# The nodes of one part have these in common: their kind, row set and checkpoint, and whether they are native.
_Group = tuple[Kind, int | None, int | None, bool]


def _is_packed(node: fx.Node) -> bool:
    return "row_set" in node.meta


def _draws(node: fx.Node) -> bool:
    """Returns whether the node is one of the model's random ops.

    As long as those keep their order, they draw the same numbers as in the padded graph.
    """
    return "origin" in node.meta and is_random(node)


def _weight_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Returns the work on weights alone that only pieces use, such as autocast's casts. It stays with its layer."""
    candidates: set[fx.Node] = set()
    for node in graph.nodes:
        sources = node.all_input_nodes
        on_weights = sources and all(source.meta.get("is_state") or source in candidates for source in sources)
        is_known = node.meta.get("has_rule") or node.target is fetch_weight
        if on_weights and is_known and all(n.meta.get("spec") for n in (node, *sources)):
            candidates.add(node)
    for node in reversed(graph.nodes):
        if not all(_is_packed(user) or user in candidates for user in node.users):
            candidates.discard(node)
    return candidates


def _join(weight: fx.Node, user: fx.Node) -> None:
    """Puts a node that works on weights into the same piece as its user."""
    weight.meta |= {key: user.meta[key] for key in ("row_set", "tiny", "custom") if key in user.meta}


def _schedule(graph: fx.Graph) -> list[fx.Node]:
    """Orders the nodes: select with its inputs, the padded work that pieces read, the pieces and mixers, and the rest.

    The graph is pure up to its final writes, so any order that respects data flow is right.
    """
    nodes = [node for node in graph.nodes if node.op in ("call_function", "get_attr")]
    weights = _weight_nodes(graph)
    # A sharded weight exists only between two of those calls, so the model's order is kept.
    if graph.find_nodes(op="call_function", target=eagerly):
        for node in sorted(weights, reverse=True):
            _join(node, min(node.users))
        return nodes
    wanted = ancestors(node for node in nodes if _kind(node) in (Kind.PIECE, Kind.RUN) or _draws(node))
    late = descendants(graph, _is_packed)
    selecting = ancestors(node for node in nodes if "selector" in node.meta)
    order = dict.fromkeys(node for node in nodes if node in selecting)
    order |= dict.fromkeys(node for node in nodes if node in wanted and node not in late and node not in weights)
    for node in _by_turns([node for node in nodes if node in wanted and node in late]):
        own = ancestors(node.all_input_nodes, lambda source: source in weights and source not in order)
        for weight in sorted(own):
            _join(weight, node)
            order[weight] = None
        order[node] = None
    return list(order | dict.fromkeys(nodes))


def _by_turns(nodes: list[fx.Node]) -> list[fx.Node]:
    """Reorders the nodes between two mixers so that each row set's nodes are adjacent.

    Otherwise a cache write in their midst would split one piece into two.
    """
    turns: dict[fx.Node, int] = {}
    groups: dict[int, Any] = {}  # It has the kind of work that each turn does.
    floor = 0
    for node in nodes:
        group = _group_of(node)
        turn = max([floor, *(turns.get(source, 0) for source in node.all_input_nodes)])
        if "run" in node.meta:
            turn = floor = max(groups, default=-1) + 1
        while groups.setdefault(turn, group) != group:
            turn += 1
        turns[node] = turn
    return sorted(nodes, key=turns.__getitem__)


def _kind(node: fx.Node) -> Kind:
    if "run" in (operand(node) if node.target is operator.getitem else node).meta:
        return Kind.RUN
    if "selector" in node.meta:
        return Kind.SELECT
    return Kind.PIECE if _is_packed(node) else Kind.EAGER


def _group_of(node: fx.Node) -> _Group:
    row_set = node.meta.get("row_set", node.meta.get("narrows_to"))
    return _kind(node), row_set, checkpoint_of(node), node.meta.get("is_native", False)


def _carved(order: list[fx.Node]) -> list[fx.Node]:
    """Reorders each piece's nodes into runs for the C++ kernels and runs for torch."""
    carver, calls = Carver(), [node for node in order if node.op != "get_attr"]
    runs = [list(run) for _, run in itertools.groupby(calls, _group_of)]
    carved = [node for run in runs for node in (carver.carve(run) if _kind(run[0]) is Kind.PIECE else run)]
    return [node for node in order if node.op == "get_attr"] + carved


def split(module: fx.GraphModule, goes_native: bool = False) -> fx.GraphModule:
    """Returns the graph with a submodule for each part. Each has `kind`, `checkpoint` and `is_native` in its `meta`.

    With `goes_native`, each piece is divided further, into what the C++ kernels can run and the rest.
    """
    graph = module.graph
    order = _carved(_schedule(graph)) if goes_native else _schedule(graph)
    if (draws := [node.meta["origin"] for node in order if _draws(node)]) != sorted(draws):
        raise Refusal(Reason.UNSUPPORTED_GRAPH, "packing would reorder the model's random ops", source_line(draws[0]))
    kinds: list[_Group] = []
    parts: dict[fx.Node, int] = {}
    previous = None
    for node in order:
        graph.output_node().prepend(node)
        if node.op == "get_attr":
            continue
        current = _group_of(node)
        # An unpack starts a part, so that the previous one's packed input is freed.
        if current != previous or "run" in node.meta or node.target is unpack.unpack:
            kinds.append(current)
        parts[node], previous = len(kinds) - 1, current
        node.meta["part"] = parts[node], current[0]
    with _compat.without_code():
        result = split_module(module, module, parts.__getitem__, keep_original_order=True)
    for index, (kind, _, checkpoint, is_native) in enumerate(kinds):
        part = result.get_submodule(f"submod_{index}")
        assert isinstance(part, fx.GraphModule)
        part.meta.update(kind=kind, checkpoint=checkpoint, is_native=is_native)
    return result
