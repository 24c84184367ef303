"""TRL's trainers with their default settings, each against the same run uncompiled."""

import copy
import importlib
import random

import pytest
import torch

import ragged_compile
from tests.support.checks import compiled_copy, work_of
from tests.support.marks import slow_except
from tests.support.models import DECODER, stock

pytestmark = pytest.mark.thorough

trl, peft, datasets, transformers = map(pytest.importorskip, ("trl", "peft", "datasets", "transformers"))

WORDS = [f"w{number}" for number in range(90)]
SETTINGS = dict(
    max_steps=2, per_device_train_batch_size=8, use_cpu=True, bf16=False, learning_rate=1e-3, logging_steps=1
)
SETTINGS |= dict(save_strategy="no", report_to=[], disable_tqdm=True)


@pytest.fixture(autouse=True)
def with_gradients(fresh_state):
    with torch.enable_grad():
        yield


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(
        models.WordLevel({word: at for at, word in enumerate(["<pad>", "</s>", "<unk>", *WORDS])}, "<unk>")
    )
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")


def texts(seed, lengths=(60, 3, 5, 4, 9, 2, 6, 3)):
    return [" " + " ".join(random.Random(seed + length).choices(WORDS, k=length)) for length in lengths]


def trainer_of(kind, model, folder, lora=False, **settings):
    torch.manual_seed(0)
    settings = SETTINGS | settings | {"output_dir": folder}
    common = {"model": model, "processing_class": tokenizer()}
    if lora:
        common["peft_config"] = peft.LoraConfig(r=2, task_type="SEQ_CLS" if kind == "reward" else "CAUSAL_LM")
    data = datasets.Dataset.from_dict
    if kind == "sft":
        own = data({"text": texts(0)})
        return trl.SFTTrainer(args=trl.SFTConfig(**settings), train_dataset=own, eval_dataset=own, **common)
    if kind == "grpo":
        config = trl.GRPOConfig(**settings, num_generations=2, max_completion_length=3)

        def reward(completion_ids, **unused):
            return [float(ids[0]) for ids in completion_ids]

        return trl.GRPOTrainer(
            args=config, reward_funcs=reward, train_dataset=data({"prompt": texts(0, [40, 3, 4, 2])}), **common
        )
    pairs = data({"prompt": texts(0, [2] * 8), "chosen": texts(1), "rejected": texts(2)})
    if kind == "reward":
        return trl.RewardTrainer(args=trl.RewardConfig(**settings), train_dataset=pairs, **common)
    reference = None if lora else copy.deepcopy(model)
    return trl.DPOTrainer(args=trl.DPOConfig(**settings), ref_model=reference, train_dataset=pairs, **common)


def model_for(kind):
    auto, settings = "AutoModelForCausalLM", DECODER | {"eos_token_id": 1, "num_hidden_layers": 1, "hidden_size": 64}
    return stock("llama", "AutoModelForSequenceClassification" if kind == "reward" else auto, **settings, num_labels=1)


def history(trainer):
    names = "loss", "grad_norm", "eval_loss"
    return torch.tensor([entry[name] for entry in trainer.state.log_history for name in names if name in entry])


def assert_same_run(kind, folder, tolerance=1e-3, **settings):
    eager = model_for(kind)
    models = compiled_copy(eager), eager
    trainers = [trainer_of(kind, model, folder, **settings) for model in models]
    work = []
    for trainer in trainers:
        torch.manual_seed(0)
        work.append(work_of(trainer.train).linear)
    torch.testing.assert_close(*map(history, trainers), rtol=tolerance, atol=tolerance / 10)
    assert work[0] < 0.6 * work[1] and ragged_compile.stats(models[0]).packed_calls >= 2
    return models[0]


@pytest.mark.parametrize(
    "case",
    slow_except(
        [f"{kind}{how}" for kind in ("sft", "dpo", "reward", "grpo") for how in ("", " lora")], "sft", "dpo lora"
    ),
)
def test_a_trainer(case, tmp_path):
    assert_same_run(case.split()[0], tmp_path, lora="lora" in case)


@pytest.mark.slow
def test_checkpoints_that_are_switched_on_at_each_step_compile_once(tmp_path):
    assert ragged_compile.stats(assert_same_run("dpo", tmp_path, max_steps=4)).graphs == 1


def test_the_head_scores_only_the_labelled_rows_of_a_compiled_model(tmp_path, monkeypatch):
    function, seen = importlib.import_module("trl.kernels").ChunkedLogProbFunction, []
    monkeypatch.setattr(function, "apply", lambda *given, own=function.apply: seen.append(len(given[0])) or own(*given))
    for model in compiled_copy(model_for("sft")), model_for("sft"):
        trainer_of("sft", model, tmp_path, max_steps=1).train()
    assert seen == [92, 8 * 60]


HABITS = {
    "reentrant checkpoints": {"gradient_checkpointing_kwargs": {"use_reentrant": True}},
    "no checkpoints": {"gradient_checkpointing": False},
    "bf16": {"bf16": True, "tolerance": 5e-2},
    "accumulation and evaluation": {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 1},
}


@pytest.mark.parametrize("habit", slow_except(HABITS, "accumulation and evaluation"))
def test_a_trainers_habits(habit, tmp_path):
    assert_same_run("sft", tmp_path, **HABITS[habit])


@pytest.mark.slow
def test_resuming(tmp_path):
    eager, settings = model_for("sft"), {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    trainer_of("sft", compiled_copy(eager), tmp_path / "first", **settings).train()
    resumed = trainer_of("sft", model := compiled_copy(model_for("sft")), tmp_path / "second", **settings)
    resumed.train(resume_from_checkpoint=str(tmp_path / "first" / "checkpoint-2"))
    (whole := trainer_of("sft", eager, tmp_path / "third", **settings)).train()
    torch.testing.assert_close(history(resumed), history(whole), rtol=1e-3, atol=1e-4)
    assert ragged_compile.stats(model).packed_calls == 2


def test_compiling_and_restoring_once_the_trainer_is_made(tmp_path):
    trainer = trainer_of("sft", model := model_for("sft"), tmp_path)
    ragged_compile.compile(model, compiler="eager", strict=True)
    trainer.train()
    assert ragged_compile.stats(model).packed_calls == 2
    ragged_compile.restore(model)
    assert not work_of(trainer.train).runs
