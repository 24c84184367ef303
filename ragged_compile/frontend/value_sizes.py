"""Tells a graph in which attention's sizes come from a tensor's values, as after `x[:, : lengths.max()]`.

Such an attention can't pack. After a graph break at the `.item()`, its sizes are ordinary ones.
"""

import re

from torch import Tensor, fx

from ragged_compile import _compat

_GUARD_IN_ATTENTION = re.compile("data-dependent.*(multi_head_attention|scaled_dot_product)", re.DOTALL)


def _may_be_masked_attention(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", node.target)
    if name == "scaled_dot_product_attention":
        return any([*node.args[3:4], node.kwargs.get("attn_mask")])
    return node.op != "placeholder" and name in ("softmax", "multi_head_attention_forward")


def sizes_attention_by_values(module: fx.GraphModule) -> bool:
    examples = [node.meta.get("example_value") for node in module.graph.nodes if _may_be_masked_attention(node)]
    results = (x for x in _compat.tree_leaves(examples) if isinstance(x, Tensor) and x.ndim > 2)
    return any(map(_compat.is_sized_by_values, results)) or bool(
        _GUARD_IN_ATTENTION.search(_compat.break_message(module))
    )
