"""Puts our forms of dropout in place of torch's, in Dynamo's graph itself, so that its padded run uses them too.

y = F.dropout(x, p)   ->   y = ragged.drop(x, randint([B, S, 1]), randint([D]), p)      once it is lowered
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from ragged_compile import _compat
from ragged_compile.ops import dropout


class _Replacement(NamedTuple):
    """Our form of a torch function that applies dropout, and how to tell whether a call drops anything."""

    ours: Callable[..., Any]
    # These arguments turn dropout off when zero or False. Each is listed with its position and its default.
    settings: dict[str, tuple[int, Any]]


_FORMS = {
    F.dropout: _Replacement(dropout.dropout, {"p": (1, 0.5), "training": (2, True)}),
    torch.dropout: _Replacement(dropout.torch_dropout, {"p": (1, None), "train": (2, None)}),
    F.scaled_dot_product_attention: _Replacement(dropout.scaled_dot_product_attention, {"dropout_p": (4, 0)}),
    F.multi_head_attention_forward: _Replacement(
        dropout.multi_head_attention_forward, {"dropout_p": (10, None), "training": (13, True)}
    ),
}


def _drops(node: fx.Node, form: _Replacement) -> bool:
    return all(
        node.args[at] if at < len(node.args) else node.kwargs.get(name, default)
        for name, (at, default) in form.settings.items()
    )


def use_positional_dropout(module: fx.GraphModule) -> None:
    """Replaces each call that drops something with our form of it.

    A transform such as `vmap` has its own rules for random ops, so the calls inside one are left alone.
    """
    parts = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
    found = [(part, node) for part in parts for node in part.graph.nodes if node.op == "call_function"]
    depth, changed = 0, set()
    for part, node in found:
        depth += _compat.starts_transform(node.target) - _compat.ends_transform(node.target)
        if not depth and (form := _FORMS.get(node.target)) and _drops(node, form):
            node.target = form.ours
            changed.add(part)
    for part in changed:
        part.recompile()
