"""Images of many sizes, and images with text."""

import functools
from typing import Any

import torch
from torch import Tensor

from benchmarks.coverage.outside.calls import VOCAB, WIDTH, Batch, Built, forward, listed


def _naflex(pool: str) -> Built:
    import timm

    def inputs(b: Batch) -> dict[str, Any]:
        place = torch.arange(b.keep.shape[1])
        coordinates = torch.stack([place // 4, place % 4], 1) * b.keep[..., None]
        return {"x": {"patches": b.floats(768), "patch_coord": coordinates, "patch_valid": b.keep}}

    model = timm.create_model(f"naflexvit_base_patch16_{pool}", embed_dim=WIDTH, depth=2, num_heads=4, num_classes=10)
    return model, forward, inputs


for _pool in ("gap", "par_gap", "map"):
    listed(f"timm: NaFlexVit, {_pool}", "vision")(functools.partial(_naflex, _pool))


@listed("vit-pytorch: NaViT", "vision")
def _navit() -> Built:
    from vit_pytorch.na_vit import NaViT

    def inputs(b: Batch) -> dict[str, Any]:
        return {"batched_images": [[torch.randn(3, 8, length) for _ in range(2)] for length in b.lengths.tolist()]}

    model = NaViT(image_size=128, patch_size=4, num_classes=10, dim=WIDTH, depth=2, heads=4, mlp_dim=96, dim_head=16)
    return model, forward, inputs


_TOWER = {"width": WIDTH, "layers": 2}
_IMAGES = _TOWER | {"image_size": 16, "patch_size": 8, "head_width": 16}
_TEXTS = _TOWER | {"heads": 4, "vocab_size": VOCAB, "context_length": 48}


def _captions(batch: Batch) -> dict[str, Tensor]:
    """The end of a text has the highest id."""
    text = batch.ids().scatter(1, batch.lengths[:, None] - 1, VOCAB - 1)
    return {"image": torch.randn(batch.rows, 3, 16, 16), "text": text}


@listed("open_clip: CLIP", "vision, text")
def _clip() -> Built:
    from open_clip import CLIP

    return CLIP(32, _IMAGES, _TEXTS), forward, _captions


@listed("open_clip: CustomTextCLIP, encode_text")
def _clip_text() -> Built:
    from open_clip import CustomTextCLIP

    model = CustomTextCLIP(32, _IMAGES, _TEXTS)
    return model, lambda m, text: m.encode_text(text), lambda b: {"text": _captions(b)["text"]}


@listed("open_clip: SigLIP, encode_text")
def _siglip() -> Built:
    from open_clip import CustomTextCLIP

    model = CustomTextCLIP(32, _IMAGES, _TEXTS | {"no_causal_mask": True, "pool_type": "last"})
    return model, lambda m, text: m.encode_text(text), lambda b: {"text": b.ids()}


@listed("open_clip: CoCa, encode_text")
def _coca() -> Built:
    from open_clip import CoCa

    texts = _TEXTS | {"embed_cls": True, "output_tokens": True}
    model = CoCa(WIDTH, _TEXTS, texts, _IMAGES | {"output_tokens": True})
    return model, lambda m, text: m.encode_text(text), lambda b: {"text": b.ids()}


@listed("x-clip: CLIP", "vision, text")
def _x_clip() -> Built:
    from x_clip import CLIP

    towers = {f"{tower}_{name}": n for tower in ("text", "visual") for name, n in (("enc_depth", 2), ("heads", 2))}
    sizes = {"dim_text": WIDTH, "dim_image": WIDTH, "dim_latent": 32, "num_text_tokens": VOCAB, "text_seq_len": 128}
    return CLIP(**towers, **sizes, visual_image_size=16, visual_patch_size=8), forward, _captions
