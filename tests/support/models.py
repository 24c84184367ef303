"""Small models and batches."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, VOCABULARY = 32, 97
ENCODER = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=48, vocab_size=VOCABULARY)
DECODER = ENCODER | dict(num_key_value_heads=2, head_dim=8, pad_token_id=0)
HYBRID = DECODER | dict(layer_types=["linear_attention", "full_attention"], mlp_only_layers=[0, 1])
HYBRID |= dict(linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=4)


def stock(model_type, auto="AutoModel", **settings):
    """A transformers model. Its weights are jittered: zero biases and pad embeddings would hide misread rows."""
    import transformers

    transformers.logging.set_verbosity_error()
    model = getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(model_type, **settings))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def keep_of(lengths, width=None, side="right"):
    keep = torch.arange(width or max(lengths)) < torch.tensor(lengths)[:, None]
    return keep.flip(1) if side == "left" else keep


def batch_of(keep, pad_id=0):
    ids = torch.randint(3, VOCABULARY, keep.shape).masked_fill(~keep, pad_id)
    return {"input_ids": ids, "attention_mask": keep.long()}


def batches(side="right", pad_id=0):
    """Two layouts of one shape, then another shape."""
    layouts = [13, 2, 6], [1, 13, 5], [4, 21, 1, 9, 7]
    return [batch_of(keep_of(lengths, side=side), pad_id) for lengths in layouts]


def labelled(batch):
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def with_holes():
    keep = keep_of([19, 8, 5, 11])
    keep[:, 2:4] = keep[0, 12] = False
    return keep


def key_mask(keep):
    return keep[:, None, None, :]


def positions(keep):
    columns = torch.arange(keep.shape[1], device=keep.device)
    return columns[:, None], columns[None, :]


def causal(keep):
    query, key = positions(keep)
    return key_mask(keep) & (key <= query)


def additive(allowed, fill):
    return torch.zeros_like(allowed, dtype=torch.float32).masked_fill(~allowed, fill)


def unchanged(x, keep):
    return x


class Layer(nn.Module):
    def __init__(self, width=WIDTH, heads=4, attend=F.scaled_dot_product_attention):
        super().__init__()
        self.heads, self.attend = heads, attend
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return x + self.mix(self.attend(q, k, v, mask).transpose(1, 2).flatten(2)).tanh()


class Encoder(nn.Module):
    """`mask(keep)` makes the mask; `between(x, keep)` runs after the first layer, and `head(x, keep)` last."""

    def __init__(self, mask=key_mask, between=unchanged, head=unchanged, layers=2, width=WIDTH, **layer):
        super().__init__()
        self.mask, self.between, self.head = mask, between, head
        self.token, self.position = nn.Embedding(VOCABULARY, width), nn.Embedding(600, width)
        self.layers = nn.ModuleList(Layer(width, **layer) for _ in range(layers))
        self.eval()

    def forward(self, input_ids, attention_mask):
        keep = attention_mask.bool()
        x = self.token(input_ids) + self.position.weight[: input_ids.shape[1]]
        mask = self.mask(keep)
        x = self.between(self.layers[0](x, mask), keep)
        for layer in self.layers[1:]:
            x = layer(x, mask)
        return self.head(x, keep)


class Parts(nn.Module):
    """An embedding, two layers and a head. A test writes its own `forward`."""

    def __init__(self, **attend):
        super().__init__()
        self.token, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.first, self.second = Layer(**attend), Layer(**attend)

    def hidden(self, input_ids, mask):
        return self.second(self.first(self.token(input_ids), mask), mask)


def with_forward(forward, parts=None, **attend):
    model = type("Model", (Parts,), {"forward": forward})(**attend)
    for name, part in (parts or {}).items():
        setattr(model, name, part)
    return model.eval()


def token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.document = Encoder(), Encoder(mask=causal)

    def forward(self, input_ids, attention_mask, other_ids, other_mask):
        return self.query(input_ids, attention_mask), self.document(other_ids, other_mask)[:, 0]


def tower_batch(first, second):
    other = batch_of(keep_of(second))
    return batch_of(keep_of(first)) | {"other_ids": other["input_ids"], "other_mask": other["attention_mask"]}
