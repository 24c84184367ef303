"""TRL's trainers on SmolLM2, with us and without: python -m benchmarks.trainers [sft] [qlora] [dpo] [losses]"""

import copy
import functools
import itertools
import sys
import tempfile
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import ragged_compile
from benchmarks import workload
from benchmarks.timing import interleave, peak_bytes

STEPS = 3
# TRL's defaults, but for bf16, which most processors only emulate.
SETTINGS = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}


def _model(kind: str) -> Any:
    load = functools.partial(AutoModelForCausalLM.from_pretrained, workload.SMOLLM2, dtype=torch.float32)
    if kind != "qlora":
        return load()
    import peft

    quantized = load(quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"))
    return peft.get_peft_model(quantized, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))


def _trainer(kind: str, is_compiled: bool, folder: str, **settings: Any) -> Any:
    model, texts = _model(kind), workload.corpus()
    model = ragged_compile.compile(model, strict=True) if is_compiled else model
    settings = {"output_dir": folder, "max_length": workload.MAX_TOKENS} | SETTINGS | settings
    common = {"processing_class": AutoTokenizer.from_pretrained(workload.SMOLLM2)}
    if kind != "dpo":
        return trl.SFTTrainer(
            model, trl.SFTConfig(**settings), train_dataset=Dataset.from_dict({"text": texts}), **common
        )
    pairs = Dataset.from_dict({"prompt": ["Explain this:\n"] * 700, "chosen": texts[:700], "rejected": texts[700:1400]})
    config = trl.DPOConfig(**settings, per_device_train_batch_size=4)  # which is 8 sequences, as in SFT
    return trl.DPOTrainer(model, copy.deepcopy(model), config, train_dataset=pairs, **common)


def _steps(trainer: Any) -> list[Any]:
    """The trainer's own steps, taken out of its loop so that two trainers can take turns."""
    trainer.model.gradient_checkpointing_enable({"use_reentrant": False})
    trainer.create_optimizer()
    trainer.current_gradient_accumulation_steps = 1
    rows, size = iter(trainer.train_dataset), trainer.args.per_device_train_batch_size

    def step(batch: Any) -> None:
        trainer.training_step(trainer.model, dict(batch))
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0)
        trainer.optimizer.step()
        trainer.model.zero_grad(set_to_none=False)

    batches = [trainer.data_collator(list(itertools.islice(rows, size))) for _ in range(STEPS)]
    step(trainer.data_collator(sorted(trainer.train_dataset, key=lambda row: len(str(row)))[::20][:2]))
    return [functools.partial(step, batch) for batch in batches]


def speed(kind: str, folder: str) -> None:
    trainers = {"eager": _trainer(kind, False, folder), "ragged_compile": _trainer(kind, True, folder)}
    if kind == "sft":
        trainers["TRL's padding-free mode"] = _trainer(kind, False, folder, padding_free=True, max_length=None)
        cut = trainers["eager"].train_dataset
        trainers["TRL's padding-free mode"].train_dataset = cut
    runs = {name: _steps(trainer) for name, trainer in trainers.items()}
    print(
        f"{kind}: {workload.real_share([run.args[0] for run in runs['eager']]):.0%} real tokens, {STEPS} steps",
        flush=True,
    )
    times = interleave(runs, rounds=1)
    for name, (own,) in times.items():
        memory = f"   peak {peak_bytes(runs[name][0]) / 2**20:5.0f} MiB" if kind == "sft" else ""
        print(f"  {name:26}{own / STEPS:6.1f} s a step {times['eager'][0] / own:6.2f}x{memory}", flush=True)
    print(" ", ragged_compile.stats(trainers["ragged_compile"].model))


def losses(folder: str) -> None:
    curves = []
    for is_compiled in (False, True):
        trainer = _trainer(
            "sft", is_compiled, folder, max_steps=50, max_length=48, per_device_train_batch_size=2, logging_steps=1
        )
        trainer.callback_handler.callbacks = trainer.callback_handler.callbacks[:1]  # not the one that prints
        trainer.train()
        curves.append(torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry]))
    packed = ragged_compile.stats(trainer.model).packed_calls
    print(f"{len(curves[0])} steps, {packed} packed: losses within {(curves[0] - curves[1]).abs().max():.1e}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for case in sys.argv[1:] or ("sft", "qlora", "dpo", "losses"):
            losses(scratch) if case == "losses" else speed(case, scratch)
