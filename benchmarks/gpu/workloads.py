"""The benchmark's models, with random weights, and batches that are about 30% real tokens."""

import random
from typing import Any

import torch

from tests.support.models import keep_of

REAL_SHARE = 0.3
TINY = {
    "vocab_size": 20000,
    "pad_token_id": 0,
    "hidden_size": 72,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "intermediate_size": 32,
}
QWEN3 = {"hidden_size": 1024, "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8}
SIGLIP = {"hidden_size": 1152, "num_hidden_layers": 27, "num_attention_heads": 16, "intermediate_size": 4304}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "minilm": ("bert", {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}),
    "bert": ("bert", {}),
    "modernbert": ("modernbert", {}),
    "qwen3": ("qwen3", QWEN3 | {"head_dim": 128, "intermediate_size": 3072, "use_cache": False}),
    "vit": ("siglip2_vision_model", SIGLIP),
}
PATCH_VALUES = 3 * 16 * 16


def build(name: str, tiny: bool, device: torch.device) -> Any:
    from transformers import AutoConfig, AutoModel

    model_type, settings = MODELS[name]
    if tiny:
        settings = settings | TINY | ({"num_key_value_heads": 1} if name == "qwen3" else {})
    with device:
        return AutoModel.from_config(AutoConfig.for_model(model_type, **settings)).to(torch.bfloat16).eval()


def lengths(rows: int, width: int, seed: int) -> list[int]:
    """Long-tailed, as real texts are."""
    rng = random.Random(seed)
    weights = [rng.lognormvariate(0, 0.6) for _ in range(rows)]
    return [min(width, max(1, round(weight / sum(weights) * REAL_SHARE * rows * width))) for weight in weights]


def batch(name: str, rows: int, width: int, seed: int) -> dict[str, torch.Tensor]:
    real = lengths(rows, width, seed)
    if name != "vit":
        ids = {
            "input_ids": torch.randint(1000, 20000, (rows, width)),
            "attention_mask": keep_of(real, width).long(),
        }
        return ids | (
            {"token_type_ids": torch.zeros(rows, width, dtype=torch.long)} if MODELS[name][0] == "bert" else {}
        )
    grids = torch.tensor([(side := int(count**0.5), count // side) for count in real])
    return {
        "pixel_values": torch.randn(rows, width, PATCH_VALUES, dtype=torch.bfloat16),
        "pixel_attention_mask": keep_of(grids.prod(1).tolist(), width).int(),
        "spatial_shapes": grids,
    }
