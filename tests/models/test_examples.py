"""Runs each example. Those that take options skip Inductor here, which test_pieces.py covers."""

import importlib
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks import workload
from tests.support.marks import slow_except

pytestmark = pytest.mark.thorough

EXPECTED = {
    "attention_state": ["matches: True"],
    "continuous_batching": ["each alone: True"],
    "debugging": ["0 of 1 attentions packed", "return x.mean(1)", "1 of 1 attentions packed", "+++ graph 1"],
    "demo": ["speed-up", "tokens saved"],
    "embed_and_rerank": ["France? -> Paris", "energy? -> The mitochondrion", "packed calls: [2, 2]"],
    "fine_tune": ["the loss fell", "packed steps: 10"],
    "generate": ["same tokens: True; computed 36 of 54"],
    "own_model": ["packed_calls=1", "It matches", "includes the pad rows"],
    "serving": ["served 8 requests, and compiled 0 more graphs"],
    "trl_sft": ["packed steps: 3"],
    "variable_resolution_vit": ["99 of 260 tokens computed", "It matches"],
}


def first_layer_of(load):
    def from_pretrained(kind, name, *args, config, **settings):
        config.num_hidden_layers = 1
        return load(kind, name, *args, config=config, **settings)

    return from_pretrained


NAMES = {path.stem for path in Path(__file__).parents[2].glob("examples/*.py")} - {
    "server",
    "sharded_training",
}  # see test_server.py, and below


@pytest.mark.parametrize("name", slow_except(sorted(NAMES), *NAMES - {"fine_tune", "embed_and_rerank", "trl_sft"}))
def test_example(name, capsys, monkeypatch):
    monkeypatch.setattr(workload, "TEXTS", 8)
    monkeypatch.setattr(workload, "BATCH_SIZE", 4)
    if name in ("generate", "serving", "trl_sft"):  # what they print doesn't rest on the checkpoint's depth
        load = transformers.PreTrainedModel.from_pretrained.__func__
        monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(first_layer_of(load)))
    main = importlib.import_module(f"examples.{name}").main
    with torch.enable_grad():
        main(**{"compiler": "eager"} if inspect.signature(main).parameters else {})
    printed = capsys.readouterr().out
    assert all(text in printed for text in EXPECTED[name]), printed


@pytest.mark.slow
def test_the_torchrun_example():
    command = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", "2"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*command, "-m", "examples.sharded_training"], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.stdout.count("packed steps: 3") == 2, done.stderr[-3000:]
