"""Finds the outputs that a later call may read without this call's masks. Their padding positions must stay exact."""

from torch import fx

from ragged_compile._compat import aten
from ragged_compile.passes.axes.shifts import Shift
from ragged_compile.passes.graph.nodes import ancestors, is_tensor, operand, packet
from ragged_compile.passes.needs.analysis import Analysis
from ragged_compile.passes.rules import Op, is_a


def _moves(node: fx.Node) -> bool:
    return is_a(node, Op.MOVES)


def _is_filled_later(node: fx.Node, analysis: Analysis, attended: set[fx.Node]) -> bool:
    """Returns whether `node` is a cache that is written after attention has read it.

    The masks then describe its slots as they were before the write.
    """
    tokens, joins = analysis.axes.tokens, ancestors([node], lambda part: part not in attended)
    caches = (operand(part) for part in joins if is_a(part, Op.JOIN) and is_tensor(part.args[0]))
    return any(
        cache not in analysis.computed and tokens.get(cache, (None,))[0] is tokens[node].space for cache in caches
    )


def _holds_other_caches(copied: set[fx.Node], analysis: Analysis) -> bool:
    """Returns whether only a part of an input was replaced.

    After `kv[layer] = new`, the masks say nothing about the other layers.
    """
    writes = (part for part in copied if is_a(part, Op.OVERWRITES))
    wholes = (operand(write) for write in writes if write not in analysis.axes.shifts)
    return any(whole in analysis.data and whole not in analysis.computed for whole in wholes)


def _compares_tokens(node: fx.Node, analysis: Analysis) -> bool:
    """Returns whether `node` is a mixer with masks, or a product of activations whose scores will be masked."""
    if mixer := analysis.mixers.get(node):
        return mixer.has_masks
    return is_a(node, Op.PAIRWISE) and len(analysis.computed.intersection(node.all_input_nodes)) > 1


def _is_history(copied: set[fx.Node], analysis: Analysis) -> bool:
    """Returns whether the output keeps the last columns of a value whose neighbouring tokens may be read together.

    Such a value goes on to a convolution, a pool, or any other op that isn't known to be per-token.
    """
    axes = analysis.axes
    if not any(part in axes.windows or set(axes.shifts.get(part, {}).values()) - {Shift()} for part in copied):
        return False
    pending = list(analysis.computed.intersection(copied.union(*(part.all_input_nodes for part in copied))))
    reached, shifted = set(pending), axes.windows - copied
    while pending:
        node = pending.pop()
        for user in node.users:
            if not is_tensor(user) or packet(user) in (aten.copy_, aten.index) or _compares_tokens(user, analysis):
                continue
            if not _moves(user) and (node in shifted or user not in axes.links):
                return True
            if user not in reached and (_moves(user) or axes.is_per_token(user)):
                reached.add(user)
                pending.append(user)
                shifted |= {user} if node in shifted else set()
    return False


def is_read_unmasked_later(node: fx.Node, analysis: Analysis, attended: set[fx.Node]) -> bool:
    """Returns whether a later call may read the padding positions of the output `node`.

    `attended` holds the mixers' keys and values, and all that those depend on.
    """
    copied = ancestors([node], _moves)
    return (
        _is_history(copied, analysis)
        or _holds_other_caches(copied, analysis)
        or _is_filled_later(node, analysis, attended)
    )
