"""Other ways to run MiniLM on a CPU, and the floor under all of them."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ONNX_MINILM = "Xenova/all-MiniLM-L6-v2"


class OnnxRuntime:
    """MiniLM's published ONNX export, with ONNX Runtime's transformer fusions."""

    def __init__(self, config: Any) -> None:
        import onnxruntime
        from huggingface_hub import hf_hub_download
        from onnxruntime.transformers.optimizer import optimize_model

        sizes = config.num_attention_heads, config.hidden_size
        fused = optimize_model(hf_hub_download(ONNX_MINILM, "onnx/model.onnx"), "bert", *sizes)
        assert fused.get_fused_operator_statistics()["Attention"] == config.num_hidden_layers
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        settings.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next contender
        with tempfile.TemporaryDirectory() as folder:
            fused.save_model_to_file(path := str(Path(folder, "fused.onnx")))
            self._session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
        self._types = {given.name: "int32" if "32" in given.type else "int64" for given in self._session.get_inputs()}

    def __call__(self, **batch: Tensor) -> tuple[Tensor]:
        inputs = {name: batch[name].numpy().astype(kind) for name, kind in self._types.items()}
        return (torch.from_numpy(self._session.run(None, inputs)[0]),)


class NestedEncoder:
    """BERT's weights in `nn.TransformerEncoder`, whose fast path drops padding with nested tensors."""

    def __init__(self, bert: Any) -> None:
        config, self._embeddings = bert.config, bert.embeddings
        sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
        layer = nn.TransformerEncoderLayer(*sizes, 0.0, "gelu", config.layer_norm_eps, batch_first=True)
        self._encoder = nn.TransformerEncoder(layer, config.num_hidden_layers).eval()
        for own, theirs in zip(self._encoder.layers, bert.encoder.layer, strict=True):
            projections = theirs.attention.self.query, theirs.attention.self.key, theirs.attention.self.value
            own.self_attn.in_proj_weight.data = torch.cat([each.weight for each in projections])
            own.self_attn.in_proj_bias.data = torch.cat([each.bias for each in projections])
            own.self_attn.out_proj, own.norm1 = theirs.attention.output.dense, theirs.attention.output.LayerNorm
            own.linear1, own.linear2, own.norm2 = (
                theirs.intermediate.dense,
                theirs.output.dense,
                theirs.output.LayerNorm,
            )

    def __call__(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> tuple[Tensor]:
        with warnings.catch_warnings(action="ignore"):  # that nested tensors are a prototype
            x = self._embeddings(input_ids, token_type_ids=token_type_ids)
            return (self._encoder(x, src_key_padding_mask=attention_mask == 0),)


class Floor:
    """Only the layers' matrix products, on the real tokens."""

    def __init__(self, bert: Any) -> None:
        self._weights = [part.weight for part in bert.encoder.modules() if isinstance(part, nn.Linear)]
        self._inputs = {weight.shape[1]: torch.randn(32 * 256, weight.shape[1]) for weight in self._weights}

    def __call__(self, attention_mask: Tensor, **unused: Tensor) -> None:
        tokens = int(attention_mask.sum())
        for weight in self._weights:
            F.linear(self._inputs[weight.shape[1]][:tokens], weight)
