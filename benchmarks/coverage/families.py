"""Builds any transformers family small, with random weights, and makes padded inputs for it."""

import contextlib
import functools
import inspect
import itertools
import re
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from benchmarks.coverage import images
from benchmarks.coverage.judge import DECODER_TOKENS, Result, Subject, judge, perturbed
from ragged_compile.core.remarks import first_line
from tests.support.models import keep_of

LENGTHS = 48, 8, 16
_HEADS = "IMAGE_TEXT_TO_TEXT SEQ_TO_SEQ_CAUSAL_LM SPEECH_SEQ_2_SEQ CTC MASKED_LM CAUSAL_LM OBJECT_DETECTION"
MOST_PARAMETERS = 40_000_000
_SMALL = {
    64: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size hidden_dim word_embed_proj_dim lru_width "
    "pooler_hidden_size true_hidden_size input_embedding_size output_embedding_size d_embed attention_hidden_size "
    "out_hidden_size",
    96: "intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim d_inner dff ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "kv_lora_rank q_lora_rank",
    16: "upsample_initial_channel head_dim d_kv d_head v_head_dim kv_channels "
    "linear_key_head_dim linear_value_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads mm_tokens_per_image "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers depth num_experts_per_tok moe_topk moe_k",
    1: "n_group topk_group first_k_dense_replace",
    12: "sliding_window attention_chunk_size",
    256: "vocab_size vocab_size_per_layer_input",
}
SMALL = {name: size for size, names in _SMALL.items() for name in names.split()}
_REQUIRED = {"vocab_size", "head_dim", "num_experts_per_tok", "n_routed_experts"}  # some families leave them unset
_BACKBONE = dict(model_type="resnet", embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[2, 3, 4])
_MASKED_INPUTS = {"input_ids": "text", "input_values": "audio", "input_features": "audio", "pixel_values": "vision"}


def _shrunk(config: Any, keep_head_size: bool) -> dict[str, Any]:
    """The settings that differ from the family's defaults."""
    settings: dict[str, Any] = {}
    defaults = config.to_dict()
    for name, default in defaults.items():
        if isinstance(own := vars(config).get(name), transformers.PreTrainedConfig):
            settings[name] = own.to_dict() if name == "attn_config" else {"model_type": own.model_type}
            settings[name] |= _shrunk(own, keep_head_size)
        elif name in SMALL and (name in _REQUIRED if default is None else type(default) is int):
            settings[name] = SMALL[name] if default is None or "head" in name else min(default, SMALL[name])
        elif name.endswith(("token_id", "token_index", "_idx")) and type(default) is int and default > 3:
            settings[name] = 4 if name.startswith("image_token") else 3
        elif name == "conv_dim":
            settings[name] = [16] * len(default)
        elif name == "image_size" and type(default) is type(defaults.get("patch_size")) is int:
            settings[name], settings["patch_size"] = 2 * defaults["patch_size"], defaults["patch_size"]
        elif name == "image_size" and type(default) is type(defaults.get("patch_size")) is list:
            settings[name] = [2 * side for side in defaults["patch_size"]]
        elif isinstance(default, list) and len(default) == defaults.get("num_hidden_layers") and "layer" in name:
            settings[name] = [default[0], next((kind for kind in default if kind != default[0]), default[0])]
    if settings.get("backbone_config", {}).get("model_type") == "timm_backbone":
        settings["backbone_config"] = dict(_BACKBONE)
    if (width := settings.get("text_config", {}).get("hidden_size")) and (vision := settings.get("vision_config")):
        # What the vision tower hands on must be as wide as the text.
        vision |= {name: width for name in ("out_hidden_size",) if name in vision}
        vision |= {"hidden_size": width} if "embed_dim" in vision else {}
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    elif keep_head_size and {"hidden_size", "num_attention_heads"} <= settings.keys():
        settings.pop("head_dim", None)
        settings["hidden_size"] = 4 * (
            defaults.get("head_dim") or defaults["hidden_size"] // defaults["num_attention_heads"]
        )
    return settings


def model_class(family: str, with_head: bool = False) -> Any:
    tables = [f"MODEL_FOR_{head}_MAPPING_NAMES" for head in _HEADS.split() if with_head] + ["MODEL_MAPPING_NAMES"]
    name = next(names[family] for table in tables if family in (names := getattr(modeling_auto, table)))
    return getattr(transformers, name if isinstance(name, str) else name[0])


def names() -> list[str]:
    return [family for family in modeling_auto.MODEL_MAPPING_NAMES if masked_input(family)]


def masked_input(family: str) -> tuple[str, str] | None:
    """The names of the family's main input and of its padding mask, if it takes one."""
    with contextlib.suppress(Exception):  # a class whose optional dependency is missing has no signature
        names = inspect.signature(model_class(family).forward).parameters
        for main in (name for name in names if name in _MASKED_INPUTS):
            masks = ("pixel_attention_mask", "pixel_mask") if main == "pixel_values" else ("attention_mask",)
            if mask := next((name for name in masks if name in names), None):
                return main, mask
    return None


def kind_of(family: str) -> str:
    return _MASKED_INPUTS[(masked_input(family) or ("input_ids",))[0]]


def build(family: str, with_head: bool, keep_head_size: bool) -> Any:
    """Some rotary schemes are tied to the family's own head size."""
    settings = _shrunk(transformers.AutoConfig.for_model(family), keep_head_size)
    config = transformers.AutoConfig.for_model(family, **settings)
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in model_class(family, with_head)(config).parameters())
    if size > MOST_PARAMETERS:
        raise ValueError(f"still {size / 1e6:.0f}M parameters")
    return perturbed(model_class(family, with_head)(config).float())


def inputs(family: str, model: Any, keep: torch.Tensor) -> dict[str, Any]:
    """`keep` marks tokens. For audio, a token stands for the samples or frames that make about one."""
    (main, mask), config, rows = masked_input(family) or ("", ""), model.config, len(keep)
    if main == "input_ids":
        pad_id = getattr(config.get_text_config(), "pad_token_id", None)
        batch = {main: torch.randint(5, 20, keep.shape).masked_fill(~keep, pad_id if type(pad_id) is int else 0)}
        if "return_loss" in inspect.signature(model.forward).parameters and hasattr(config, "vision_config"):
            batch["pixel_values"] = torch.randn(rows, 3, *[config.vision_config.image_size] * 2)  # a dual encoder
    elif main == "input_values":
        keep = keep.repeat_interleave(320, 1)
        batch = {main: torch.randn(keep.shape) * keep}
    elif main == "input_features":
        names = "feature_projection_input_dim", "num_mel_bins", "input_feat_per_channel", "feature_size"
        keep, config = keep.repeat_interleave(8, 1), getattr(config, "encoder_config", config)
        batch = {main: torch.randn(*keep.shape, next(getattr(config, n) for n in names if hasattr(config, n)))}
    elif mask == "pixel_mask":
        keep = keep.repeat_interleave(32, 1)[:, None].expand(-1, 64, -1)
        batch = {main: torch.randn(rows, 3, *keep.shape[1:])}
    else:
        shapes = torch.stack([torch.full([rows], 4), keep.sum(1) // 4], 1)
        batch = {main: torch.randn(*keep.shape, 3 * config.patch_size**2), "spatial_shapes": shapes}
    if (
        getattr(model.config, "is_encoder_decoder", False)
        and "decoder_input_ids" in inspect.signature(model.forward).parameters
    ):
        batch["decoder_input_ids"] = torch.randint(5, 20, (rows, DECODER_TOKENS))
    return batch | {mask: keep.long()}


def preload() -> None:
    measure("bert")


@torch.no_grad()
def measure(family: str) -> Result:
    """With a task head and an image, as far as the family has them and runs with them at this size."""
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    keeps, kind = [keep_of(LENGTHS, side=side) for side in ("right", "left")], kind_of(family)
    for with_head, keep_head_size in itertools.product((True, False), (False, True)):
        try:
            model = build(family, with_head, keep_head_size)
            batches = functools.partial(inputs, family, model)
            with_images = images.added_to(batches, model, keeps[0])
            model(**(with_images or batches)(keeps[0]))
        except Exception as error:
            failure = first_line(error)[:120]
            continue
        head = type(model).__name__ if type(model) is not model_class(family) else "no head"
        told = f"{'vision, text' if with_images else kind}; {re.sub('^.*(?=For|LMHead)', '', head)}"
        return judge(Subject(family, told, model, with_images or batches, keeps, kind == "audio"))
    return Result(family, kind, "not built", note=failure)
