"""Text and protein models."""

import argparse
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.coverage.outside.calls import VOCAB, WIDTH, Batch, Built, forward, listed

_LAYERS = {"dim": WIDTH, "depth": 2, "heads": 4, "attn_dim_head": 16}
_X_ENCODERS: dict[str, dict[str, Any]] = {
    "Encoder": {},
    "Encoder, flash": {"attn_flash": True},
    "Encoder, rotary and GLU": {"rotary_pos_emb": True, "rotary_emb_dim": 16, "ff_glu": True, "use_rmsnorm": True},
    "Encoder, relative bias": {"rel_pos_bias": True},
    "Encoder, memory keys": {"attn_num_mem_kv": 2},
    "Encoder, talking heads": {"attn_pre_talking_heads": True, "attn_post_talking_heads": True},
}


def _x_encoder(settings: dict[str, Any]) -> Built:
    from x_transformers import Encoder, TransformerWrapper

    model = TransformerWrapper(num_tokens=VOCAB, max_seq_len=128, attn_layers=Encoder(**_LAYERS, **settings))
    return model, forward, lambda b: {"x": b.ids(), "mask": b.keep}


for _name, _settings in _X_ENCODERS.items():
    listed(f"x-transformers: {_name}")(functools.partial(_x_encoder, _settings))


@listed("x-transformers: AutoregressiveWrapper")
def _x_decoder() -> Built:
    from x_transformers import AutoregressiveWrapper, Decoder, TransformerWrapper

    layers = Decoder(**_LAYERS, alibi_pos_bias=True)
    model = AutoregressiveWrapper(TransformerWrapper(num_tokens=VOCAB, max_seq_len=128, attn_layers=layers))
    return model, forward, lambda b: {"x": b.ids(-100)}


@listed("x-transformers: XTransformer")
def _x_transformer() -> Built:
    from x_transformers import XTransformer

    sizes = {"num_tokens": VOCAB, "depth": 2, "heads": 4, "max_seq_len": 128, "attn_dim_head": 16}
    model = XTransformer(dim=WIDTH, **{f"{side}_{name}": n for side in ("enc", "dec") for name, n in sizes.items()})
    return model, forward, lambda b: {"src": b.ids(), "tgt": b.ids(-100), "mask": b.keep}


@listed("x-transformers: ContinuousTransformerWrapper")
def _x_continuous() -> Built:
    from x_transformers import ContinuousTransformerWrapper, Decoder

    model = ContinuousTransformerWrapper(dim_in=32, dim_out=20, max_seq_len=128, attn_layers=Decoder(**_LAYERS))
    return model, forward, lambda b: {"x": b.floats(32), "mask": b.keep}


def _labelled(batch: Batch) -> dict[str, Tensor]:
    ids = batch.ids()
    return {"ids": ids, "labels": ids.masked_fill(batch.pads, -100)}


def _next_token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


_LITGPT: dict[str, dict[str, Any]] = {
    "Pythia": {},
    "Llama": {"mlp_class_name": "LLaMAMLP", "norm_class_name": "RMSNorm", "n_query_groups": 2},
    "Gemma 2": {"mlp_class_name": "GemmaMLP", "attention_logit_softcapping": 50.0, "sliding_window_size": 12},
    "Mixtral": {"mlp_class_name": "LLaMAMoE", "n_expert": 4, "n_expert_per_token": 2},
}


def _litgpt(settings: dict[str, Any]) -> Built:
    from litgpt import GPT, Config
    from litgpt.utils import chunked_cross_entropy

    def loss(model: Any, ids: Tensor, labels: Tensor) -> Tensor:
        return chunked_cross_entropy(model(ids)[..., :-1, :], labels[..., 1:])

    sizes = {"n_layer": 2, "n_head": 4, "n_embd": WIDTH, "intermediate_size": 96, "padded_vocab_size": VOCAB}
    return GPT(Config(block_size=128, **sizes, **settings)), loss, _labelled


for _name, _settings in _LITGPT.items():
    listed(f"litgpt: {_name}")(functools.partial(_litgpt, _settings))

_TUNE = {"vocab_size": VOCAB, "num_layers": 2, "num_heads": 4, "num_kv_heads": 2, "embed_dim": WIDTH}


@listed("torchtune: llama3")
def _tune_llama() -> Built:
    from torchtune.models.llama3 import llama3

    return llama3(**_TUNE, max_seq_len=128), lambda m, ids, labels: _next_token_loss(m(ids), labels), _labelled


@listed("torchtune: gemma, chunked loss")
def _tune_gemma() -> Built:
    from torchtune.models.gemma import gemma
    from torchtune.modules.loss import CEWithChunkedOutputLoss

    model, loss = gemma(**_TUNE, head_dim=16, intermediate_dim=96, max_seq_len=128), CEWithChunkedOutputLoss(2)
    model.set_num_output_chunks(2)
    return model, lambda m, ids, labels: loss(m(ids), F.pad(labels[:, 1:], (0, 1), value=-100)), _labelled


@listed("torchtune: qwen2, padded prompts", side="left")
def _tune_qwen() -> Built:
    from torchtune import generation
    from torchtune.models.qwen2 import qwen2

    def inputs(b: Batch) -> dict[str, Tensor]:
        mask = generation.get_causal_mask_from_padding_mask(b.keep)
        return {"tokens": b.ids(), "mask": mask, "input_pos": generation.get_position_ids_from_padding_mask(b.keep)}

    return qwen2(**_TUNE, intermediate_dim=96, max_seq_len=128), lambda m, **given: m(**given)[:, -1], inputs


@listed("torchtune: reward model")
def _tune_reward() -> Built:
    from torchtune.models.mistral import mistral_classifier
    from torchtune.training import get_unmasked_sequence_lengths

    def score(model: Any, ids: Tensor) -> Tensor:
        return model(ids)[torch.arange(len(ids)), get_unmasked_sequence_lengths(ids == 0)]

    return mistral_classifier(1, **_TUNE, intermediate_dim=96, max_seq_len=128), score, lambda b: {"ids": b.ids()}


def _proteins(alphabet: Any, batch: Batch) -> dict[str, Any]:
    return {"tokens": batch.ids(alphabet.padding_idx), "repr_layers": [2]}


@listed("fair-esm: ESM-2", "protein")
def _esm2() -> Built:
    import esm

    model = esm.ESM2(num_layers=2, embed_dim=WIDTH, attention_heads=4)
    return model, forward, functools.partial(_proteins, model.alphabet)


_ESM = {"layers": 2, "embed_dim": WIDTH, "ffn_embed_dim": 96, "attention_heads": 4, "max_positions": 128}


@listed("fair-esm: ESM-1b", "protein")
def _esm1b() -> Built:
    import esm

    alphabet, settings = esm.Alphabet.from_architecture("ESM-1b"), {"arch": "roberta_large", "token_dropout": True}
    model = esm.ProteinBertModel(argparse.Namespace(**_ESM, **settings), alphabet)
    return model, forward, functools.partial(_proteins, alphabet)


@listed("fair-esm: MSA Transformer", "protein", is_subsampled=True)
def _msa() -> Built:
    import esm

    alphabet = esm.Alphabet.from_architecture("msa_transformer")
    rates = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), 0.0)
    model = esm.MSATransformer(argparse.Namespace(**_ESM, **rates, max_tokens=2**14), alphabet)
    return model, forward, lambda b: {"tokens": torch.stack([b.ids(alphabet.padding_idx) for _ in range(4)], 1)}


@listed("torchscale: Encoder")
def _torchscale() -> Built:
    from torchscale.architecture.config import EncoderConfig
    from torchscale.architecture.encoder import Encoder

    sizes = {"embed_dim": WIDTH, "attention_heads": 4, "ffn_embed_dim": 96, "layers": 2}
    config = EncoderConfig(vocab_size=VOCAB, **{f"encoder_{name}": size for name, size in sizes.items()})
    model = Encoder(config, embed_tokens=nn.Embedding(VOCAB, WIDTH))
    return model, forward, lambda b: {"src_tokens": b.ids(), "encoder_padding_mask": b.pads}


@listed("perceiver-pytorch: PerceiverLM")
def _perceiver() -> Built:
    from perceiver_pytorch import PerceiverLM

    model = PerceiverLM(num_tokens=VOCAB, dim=WIDTH, depth=1, max_seq_len=128, num_latents=5, latent_dim=32)
    return model, forward, lambda b: {"x": b.ids(), "mask": b.keep}


@listed("local-attention: LocalTransformer")
def _local() -> Built:
    from local_attention import LocalTransformer

    sizes = {"dim": WIDTH, "depth": 2, "heads": 4, "dim_head": 16, "local_attn_window_size": 8}
    model = LocalTransformer(num_tokens=VOCAB, max_seq_len=128, **sizes)
    return model, lambda m, ids, labels: _next_token_loss(m(ids), labels), _labelled


@listed("torch: nn.Transformer")
def _torch() -> Built:
    def inputs(b: Batch) -> dict[str, Tensor]:
        masks = {f"{name}_key_padding_mask": b.pads for name in ("src", "tgt", "memory")}
        future = torch.ones(b.keep.shape[1], b.keep.shape[1], dtype=torch.bool).triu(1)
        return {side: b.floats(WIDTH).transpose(0, 1) for side in ("src", "tgt")} | masks | {"tgt_mask": future}

    return nn.Transformer(WIDTH, 4, 2, 2, 96), forward, inputs
