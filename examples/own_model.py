"""A hand-written classifier, packed by a decorator. Also: ragged-compile explain examples/own_model.py:example"""

import torch
import torch.nn.functional as F
from torch import nn

import ragged_compile


class Classifier(nn.Module):
    def __init__(self, width=64, heads=4):
        super().__init__()
        self.heads, self.embed, self.head = heads, nn.Embedding(1000, width), nn.Linear(width, 2)
        self.qkv, self.mlp = nn.Linear(width, 3 * width), nn.Sequential(nn.Linear(width, width), nn.GELU())

    @ragged_compile.compile
    def forward(self, ids, keep):
        x = self.embed(ids)
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, keep[:, None, None, :])
        x = x + self.mlp(attended.transpose(1, 2).flatten(2))
        return self.head((x * keep[..., None]).sum(1) / keep.sum(1, keepdim=True))


def example():
    keep = torch.arange(40) < torch.tensor([40, 3, 11, 6])[:, None]
    return Classifier().eval(), (torch.randint(1000, keep.shape), keep)


@torch.no_grad()
def main():
    model, inputs = example()
    print(model(*inputs))
    print(ragged_compile.stats(model))
    print(ragged_compile.verify(model, *inputs))


if __name__ == "__main__":
    main()
