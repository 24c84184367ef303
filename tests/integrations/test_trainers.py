"""Real trainers, each against the same run uncompiled."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ragged_compile
from benchmarks import workload
from tests.support.checks import assert_same, compiled_copy

pytestmark = pytest.mark.thorough

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

NO_DROPOUT = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, num_hidden_layers=1)
QUIET = dict(use_cpu=True, logging_steps=1, report_to=[], disable_tqdm=True, save_strategy="no")
TEXTS = [" ".join(text.split()[: 2 + 5 * (at % 4)]) for at, text in enumerate(workload.corpus()[:50])]


@pytest.fixture(autouse=True)
def with_gradients(fresh_state):
    with torch.enable_grad():
        yield


def losses_of(trainer):
    trainer.train()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def test_fifty_steps_of_trainer_follow_eagers_loss_curve(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.MINILM)
    eager = transformers.AutoModelForSequenceClassification.from_pretrained(workload.MINILM, **NO_DROPOUT)
    eager.bert.embeddings.word_embeddings.requires_grad_(False)  # most of the optimiser's time
    data = [tokenizer(text) | {"label": int(" the " in text)} for text in TEXTS[:20]]
    settings = transformers.TrainingArguments(
        tmp_path, max_steps=50, per_device_train_batch_size=4, learning_rate=1e-3, **QUIET
    )
    model = compiled_copy(eager)
    trainers = [
        transformers.Trainer(each, settings, train_dataset=data, processing_class=tokenizer) for each in (model, eager)
    ]
    actual, expected = map(losses_of, trainers)
    assert_same(actual, expected, tolerance=2e-3)
    assert len(actual) == 50 and actual[-10:].mean() < 0.7 * actual[:10].mean()
    assert ragged_compile.stats(model).packed_calls == 50

    trainers[0].save_model()
    assert not any(b"ragged_compile" in file.read_bytes() for file in tmp_path.iterdir())
    assert_same(type(eager).from_pretrained(tmp_path).state_dict(), model.state_dict(), tolerance=0)


def test_sentence_transformer_trainer_with_a_cached_contrastive_loss(tmp_path):
    st, datasets = pytest.importorskip("sentence_transformers"), pytest.importorskip("datasets")
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

    eager = st.SentenceTransformer(workload.MINILM, config_kwargs=NO_DROPOUT)
    model = ragged_compile.compile(copy.deepcopy(eager), compiler="eager", strict=True)
    pairs = datasets.Dataset.from_dict({"anchor": TEXTS[:24], "positive": TEXTS[25:49]})
    settings = st.SentenceTransformerTrainingArguments(
        str(tmp_path), max_steps=3, per_device_train_batch_size=8, **QUIET
    )

    def trainer(each):
        each.model_card_data.generate_widget_examples = False
        loss = CachedMultipleNegativesRankingLoss(each, mini_batch_size=4)
        return st.SentenceTransformerTrainer(each, settings, pairs, loss=loss)

    assert_same(losses_of(trainer(model)), losses_of(trainer(eager)), tolerance=2e-3)
    assert ragged_compile.stats(model).packed_calls >= 3 * 2 * 2 * 2  # steps, columns, mini-batches, passes


def run_two_ranks(module, *cases, folder):
    command, root = [sys.executable, "-m", f"tests.support.{module}", *cases], Path(__file__).parents[2]
    environment = (
        os.environ | {"OMP_NUM_THREADS": "1"} | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    )
    ranks = [subprocess.Popen([*command, rank, folder / "store"], cwd=root, env=environment) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_distributed_data_parallel_with_unlike_batches(tmp_path):
    run_two_ranks("ddp", folder=tmp_path)


def test_fsdp2_and_tensor_parallelism(tmp_path):
    run_two_ranks("sharded", "fsdp", "tensor_parallel", folder=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    ["one_rank_falls_back", "as_accelerate_shards", "checkpoints_and_mixed_precision", "inductor_and_evaluation"],
)
def test_fsdp2(case, tmp_path):
    run_two_ranks("sharded", case, folder=tmp_path)
