"""Speech models."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.coverage.outside.calls import VOCAB, WIDTH, Batch, Built, forward, listed

_FRAMES = 4  # for each token, so that a convolution's reach is as small beside an utterance as it really is


def _frames(batch: Batch, features: int = WIDTH) -> dict[str, Tensor]:
    batch = batch.stretched(_FRAMES)
    return {"input": batch.floats(features), "lengths": batch.lengths}


@listed("torchaudio: Conformer", "audio", is_subsampled=True)
def _conformer() -> Built:
    from torchaudio.models import Conformer

    return Conformer(WIDTH, 4, 96, 2, depthwise_conv_kernel_size=7), forward, _frames


@listed("torchaudio: Emformer", "audio", is_subsampled=True)
def _emformer() -> Built:
    from torchaudio.models import Emformer

    return Emformer(WIDTH, 4, 96, 2, segment_length=16), forward, _frames


def _wav2vec2(norm: str) -> Built:
    from torchaudio.models import wav2vec2_model

    front = {"mode": norm, "conv_layer_config": [(16, 10, 5), (16, 3, 2), (16, 2, 2)], "conv_bias": False}
    sizes = {"embed_dim": WIDTH, "pos_conv_kernel": 16, "pos_conv_groups": 4, "num_layers": 2, "num_heads": 4}
    sizes |= {"ff_interm_features": 96, "layer_norm_first": norm == "layer_norm"}
    rates = "projection_dropout", "attention_dropout", "ff_interm_dropout", "dropout", "layer_drop"
    settings = {f"extractor_{name}": given for name, given in front.items()}
    settings |= {f"encoder_{name}": given for name, given in (sizes | dict.fromkeys(rates, 0.1)).items()}

    def inputs(batch: Batch) -> dict[str, Tensor]:
        batch = batch.stretched(20 * _FRAMES)
        return {"waveforms": batch.floats(), "lengths": batch.lengths}

    return wav2vec2_model(**settings, aux_num_out=32), forward, inputs


for _norm in ("layer_norm", "group_norm"):
    listed(f"torchaudio: wav2vec2, {_norm}", "audio", is_subsampled=True)(functools.partial(_wav2vec2, _norm))


@listed("speechbrain: TransformerEncoder", "audio")
def _brain_transformer() -> Built:
    from speechbrain.lobes.models.transformer.Transformer import TransformerEncoder

    model = TransformerEncoder(2, 4, 96, d_model=WIDTH)
    return model, lambda m, **given: m(**given)[0], lambda b: {"src": b.floats(WIDTH), "src_key_padding_mask": b.pads}


def _brain_asr(**settings: Any) -> Any:
    from speechbrain.lobes.models.transformer.TransformerASR import TransformerASR

    sizes = {"d_model": WIDTH, "nhead": 4, "num_encoder_layers": 2, "num_decoder_layers": 2, "d_ffn": 96}
    return TransformerASR(VOCAB, 20, **sizes, normalize_before=True, causal=False, kernel_size=7, **settings)


def _utterances(batch: Batch) -> dict[str, Tensor]:
    return {"src": _frames(batch, 20)["input"], "wav_len": batch.lengths / batch.keep.shape[1]}


@listed("speechbrain: TransformerASR", "audio", is_subsampled=True)
def _brain_seq2seq() -> Built:
    return _brain_asr(), forward, lambda b: _utterances(b) | {"tgt": b.ids()}


def _brain_encoder(module: str, attention: str) -> Built:
    model = _brain_asr(encoder_module=module, attention_type=attention, csgu_linear_units=96)
    return model, lambda m, **given: m.encode(**given), _utterances


for _module, _attention in ("conformer", "RelPosMHAXL"), ("conformer", "RoPEMHA"), ("branchformer", "RelPosMHAXL"):
    _build = functools.partial(_brain_encoder, _module, _attention)
    listed(f"speechbrain: {_module}, {_attention}", "audio", is_subsampled=True)(_build)


@listed("conformer: ConformerBlock", "audio", is_subsampled=True)
def _conformer_block() -> Built:
    from conformer import ConformerBlock

    model = ConformerBlock(dim=WIDTH, dim_head=16, heads=4, conv_kernel_size=7)
    return model, forward, lambda b: {"x": _frames(b)["input"], "mask": b.stretched(_FRAMES).keep}


@listed("openai-whisper: decoder loss", "audio")
def _whisper() -> Built:
    from whisper.model import ModelDimensions, Whisper

    def loss(model: Any, mel: Tensor, ids: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model(mel, ids).flatten(0, 1), labels.flatten())

    model = Whisper(ModelDimensions(20, 10, WIDTH, 4, 2, VOCAB, 128, WIDTH, 4, 2))
    return model, loss, lambda b: {"mel": torch.randn(b.rows, 20, 20), "ids": b.ids(), "labels": b.ids(-100)}
