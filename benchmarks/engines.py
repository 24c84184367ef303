"""A BERT in the CPU engines that people export to. Each takes a list of batches of arrays, and gives hidden states.

None of them runs a torch op, whose threads would then spin on the engine's cores.
"""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

Arrays = dict[str, np.ndarray]
Engine = Callable[[Sequence[Arrays]], list[np.ndarray]]
INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def _fused_onnx(bert: Any) -> Any:
    """The graph that ONNX Runtime's optimiser makes of a BERT. Its patterns don't match every version's export."""
    from onnx import TensorProto, helper, numpy_helper

    nodes: list[Any] = []
    weights: list[Any] = []

    def call(op: str, *inputs: Any, results: int = 1, **settings: Any) -> Any:
        names = [x if isinstance(x, str) else f"w{len(nodes)}_{at}" for at, x in enumerate(inputs)]
        given = ((x, name) for x, name in zip(inputs, names, strict=True) if x is not name)
        weights.extend(numpy_helper.from_array(x.detach().contiguous().numpy(), name) for x, name in given)
        outputs = [f"y{len(nodes)}_{at}" for at in range(results)]
        nodes.append(helper.make_node(op, names, outputs, domain="" if op == "MatMul" else "com.microsoft", **settings))
        return outputs if results > 1 else outputs[0]

    def residual(y: str, x: str, part: Any) -> str:
        product, norm = call("MatMul", y, part.dense.weight.t()), part.LayerNorm
        return call("SkipLayerNormalization", product, x, norm.weight, norm.bias, part.dense.bias, epsilon=norm.eps)

    first, norm = bert.embeddings, bert.embeddings.LayerNorm
    tables = (each.weight for each in (first.word_embeddings, first.position_embeddings, first.token_type_embeddings))
    given = INPUTS[0], INPUTS[2], *tables, norm.weight, norm.bias, INPUTS[1]
    x, lengths = call("EmbedLayerNormalization", *given, results=2, epsilon=norm.eps)
    for layer in bert.encoder.layer:
        own, widen = layer.attention.self, layer.intermediate.dense
        weight, bias = (torch.cat([getattr(p, n) for p in (own.query, own.key, own.value)]) for n in ("weight", "bias"))
        attended = call("Attention", x, weight.t(), bias, lengths, num_heads=bert.config.num_attention_heads)
        x = residual(attended, x, layer.attention.output)
        x = residual(call("BiasGelu", call("MatMul", x, widen.weight.t()), widen.bias), x, layer.output)
    inputs = [helper.make_tensor_value_info(name, TensorProto.INT32, ["batch", "tokens"]) for name in INPUTS]
    output = helper.make_tensor_value_info(x, TensorProto.FLOAT, ["batch", "tokens", bert.config.hidden_size])
    versions = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(
        helper.make_graph(nodes, "bert", inputs, [output], weights), opset_imports=versions, ir_version=9
    )


def onnx_runtime(bert: Any, precision: str, calibration: Sequence[Arrays]) -> dict[str, Engine]:
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    def engine(**quantization: bool) -> Engine:
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(_fused_onnx(bert), path := Path(folder, "model.onnx"))
            if quantization:
                extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
                quantize_dynamic(path, path, ["MatMul", "Attention"], extra_options=extra, **quantization)
            settings = onnxruntime.SessionOptions()
            settings.intra_op_num_threads = torch.get_num_threads()
            session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
        return lambda batches: [session.run(None, batch)[0] for batch in batches]

    if precision == "int8":  # without VNNI, its products saturate unless the weights are cut to 7 bits
        return {
            "ONNX Runtime": engine(per_channel=True),
            "ONNX Runtime, 7 bits": engine(per_channel=True, reduce_range=True),
        }
    return {"ONNX Runtime": engine()} if precision == "fp32" else {}


class _Hidden(torch.nn.Module):
    def __init__(self, bert: Any) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any) -> Any:
        return self.bert(input_ids, attention_mask, token_type_ids)[0]


def open_vino(bert: Any, precision: str, calibration: Sequence[Arrays]) -> dict[str, Engine]:
    import openvino

    example = {name: torch.from_numpy(calibration[0][name]) for name in INPUTS}
    model = openvino.convert_model(_Hidden(bert).eval(), example_input=example, input=[[-1, -1]] * len(INPUTS))
    if precision == "int8":
        import nncf

        model = nncf.quantize(model, nncf.Dataset(calibration), model_type=nncf.ModelType.TRANSFORMER)
    settings = {"INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32"}
    settings["INFERENCE_NUM_THREADS"] = threads = str(torch.get_num_threads())
    request = openvino.compile_model(model, "CPU", settings | {"PERFORMANCE_HINT": "LATENCY"}).create_infer_request()
    queue = openvino.AsyncInferQueue(openvino.compile_model(model, "CPU", settings | {"NUM_STREAMS": threads}))

    def in_streams(batches: Sequence[Arrays]) -> list[np.ndarray]:
        results = {}
        queue.set_callback(lambda done, at: results.update({at: done.get_output_tensor(0).data.copy()}))
        for at in reversed(range(len(batches))):  # the longest first, so that the streams end together
            queue.start_async(batches[at], at)
        queue.wait_all()
        return [results[at] for at in range(len(batches))]

    return {
        "OpenVINO": lambda batches: [request.infer(batch)[0] for batch in batches],
        "OpenVINO, a stream a core": in_streams,
    }


def c_translate2(bert: Any, precision: str, calibration: Sequence[Arrays]) -> dict[str, Engine]:
    import ctranslate2

    if (
        compute := {"fp32": "float32", "bf16": "bfloat16", "int8": "int8"}[precision]
    ) not in ctranslate2.get_supported_compute_types("cpu"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(bert.name_or_path).convert(folder, force=True)
        encoder = ctranslate2.Encoder(folder, compute_type=compute, intra_threads=torch.get_num_threads())

    def run(batch: Arrays) -> np.ndarray:
        rows = zip(batch["input_ids"].tolist(), batch["attention_mask"].sum(1), strict=True)
        return np.array(encoder.forward_batch([ids[:length] for ids, length in rows]).last_hidden_state)

    return {"CTranslate2": lambda batches: list(map(run, batches))}


ENGINES = (onnx_runtime, open_vino, c_translate2)
