"""SigLIP 2 keeps each image's shape, and pads the patches. Small images then cost only their own patches."""

import torch
from transformers import Siglip2VisionConfig, Siglip2VisionModel

import ragged_compile

PATCH_GRIDS = [(8, 8), (2, 5), (4, 3), (3, 3)]


@torch.no_grad()
def main(**options):
    config = Siglip2VisionConfig(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
    model = ragged_compile.compile(Siglip2VisionModel(config).eval(), **options)  # small, with random weights

    grids = torch.tensor(PATCH_GRIDS)  # these three are what Siglip2ImageProcessor returns
    keep = torch.arange(64) < grids.prod(1, keepdim=True)
    batch = {
        "pixel_values": torch.randn(4, 64, 3 * 16 * 16),
        "pixel_attention_mask": keep.int(),
        "spatial_shapes": grids,
    }

    print(model(**batch).pooler_output.shape)
    stats = ragged_compile.stats(model)
    print(f"{stats.packed_tokens} of {stats.padded_tokens} tokens computed")
    print(ragged_compile.verify(model, **batch))


if __name__ == "__main__":
    main()
