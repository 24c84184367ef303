"""Dropout that gives the same mask whether it runs packed, padded, or later to finish an output.

torch's own draws a number for each element in turn, so its mask would depend on which rows run. These forms draw their
seeds at the padded shape, by the rule in `kernels/attention/dropout.py`. They replace torch's in every graph that we
compile.
"""

import functools
import math
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.kernels.attention.dropout import draw_seeds, is_kept, keep_scale, seed_table
from ragged_compile.ops.define import define_composite
from ragged_compile.ops.layout import Rows


def _drop(x: Tensor, row_seeds: Tensor, column_seeds: Tensor, p: float) -> Tensor:
    return x * is_kept(row_seeds, column_seeds, p) * keep_scale(p)


def _attend_and_drop(
    query: Tensor, key: Tensor, value: Tensor, row_seeds: Tensor, column_seeds: Tensor,
    attn_mask: Tensor | None, dropout_p: float, is_causal: bool, scale: float | None,
) -> Tensor:  # fmt: skip
    """Computes padded attention with seeded dropout. Like torch's math kernel, it computes half precision in fp32."""
    dtype, group = torch.promote_types(query.dtype, torch.float32), query.shape[1] // key.shape[1]
    with torch.autocast(query.device.type, enabled=False):
        keys, values = (x.to(dtype).repeat_interleave(group, 1) if group > 1 else x.to(dtype) for x in (key, value))
        scores = query.to(dtype) * (1 / math.sqrt(query.shape[3]) if scale is None else scale) @ keys.mT
        if is_causal:
            attn_mask = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril()
        if attn_mask is not None:
            scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        return (_drop(_compat.SAFE_SOFTMAX(scores, -1), row_seeds, column_seeds, dropout_p) @ values).to(query.dtype)


drop = define_composite("drop(Tensor x, Tensor row_seeds, Tensor column_seeds, float p) -> Tensor", _drop)
attend_and_drop = define_composite(
    "attend_and_drop(Tensor query, Tensor key, Tensor value, Tensor row_seeds, Tensor column_seeds, Tensor? attn_mask, "
    "float dropout_p, bool is_causal, float? scale) -> Tensor",
    _attend_and_drop,
)


def packed_seeds(row_seeds: Tensor, column_seeds: Tensor, queries: Rows, key_places: Tensor) -> Tensor:
    """Rearranges the seeds that were drawn for padded attention weights into the table that the ragged kernels take."""
    by_query = row_seeds.view(queries.sequences, -1, queries.columns)[queries.sequence, :, queries.column]
    return seed_table(by_query, column_seeds[key_places[:, 1]])


def _seeds_for(sizes: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    return draw_seeds([*sizes[:-1], 1], device), draw_seeds([sizes[-1]], device)


# A graph calls the functions below in place of torch's. Each leaves unusual cases, and errors, to torch.


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not training or p == 0:
        return input
    if not (0 < p <= 1 and input.ndim and input.is_floating_point() and not input.is_nested):
        return F.dropout(input, p, training, inplace)
    dropped = drop(input, *_seeds_for(input.shape, input.device), float(p))
    return input.copy_(dropped) if inplace else dropped


def torch_dropout(input: Tensor, p: float, train: bool) -> Tensor:
    return dropout(input, p, train)


def _has_usual_sizes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    if not (query.ndim == key.ndim == value.ndim == 4 and query.shape[0] == key.shape[0] == value.shape[0]):
        return False
    heads, kv_heads = query.shape[1], key.shape[1]
    return kv_heads == value.shape[1] and (kv_heads in (1, heads) or (enable_gqa and heads % kv_heads == 0))


def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    operands, device = [query, key, value], query.device.type
    lacks_heads = all(x.ndim == 3 for x in operands) and not enable_gqa
    q, k, v = (x.unsqueeze(1) for x in operands) if lacks_heads else operands
    # With no mask there is seldom anything to pack, and a GPU's fused kernels are far faster than our padded form.
    may_pack = device == "cpu" if attn_mask is None else not is_causal
    if not (0 < dropout_p <= 1 and may_pack and _has_usual_sizes(q, k, v, enable_gqa)):
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    mask = attn_mask.unsqueeze(1) if lacks_heads and attn_mask is not None and attn_mask.ndim == 3 else attn_mask
    if torch.is_autocast_enabled(device) and q.dtype != torch.float64:
        q, k, v = (x.to(torch.get_autocast_dtype(device)) for x in (q, k, v))
        mask = mask.to(q.dtype) if mask is not None and mask.is_floating_point() else mask
    seeds = _seeds_for([*q.shape[:3], k.shape[2]], q.device)
    result = attend_and_drop(q, k, v, *seeds, mask, float(dropout_p), bool(is_causal), scale and float(scale))
    return result.squeeze(1) if lacks_heads else result


@functools.cache
def _own_multi_head_attention() -> Callable[..., Any]:
    """Returns a copy of torch's `multi_head_attention_forward` that calls our dropout and our attention.

    The copy never looks for overrides, since a torch function mode would send the call back to the original.
    """
    stock: Any = F.multi_head_attention_forward
    ours = {"dropout": dropout, "scaled_dot_product_attention": scaled_dot_product_attention}
    names = stock.__globals__ | ours | {"has_torch_function": lambda operands: False}
    return types.FunctionType(stock.__code__, names, stock.__name__, stock.__defaults__)


def multi_head_attention_forward(*args: Any, **kwargs: Any) -> Any:
    return _own_multi_head_attention()(*args, **kwargs)
