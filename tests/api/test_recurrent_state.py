"""`RecurrentState`."""

import dataclasses
import itertools

import pytest
import torch

from ragged_compile import RecurrentState
from tests.support import recurrence
from tests.support.recurrence import Server, delta_inputs


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_splitting_a_sequence_and_carrying_both_states_equals_one_pass():
    whole, parts = Server(), Server()
    parts.weight, inputs, outs = whole.weight, whole.inputs(70), []
    whole.state.plan([0, 70], [2], [70])
    for start, end in itertools.pairwise([0, 2, 3, 41, 70]):
        parts.state.plan([0, end - start], [2], [end], [True])
        outs.append(parts.layer(*(x[start:end] for x in inputs)))
    close([torch.cat(each) for each in zip(*outs, strict=True)], list(whole.layer(*inputs)))
    close((parts.histories[2], parts.states[2]), (whole.histories[2], whole.states[2]))


@pytest.mark.parametrize("bounds", [{}, {"max_segments": 8}])
def test_history_and_state_restart_at_each_segment(bounds):
    recurrence.check_mixed_batches(Server(**bounds))


def test_nan_stays_in_its_sequence():
    server = Server()
    inputs = server.inputs(45)
    for x in inputs:
        x[3:5] = torch.nan
    server.state.plan([0, 3, 5, 45], [0, 1, 2], [3, 2, 40])
    for out in server.layer(*inputs):
        assert out.flatten(1).isnan().any(1).nonzero().flatten().tolist() == [3, 4]


@pytest.mark.parametrize(
    "rows, expected",  # (seq_len, query length, flag) behind one ordinary decode
    [
        ([(1, 1, True)], (1, 1, 1, 1, (True, False))),
        ([(65, 1, True)], (2, 0, 2, 0, None)),
        ([(0, 0, True)], (2, 0, 1, 0, None)),
        ([(1, 1, None)], (2, 0, 2, 0, None)),
        ([(1, 1, True), (0, 0, False), (0, 0, False)], (1, 1, 1, 1, (True, False, False, False))),
        ([(5, 5, True), (9, 1, False)], (1, 2, 1, 6, (True, False, True))),
    ],
)
def test_the_split_into_decodes_and_prefills(rows, expected):
    server, (totals, lengths, flags) = Server(), map(list, zip((100, 1, False), *rows, strict=True))
    for slot, (total, length) in enumerate(zip(totals, lengths, strict=True)):
        if total > length:  # the others hold a leftover
            server.histories[slot].normal_(), server.states[slot].normal_()
    slots = [slot if length else -1 for slot, length in enumerate(lengths)]
    assert (
        dataclasses.astuple(server.check(lengths, slots, totals, None if None in flags else flags, filler=2))
        == expected
    )


def test_spare_rows_at_the_end_count_as_no_work():
    split = Server().check([1, 1, 4], [0, -1, -1], [1, 1, 4])
    assert (split.num_prefills, split.num_decode_tokens, split.num_prefill_tokens) == (0, 1, 0)


def test_one_captured_graph_serves_every_decode_batch(gpu):
    server = Server(max_segments=4)
    recurrence.check_captured_decodes(server, gpu.capture_as_user)
    server.state.plan([0, 4], [0], [4])
    with pytest.raises(RuntimeError, match="a plan of decodes alone"):
        inputs = server.inputs(4)
        gpu.capture_as_user(lambda: server.layer(*inputs))


@pytest.mark.parametrize(
    "plan, message",
    [
        (([0, 1, 2], [1, 1], [1, 1]), "rows 0 and 1 both have slot 1"),
        (([0, 1, 2], [1, 6], [1, 1]), "slot 6, outside 0 to 5"),
        (([0, 1, 2], [1, -2], [1, 1]), "slot -2"),
        (([0, 1, 4], [1, 2], [1, 2]), "3 tokens, more than its seq_lens of 2"),
        (([0, 1, 2], [1], [1, 1]), "slots has 1 entries"),
        (([1, 2], [1], [1]), "start at 0"),
        (([0, 1], [1], [1], [1.0]), "is_prefilling must be"),
    ],
)
def test_a_bad_plan_leaves_the_states_and_the_last_plan(plan, message):
    server = Server()
    server.state.plan(torch.tensor([0, 2]), torch.tensor([4]), torch.tensor([2]), torch.tensor([True]))
    with pytest.raises((ValueError, TypeError), match=message):
        server.state.plan(*plan)
    with pytest.raises(ValueError, match="the states have shape"):
        server.state.run(*delta_inputs(2), server.states[:5])
    assert server.states.isnan().all()
    server.layer(*server.inputs(2))
    assert server.states.flatten(1).isfinite().all(1).tolist() == [False] * 4 + [True, False]


@pytest.mark.parametrize("gate", [-1e4, -1e9, -torch.inf])
def test_a_gate_that_resets_the_state_does_so_in_a_prefill_too(gate):
    state, pools, steps = RecurrentState(1), torch.zeros(2, 1, 1, 4, 4), []
    inputs = *torch.randn(3, 20, 1, 4), -torch.rand(20, 1).index_fill(0, torch.tensor([3]), -gate), torch.rand(20, 1)
    for at in range(20):
        state.plan([0, 1], [0], [at + 1])
        steps.append(state.run(*(x[at : at + 1] for x in inputs), pools[0]))
    state.plan([0, 20], [0], [20])
    close((state.run(*inputs, pools[1]), pools[1]), (torch.cat(steps), pools[0]))
