"""A model that doesn't pack, what `explain` says about it, and the mended model."""

import torch
from torch import nn

import ragged_compile


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layer = nn.Embedding(1000, 64), nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)

    def pool(self, x, keep):
        return x.mean(1)  # averages the pad rows too, so they must be computed

    def forward(self, ids, keep):
        return self.pool(self.layer(self.embed(ids), src_key_padding_mask=~keep), keep)


class Mended(Embedder):
    def pool(self, x, keep):
        return (x * keep[..., None]).sum(1) / keep.sum(1, keepdim=True)


@torch.no_grad()
def main():
    keep = torch.arange(30) < torch.tensor([30, 4, 9])[:, None]
    ids = torch.randint(1000, keep.shape)
    for model in (Embedder(), Mended()):
        report = ragged_compile.explain(model.eval(), ids, keep)
        print(f"==== {type(model).__name__}\n{report}\n")
    print(report.diff("read-masks", "pack"))  # report.to_html("report.html") shows every pass


if __name__ == "__main__":
    main()
