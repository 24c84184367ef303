"""diffusers' denoisers, given padded prompts. Their images are tiny, so that the prompts' work shows."""

from typing import Any

import torch

from benchmarks.coverage.outside.calls import WIDTH, Batch, Built, forward, listed

_KIND = "vision, text"
_LAYERS = {"num_attention_heads": 4, "attention_head_dim": 16, "num_layers": 2}


def _step(batch: Batch, *latent: int, name: str = "hidden_states", mask: str = "encoder_attention_mask") -> Any:
    given = {name: torch.randn(batch.rows, *latent), "timestep": torch.full([batch.rows], 7.0)}
    return given | {"encoder_hidden_states": batch.floats(WIDTH), mask: batch.keep.long()}


@listed("diffusers: UNet2DConditionModel", _KIND)
def _unet() -> Built:
    from diffusers import UNet2DConditionModel

    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    model = UNet2DConditionModel(**blocks, block_out_channels=[32], layers_per_block=1, cross_attention_dim=WIDTH)
    return model, forward, lambda b: _step(b, 4, 2, 3, name="sample")


@listed("diffusers: PixArtTransformer2DModel", _KIND)
def _pixart() -> Built:
    from diffusers import PixArtTransformer2DModel

    model = PixArtTransformer2DModel(**_LAYERS, sample_size=4, cross_attention_dim=WIDTH, caption_channels=WIDTH)
    sizes = {"added_cond_kwargs": {"resolution": None, "aspect_ratio": None}}
    return model, forward, lambda b: _step(b, 4, 4, 4) | sizes


@listed("diffusers: SanaTransformer2DModel", _KIND)
def _sana() -> Built:
    from diffusers import SanaTransformer2DModel

    crossing = {"num_cross_attention_heads": 4, "cross_attention_head_dim": 16, "cross_attention_dim": WIDTH}
    return SanaTransformer2DModel(**_LAYERS, **crossing, caption_channels=WIDTH), forward, lambda b: _step(b, 32, 2, 2)


@listed("diffusers: LTXVideoTransformer3DModel", _KIND)
def _ltx() -> Built:
    from diffusers import LTXVideoTransformer3DModel

    model = LTXVideoTransformer3DModel(8, 8, **_LAYERS, cross_attention_dim=WIDTH, caption_channels=WIDTH)
    return model, forward, lambda b: _step(b, 4, 8) | {"num_frames": 1, "height": 2, "width": 2}


@listed("diffusers: QwenImageTransformer2DModel", _KIND)
def _qwen_image() -> Built:
    from diffusers import QwenImageTransformer2DModel

    model = QwenImageTransformer2DModel(**_LAYERS, joint_attention_dim=WIDTH, axes_dims_rope=(8, 4, 4))
    return model, forward, lambda b: _step(b, 4, 64, mask="encoder_hidden_states_mask") | {"img_shapes": [[(1, 2, 2)]]}


@listed("diffusers: MochiTransformer3DModel", _KIND)
def _mochi() -> Built:
    from diffusers import MochiTransformer3DModel

    model = MochiTransformer3DModel(**_LAYERS, pooled_projection_dim=WIDTH, text_embed_dim=WIDTH, time_embed_dim=16)
    return model, forward, lambda b: _step(b, 12, 1, 4, 4)


@listed("diffusers: PriorTransformer", _KIND)
def _prior() -> Built:
    from diffusers import PriorTransformer

    def inputs(b: Batch) -> Any:
        return _step(b, WIDTH, mask="attention_mask") | {"proj_embedding": torch.randn(b.rows, WIDTH)}

    return PriorTransformer(**_LAYERS, embedding_dim=WIDTH, num_embeddings=48), forward, inputs
