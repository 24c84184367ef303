"""Each op's rule for missing elements holds on torch's own samples. `make fuzz` takes more of them."""

import json
import subprocess
import sys

import pytest
import torch

from ragged_compile.partial import dispatch, rules
from ragged_compile.partial.probe import prepare_partials
from tests.support.checks import lacks_rows
from tests.support.partial_samples import check_rules, own_samples
from tests.support.partials import partial_of


@pytest.fixture(autouse=True)
def prepared():
    prepare_partials()


@pytest.mark.thorough
def test_every_rule_on_torchs_samples():
    done = subprocess.run([sys.executable, "-m", "tests.support.partial_samples", "2"], capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (report["failures"], report["unchecked"]) == ({}, []) and report["ops"] > 200


def test_the_masking_ops():
    answered, failures = check_rules(own_samples())
    assert not failures and {"bmm", "gelu_backward", "nll_loss_forward", "masked_select"} <= answered.keys()


def test_the_samples_show_a_wrong_rule(monkeypatch):
    monkeypatch.setattr(rules, "rule_of", lambda op: rules._each)
    assert check_rules([(torch.flip, (torch.randn(3, 4), [0]), {})])[1]


def test_a_long_chain_is_finished(monkeypatch):
    monkeypatch.setattr(dispatch, "LONGEST_CHAIN", 20)
    x, lacking = partial_of(torch.zeros(2, 3), torch.tensor([[False], [True]])), []
    for _ in range(30):
        lacking.append(lacks_rows(x := x + 1))
    assert lacking == [True] * 19 + [False] * 11 and x.tolist() == [[30] * 3] * 2
