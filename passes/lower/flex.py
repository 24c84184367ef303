"""Spells out FlexAttention as the uncompiled model computes it: its functions are applied to every pair.

    flex_attention(q, k, v, block_mask)   ->   sdpa(q, k, v, mask_mod(sequence, head, query, key))

The mask reader then takes `mask_mod` apart like any other mask. As in eager, the block mask's lists of blocks are
ignored. They do matter where the model compiles FlexAttention itself, and in that case `frontend/substitutes.py` has
already written them into `mask_mod`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ragged_compile import _compat
from ragged_compile.core.autocast import autocast_state
from ragged_compile.passes.graph.nodes import arguments, example_of


def is_flex_attention(target: Any) -> bool:
    return isinstance(target, _compat.HigherOrderOperator) and target.name() == "flex_attention"


def _positions(query: Tensor, key: Tensor) -> list[Tensor]:
    return [torch.arange(size, device=query.device) for size in (*query.shape[:3], key.shape[2])]


def _on_all_pairs(
    function: Any, takes_scores: bool, examples: list[Any], mode: _compat.FakeTensorMode
) -> fx.GraphModule:
    """Traces a `score_mod` or `mask_mod` into a graph that applies it to every (sequence, head, query, key).

    The graph takes the scores if `takes_scores`, then the four vectors of positions, and then the tensors that the
    function captured.
    """
    captured = len(examples) - takes_scores - 4
    for axis in reversed(range(4)):
        positions = [0 if each == axis else None for each in range(4)]
        function = torch.vmap(function, (*[0] * takes_scores, *positions, *[None] * captured))

    def run(*given: Any) -> Tensor:
        with _compat.indexing_under_vmap():
            return function(*given)

    with autocast_state({}):
        return _compat.trace_below_transforms(run, examples, mode)


def spelled_out(node: fx.Node, mode: _compat.FakeTensorMode) -> Callable[..., Any]:
    """Returns a function of plain ops that replaces this FlexAttention node, and takes the same arguments."""
    module, given = node.graph.owning_module, fx.map_arg(arguments(node), example_of)
    score_mod, mask_mod = (getattr(module, held.target) for held in (arguments(node)[3], arguments(node)[4][-1]))
    wide = torch.promote_types(given[0].dtype, torch.float32)
    with mode:
        query, key = (torch.empty(x.shape, device=x.device) for x in given[:2])
        counts, scores = _positions(query, key), query.new_empty(*query.shape[:3], key.shape[2], dtype=wide)
    shown = _on_all_pairs(mask_mod.forward, False, [*counts, *given[8]], mode)
    is_plain = _compat.tree_leaves(score_mod.graph.output_node().args) == [next(iter(score_mod.graph.nodes))]
    modified = None if is_plain else _on_all_pairs(score_mod.forward, True, [scores, *counts, *given[7]], mode)

    def attend(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, ...]:
        scale, score_tensors, mask_tensors = float(others[2]), others[4], others[5]
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).expand(q.shape[0], -1, -1, -1) for x in (k, v))
        positions = _positions(q, k)
        mask, scores = shown(*positions, *mask_tensors), q.to(wide) @ k.to(wide).mT * scale
        scores = (modified(scores, *positions, *score_tensors) if modified else scores).masked_fill(~mask, -math.inf)
        if modified:
            result = _compat.SAFE_SOFTMAX(scores, -1).to(q.dtype) @ v
        else:
            result = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        return result, scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)

    return attend
