"""Each feature through each interface, against eager in the same precision, with one axis changed at a time.

python -m benchmarks.wide [WORD...]   runs the cells whose names hold one of the words
"""

import copy
import functools
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

import ragged_compile
from benchmarks import workload
from benchmarks.timing import interleave, ratio, seconds

Cell = Callable[[], tuple[Callable[[], Any], Callable[[], Any]]]  # It returns eager's call and ours.
TEXTS, SECONDS_A_CELL = workload.corpus(), 3.0
CUT = {"padding": True, "truncation": True, "return_tensors": "pt"}
SMALL = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1024, "num_hidden_layers": 4}


def in_precision(model: Any, precision: str) -> Any:
    if precision in ("fp32", "bf16"):
        return model.to(torch.float32 if precision == "fp32" else torch.bfloat16)
    from torchao import quantization

    kinds = {"int8": "Int8DynamicActivationInt8WeightConfig", "int8 weights": "Int8WeightOnlyConfig"}
    quantization.quantize_(model.float(), getattr(quantization, kinds[precision])())
    return model


def _pair(eager: Any, call: Callable[[Any], Any], compile: Any = ragged_compile.compile) -> Any:
    return functools.partial(call, eager), functools.partial(call, compile(copy.deepcopy(eager)))


def _lengths(sequences: int, tokens: int) -> list[int]:
    return [tokens, *(1 + (at * 37) % tokens * 2 // 3 for at in range(1, sequences))]


def encoder(precision: str = "fp32", sequences: int = 32, tokens: int = 64, **how: Any) -> Any:
    model, batch = AutoModel.from_pretrained(workload.MINILM), workload.synthetic(_lengths(sequences, tokens))
    return _pair(in_precision(model, precision), lambda model: model(**batch).last_hidden_state[:, 0], **how)


def _small(auto: Any, family: str, **settings: Any) -> Any:
    torch.manual_seed(0)
    return auto.from_config(AutoConfig.for_model(family, **SMALL | {"vocab_size": 20000, "pad_token_id": 0} | settings))


def untuned(family: str, sequences: int = 32, tokens: int = 64, **settings: Any) -> Any:
    batch = workload.synthetic(_lengths(sequences, tokens))
    del batch["token_type_ids"]
    return _pair(_small(AutoModel, family, **settings).eval(), lambda model: model(**batch).last_hidden_state[:, 0])


def generating(load: Callable[[], Any], name: str, precision: str = "fp32", prompts: int = 8, **settings: Any) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right" if "t5" in name else "left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    given = tokenizer(TEXTS[:prompts], max_length=64, **CUT) | {"min_new_tokens": 16, "max_new_tokens": 16}
    given |= {"do_sample": False, "pad_token_id": tokenizer.pad_token_id} | settings
    return _pair(in_precision(load(), precision), lambda model: model.generate(**given))


def library(kind: str) -> Any:
    import sentence_transformers

    if kind == "encode":
        return _pair(sentence_transformers.SentenceTransformer(workload.MINILM), lambda x: x.encode(TEXTS[:64]))
    if kind == "predict":
        pairs = workload.pairs(TEXTS[:64])
        return _pair(sentence_transformers.CrossEncoder(workload.RERANKER), lambda x: x.predict(pairs))
    pipeline = transformers.pipeline("text-classification", workload.RERANKER)
    return _pair(pipeline, lambda x: x(TEXTS[:32], batch_size=32, truncation=True))


def training(precision: str) -> Any:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(workload.MINILM).train()
    batch = workload.synthetic(_lengths(16, 64)) | {"labels": torch.arange(16) % 2}

    @torch.enable_grad()
    def step(model: Any) -> None:
        with torch.autocast("cpu", enabled=precision == "bf16"):
            loss = model(**batch).loss
        loss.backward()

    return _pair(model, step)


def trainer() -> Any:
    model = transformers.AutoModelForTokenClassification.from_pretrained(workload.MINILM)
    batch, folder = workload.synthetic(_lengths(16, 64)), tempfile.TemporaryDirectory()
    batch["labels"] = (batch["input_ids"] % 2).masked_fill(batch["attention_mask"] == 0, -100)
    rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)] * 4

    @torch.enable_grad()
    def train(model: Any) -> None:
        quiet: Any = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
        settings = transformers.TrainingArguments(
            folder.name, per_device_train_batch_size=16, num_train_epochs=1, use_cpu=True, **quiet
        )
        own = transformers.Trainer(model, settings, train_dataset=rows)
        own.remove_callback(transformers.PrinterCallback)
        own.train()

    return _pair(model, train)


def recurrent_state(sequences: int, tokens: int) -> Any:
    from transformers.models.qwen3_next import modeling_qwen3_next as reference

    lengths, state = torch.tensor(_lengths(sequences, tokens)), ragged_compile.RecurrentState(sequences)
    padded = [
        *torch.randn(3, sequences, tokens, 4, 64),
        -torch.rand(sequences, tokens, 4),
        torch.rand(sequences, tokens, 4),
    ]
    packed, pool = [x[torch.arange(tokens) < lengths[:, None]] for x in padded], torch.randn(sequences, 4, 64, 64)
    layout = [0, *lengths.cumsum(0).tolist()], list(range(sequences)), (lengths + 9).tolist()
    rule = reference.torch_chunk_gated_delta_rule if tokens > 1 else reference.torch_recurrent_gated_delta_rule
    settings = {"initial_state": pool.clone(), "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return functools.partial(rule, *padded, **settings), lambda: (state.plan(*layout), state.run(*packed, pool))


def attention_state(sequences: int, tokens: int) -> Any:
    lengths, state = torch.tensor(_lengths(sequences, tokens)), ragged_compile.AttentionState(6, 64)
    keep, padded = torch.arange(tokens) < lengths[:, None], torch.randn(3, sequences, tokens, 6, 64)
    packed, offsets = padded[:, keep], [0, *lengths.cumsum(0).tolist()]
    eager = functools.partial(F.scaled_dot_product_attention, *padded.transpose(2, 3), keep[:, None, None])
    return eager, lambda: (state.plan(offsets), state.run(*packed))


def _smollm2() -> Any:
    return AutoModelForCausalLM.from_pretrained(workload.SMOLLM2)


def _gpt2() -> Any:
    return AutoModelForCausalLM.from_pretrained(workload.DISTILGPT2)


_cell, _FLAN = functools.partial, "google/flan-t5-small"
_MIXTURE = {"num_key_value_heads": 2, "num_local_experts": 8, "use_cache": False}
CELLS: dict[str, Cell] = {
    **{f"MiniLM, {kind}": _cell(encoder, kind) for kind in ("fp32", "bf16", "int8", "int8 weights")},
    **{f"MiniLM, one query, {kind}": _cell(encoder, kind, 1, 16) for kind in ("fp32", "bf16", "int8", "int8 weights")},
    "MiniLM, 512 sequences of 16": _cell(encoder, sequences=512, tokens=16),
    "MiniLM, by the backend": _cell(encoder, compile=_cell(torch.compile, backend="ragged")),
    **{kind: _cell(library, kind) for kind in ("encode", "predict", "pipeline")},
    "ModernBERT": _cell(untuned, "modernbert"),
    "ModernBERT, 4,096 tokens": _cell(untuned, "modernbert", 2, 4096),
    "Qwen3": _cell(untuned, "qwen3", num_key_value_heads=2, head_dim=64, use_cache=False),
    "Qwen3, one sequence of 4,096": _cell(untuned, "qwen3", 1, 4096, num_key_value_heads=2, use_cache=False),
    "DeBERTa": _cell(untuned, "deberta-v2", relative_attention=True, pos_att_type=["p2c", "c2p"]),
    "Mixtral": _cell(untuned, "mixtral", **_MIXTURE),
    **{
        f"SmolLM2 generate, {prompts} in {kind}": _cell(generating, _smollm2, workload.SMOLLM2, kind, prompts)
        for kind in ("fp32", "bf16", "int8", "int8 weights")
        for prompts in (1, 8)
    },
    "GPT-2 generate, sampling": _cell(generating, _gpt2, workload.DISTILGPT2, do_sample=True),
    "GPT-2 generate, 4 beams": _cell(generating, _gpt2, workload.DISTILGPT2, num_beams=4),
    "flan-t5 generate": _cell(generating, _cell(transformers.AutoModelForSeq2SeqLM.from_pretrained, _FLAN), _FLAN),
    "a hybrid's generate": _cell(generating, _cell(workload.small_hybrid, AutoModelForCausalLM), workload.DISTILGPT2),
    **{f"a training step, {kind}": _cell(training, kind) for kind in ("fp32", "bf16")},
    "Trainer, four steps": trainer,
    "RecurrentState, 32 of 256": _cell(recurrent_state, 32, 256),
    "RecurrentState, 32 decodes": _cell(recurrent_state, 32, 1),
    "RecurrentState, one decode": _cell(recurrent_state, 1, 1),
    "AttentionState, 32 of 256": _cell(attention_state, 32, 256),
    "AttentionState, one of 16": _cell(attention_state, 1, 16),
}


@torch.no_grad()
def measure(name: str) -> None:
    torch.compiler.reset()
    runs = dict(zip(("eager", "ours"), CELLS[name](), strict=True))
    interleave({"ours": runs["ours"]}, 2)
    rounds = max(1, min(200, int(SECONDS_A_CELL / 2 / seconds(runs["eager"]))))
    times = interleave(runs, rounds)
    eager = 1000 * statistics.median(times["eager"])
    print(f"{name:40}{ratio(times, 'eager', 'ours'):6.2f}x   eager {eager:9.2f} ms, {rounds} rounds", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("always", ragged_compile.FallbackWarning)
    for cell in CELLS:
        if not sys.argv[1:] or any(word in cell for word in sys.argv[1:]):
            measure(cell)
