"""torch's own way to drop a BERT's padding."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn


class NestedEncoder:
    """BERT's weights in `nn.TransformerEncoder`, whose fast path drops padding with nested tensors."""

    def __init__(self, bert: Any) -> None:
        config, self._embeddings = bert.config, bert.embeddings
        sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
        layer = nn.TransformerEncoderLayer(*sizes, 0.0, "gelu", config.layer_norm_eps, batch_first=True)
        self._encoder = nn.TransformerEncoder(layer, config.num_hidden_layers).eval()
        for own, theirs in zip(self._encoder.layers, bert.encoder.layer, strict=True):
            projections = theirs.attention.self.query, theirs.attention.self.key, theirs.attention.self.value
            own.self_attn.in_proj_weight.data = torch.cat([each.weight for each in projections])
            own.self_attn.in_proj_bias.data = torch.cat([each.bias for each in projections])
            own.self_attn.out_proj, own.norm1 = theirs.attention.output.dense, theirs.attention.output.LayerNorm
            own.linear1, own.linear2, own.norm2 = (
                theirs.intermediate.dense,
                theirs.output.dense,
                theirs.output.LayerNorm,
            )

    def __call__(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> tuple[Tensor]:
        with warnings.catch_warnings(action="ignore"):  # that nested tensors are a prototype
            x = self._embeddings(input_ids, token_type_ids=token_type_ids)
            return (self._encoder(x, src_key_padding_mask=attention_mask == 0),)
