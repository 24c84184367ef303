"""Each rule packs its op, and random graphs of all kinds of op match eager."""

import json
import random
import subprocess
import sys

import pytest
import torch

import ragged_compile
from ragged_compile.ops import unpack
from ragged_compile.ops.eager_calls import eagerly
from ragged_compile.ops.experts import expert_matmul
from ragged_compile.passes import rules
from ragged_compile.passes.graph.nodes import packet
from tests.passes.test_needed_rows import READ_EVERY_ROW, READ_SOME_ROWS
from tests.support.checks import check_packs, compiled_copy, real_of, run_both
from tests.support.marks import slow_except
from tests.support.models import Encoder, batch_of, batches, causal, key_mask
from tests.support.ops import ACROSS_TOKENS, PER_TOKEN, is_a_quantizers


def chain(ops):
    def run(x, keep):
        for op in ops:
            x = op(x, keep)
        return x

    return run


@pytest.mark.parametrize("name", PER_TOKEN)
@pytest.mark.usefixtures("without_dynamo")
def test_a_per_token_op_runs_packed(name, rewrites):
    check_packs(Encoder(head=PER_TOKEN[name], layers=1), batches(), strict=True)
    targets = [node.target for part in rewrites[0][1].children() for node in part.graph.nodes]
    assert targets.count(unpack.unpack) == 1


def test_every_rule_has_a_case(rewrites):
    def head(x, keep):
        return [op(x, keep) for op in PER_TOKEN.values()]

    check_packs(Encoder(head=head, layers=1), batches()[:1])
    packed = rewrites[0][0].packed
    exercised = {node.target for node in packed} | {packet(node) for node in packed}
    assert {op for op in rules.RULES if not is_a_quantizers(op)} - exercised == {
        expert_matmul,
        torch.ops.ragged.drop.default,
        torch.ops.aten._int_mm,
        eagerly,
    }  # see test_architectures, test_training, test_torchao, test_trainers, test_quantizers


@pytest.mark.thorough
def test_every_rule_holds_on_torchs_own_samples():
    done = subprocess.run([sys.executable, "-m", "tests.support.rule_samples", "16"], stdout=subprocess.PIPE)
    result = json.loads(done.stdout)
    assert (result["failures"], result["unchecked"]) == ([], []) and result["axes"] > 1000


@pytest.mark.parametrize("name", ACROSS_TOKENS)
@pytest.mark.usefixtures("without_dynamo")
def test_an_op_across_tokens_keeps_eagers_values(name):
    # Every size is 4 or a multiple of it, so an axis that was matched by size would be mistaken.
    keep = torch.tensor([[1, 1, 1, 1], [1, 0, 0, 0], [0, 1, 0, 1], [0, 0, 1, 1]]).bool()
    check_packs(Encoder(between=ACROSS_TOKENS[name]), [batch_of(keep)], entry="backend", share=0.85)


def random_keep(rng):
    rows, columns = rng.choice([1, 2, 4, 5]), rng.choice([4, 5, 9, 32])
    keep = torch.rand(rows, columns) < rng.choice([0.2, 0.6, 0.9])
    side = rng.choice(["holes", "left", "right"])
    keep = keep if side == "holes" else keep.sort(1, descending=side == "right").values
    return keep | (torch.arange(columns) == rng.choice([0, columns - 1])) & ~keep.any(1, keepdim=True)


@pytest.mark.filterwarnings("ignore:.*no-rule")  # reinterpreting can put tokens into a linear layer's features
@pytest.mark.parametrize("seed", slow_except(range(24), *range(6)))
@pytest.mark.thorough
def test_random_graphs_match_eager(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def ops(across):
        picked = rng.sample(list(PER_TOKEN.values()), 2) + rng.sample(list(ACROSS_TOKENS.values()), across)
        return rng.sample(picked, len(picked))

    heads = [*READ_SOME_ROWS.values(), *READ_EVERY_ROW.values()]
    last = [rng.choice(heads)] if rng.random() < 0.6 else []
    head_ops = ops(across=int(rng.random() < 0.3)) + last
    model = Encoder(rng.choice([key_mask, causal]), chain(ops(rng.choice([0, 1, 2]))), chain(head_ops))
    compiled = compiled_copy(model, rng.choice(["compile", "compile", "backend"]))
    given = [batch_of(random_keep(rng)) for _ in range(3)]
    is_scrambled = READ_EVERY_ROW["reshaped-across-tokens"] in head_ops  # Its padding then lies in other places.
    run_both(model, compiled, given, None if is_scrambled else real_of, tolerance=2e-3)

    stats = ragged_compile.stats(compiled)
    reads_all = {*ACROSS_TOKENS.values(), *READ_EVERY_ROW.values()}
    assert set(stats.fallbacks) <= {"all-rows-needed", "no-rule", "nothing-to-skip"}
    full = stats.fallbacks.get("nothing-to-skip", 0)
    assert stats.packed_calls + full == len(given) or not reads_all.isdisjoint(head_ops)
