"""BERT's forward, rewritten by hand for packed tokens: the work that the compiler is meant to save."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def embed(embeddings: Any, ids: Tensor, types: Tensor, positions: Tensor) -> Tensor:
    x = embeddings.word_embeddings(ids) + embeddings.token_type_embeddings(types)
    return embeddings.LayerNorm(x + embeddings.position_embeddings(positions))


def before_attention(attention: Any, x: Tensor) -> tuple[Tensor, ...]:
    layers = attention.query, attention.key, attention.value
    return tuple(layer(x).view(x.shape[0], attention.num_attention_heads, -1) for layer in layers)


def after_attention(layer: Any, x: Tensor, attended: Tensor) -> Tensor:
    x = layer.attention.output(attended.flatten(1), x)
    return layer.output(layer.intermediate(x), x)


def attend_each(q: Tensor, k: Tensor, v: Tensor, offsets: list[int]) -> Tensor:
    out = torch.empty_like(q)
    for start, end in itertools.pairwise(offsets):
        heads = (x[start:end].transpose(0, 1)[None] for x in (q, k, v))
        out[start:end] = F.scaled_dot_product_attention(*heads)[0].transpose(0, 1)
    return out


class HandPacked:
    """Takes and returns padded tensors, as the model does."""

    def __init__(self, bert: Any, inductor: bool = False) -> None:
        self.bert = bert
        self.embed, self.before, self.after = (
            torch.compile(part, dynamic=True) if inductor else part
            for part in (embed, before_attention, after_attention)
        )

    def encode(self, ids: Tensor, types: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        x = self.embed(self.bert.embeddings, ids, types, positions)
        for layer in self.bert.encoder.layer:
            x = self.after(layer, x, attend(*self.before(layer.attention.self, x)))
        return x

    def __call__(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> tuple[Tensor, Tensor]:
        rows, columns = attention_mask.nonzero(as_tuple=True)
        offsets = [0, *attention_mask.sum(1).cumsum(0).tolist()]
        ids, types = input_ids[rows, columns], token_type_ids[rows, columns]
        x = self.encode(ids, types, columns, lambda q, k, v: attend_each(q, k, v, offsets))
        hidden = x.new_zeros(*input_ids.shape, x.shape[1])
        hidden[rows, columns] = x
        return hidden, self.bert.pooler(hidden)
