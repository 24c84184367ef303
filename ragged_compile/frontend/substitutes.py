"""What Dynamo traces in place of torch's functions that would break the graph, or act differently when compiled."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from ragged_compile import _compat
from ragged_compile.core.stand_in import Attachment
from ragged_compile.integrations.transformers import gated_delta
from ragged_compile.ops import ctc
from ragged_compile.passes.lower.nn_attention import SPELLED_OUT

_HARMLESS = "activation", "__reduce_ex__", _compat.REPLICATE


def ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any,
    blank: int = 0, reduction: str = "mean", zero_infinity: bool = False,
) -> Tensor:  # fmt: skip
    """Computes `F.ctc_loss` through an op that Dynamo can trace, and that shows which frames it reads."""
    if isinstance(input_lengths, Tensor) != isinstance(target_lengths, Tensor):
        raise TypeError("ctc_loss takes both kinds of length as tensors, or both as tuples")
    frames, labels = torch.as_tensor(input_lengths), torch.as_tensor(target_lengths)
    if torch.is_autocast_enabled(log_probs.device.type) and log_probs.dtype != torch.float64:
        log_probs = log_probs.float()
    return ctc.ctc_loss(ctc.frames_read(log_probs, frames), targets, frames, labels, blank, reduction, zero_infinity)


def causal_hint(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    """Tells torch.nn's transformers that a mask is causal only if the caller said so.

    Given no hint, they would compare the mask with a causal one. Applying the mask itself gives the same result.
    """
    return is_causal is True


def _has_torchs_own_layers(stack: Any) -> bool:
    """Tells whether a stack holds only torch's own unchanged layers.

    Any other layer may go by the causal hint alone.
    """
    layers = list(getattr(stack, "layers", [None]))
    if not all(type(layer) in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer) for layer in layers):
        return False
    set_on_layers = (own for layer in layers for name, own in vars(layer).items() if name not in _HARMLESS)
    is_replaced = any(callable(own) and not isinstance(own, Attachment) for own in set_on_layers)
    attentions = [layer.self_attn for layer in layers]
    return not is_replaced and all(type(x) is nn.MultiheadAttention and "forward" not in vars(x) for x in attentions)


_torchs_encoder = nn.TransformerEncoder.forward


def _may_skip_padding(stack: Any, src: Tensor) -> bool:
    """Tests the conditions of `nn.TransformerEncoder`'s nested-tensor path, except those on the masks."""
    layer = stack.layers[0]
    if layer.training or not (getattr(stack, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()):
        return False
    if src.ndim != 3 or src.is_nested or src.device.type not in ("cpu", "cuda", "xpu") or torch.is_autocast_enabled():
        return False
    attention = layer.self_attn
    parts = attention.out_proj, layer.norm1, layer.norm2, layer.linear1, layer.linear2
    operands = [src, attention.in_proj_weight, attention.in_proj_bias]
    operands += [x for part in parts for x in (part.weight, part.bias)]
    needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
    return not (needs_gradients or torch.overrides.has_torch_function(operands))


def transformer_encoder(
    self: Any, src: Tensor, mask: Tensor | None = None, src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:  # fmt: skip
    """Runs `nn.TransformerEncoder.forward` so that it gives eager's results in the pad rows too.

    In eager inference, a batch that is padded on the right gets zeros in its pad rows. Compiled, it wouldn't.
    """
    if mask is not None or src_key_padding_mask is None or not _may_skip_padding(self, src):
        return _torchs_encoder(self, src, mask, src_key_padding_mask, is_causal)
    is_padding = is_skipped = src_key_padding_mask != 0
    if getattr(self, "mask_check", True):
        is_skipped = is_padding & (is_padding[:, :-1] <= is_padding[:, 1:]).all()
    else:  # Without that check, torch takes each sequence's real tokens to be its first ones.
        columns = torch.arange(src.shape[1], device=src.device)
        src_key_padding_mask = is_skipped = columns >= (~is_padding).sum(1, keepdim=True)
    for layer in self.layers:
        src = layer(src, src_mask=None, is_causal=is_causal is True, src_key_padding_mask=src_key_padding_mask)
    src = src.masked_fill(is_skipped[..., None], 0)
    return src if self.norm is None else self.norm(src)


def _dense_blocks(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Turns the list of key blocks for each block of queries into booleans.

    An extra column takes the unused entries.
    """
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    marks = torch.zeros((*indices.shape[:-1], columns + 1), dtype=torch.bool, device=indices.device)
    return marks.scatter(-1, torch.where(is_listed, indices.long().clamp(max=columns), columns), True)


def compiled_flex_attention(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Any = None, block_mask: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Runs FlexAttention with the mask that its compiled form applies.

    That form goes by the `BlockMask`'s lists of blocks, and asks `mask_mod` only within the blocks that aren't full.
    """
    if block_mask is None:
        return flex_attention(query, key, value, score_mod, block_mask, *args, **kwargs)
    (height, width), mask_mod = block_mask.BLOCK_SIZE, block_mask.mask_mod
    columns = (key.shape[2] + width - 1) // width
    partly = _dense_blocks(block_mask.kv_num_blocks, block_mask.kv_indices, columns)
    fully = torch.zeros_like(partly)
    if block_mask.full_kv_num_blocks is not None:
        fully = _dense_blocks(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, columns)
    partly, fully = (x.expand(query.shape[0], -1, -1, -1) for x in (partly, fully))
    has_heads = bool(partly.shape[1] > 1)

    def shows(sequence: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        block = sequence, head if has_heads else 0, row // height, column // width
        return fully[block] | (partly[block] & mask_mod(sequence, head, row, column))

    names = "kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"
    lists = [getattr(block_mask, name.replace("kv", side)) for side in ("kv", "q") for name in names]
    own = BlockMask(block_mask.seq_lengths, *lists, block_mask.BLOCK_SIZE, shows)  # type: ignore[call-arg, arg-type]
    return flex_attention(query, key, value, score_mod, own, *args, **kwargs)


def install() -> None:
    """Has Dynamo use these substitutes whenever it traces for our backend."""
    _compat.substitute_method(flex_attention, compiled_flex_attention, only_if_compiled=True)
    _compat.substitute_method(_torchs_encoder, transformer_encoder)
    _compat.substitute(F.ctc_loss, ctc_loss, None)
    _compat.substitute_causal_hint(causal_hint, _has_torchs_own_layers)
    if torch.__version__ < "2.12":  # There the fused layer can't be traced with sizes that vary.
        _compat.substitute(_compat.FUSED_ENCODER_LAYER, SPELLED_OUT[_compat.FUSED_ENCODER_LAYER], None)
    _compat.wrap_functions(gated_delta.substitute_for)
    _compat.answer_questions()
    _compat.accept_byte_conditions()
    _compat.leave_backwards_to_eager()
    _compat.settle_flag(F.scaled_dot_product_attention, "is_causal")
