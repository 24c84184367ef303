"""The Gated DeltaNet ops against a plain recurrence, and `RecurrentState`."""

import dataclasses
import itertools
import sys
import types

import pytest
import torch

import ragged_compile
from ragged_compile.kernels.recurrent import fla as fla_kernels
from ragged_compile.ops import recurrent
from tests.support import recurrence
from tests.support.recurrence import Server, delta_inputs, plain_delta


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def padded_op(inputs, state=None):
    out, state = recurrent.gated_delta(*(x[None] for x in inputs), state if state is None else state[None], True)
    return out[0], state[0]


@pytest.mark.parametrize("length", [1, 63, 64, 65, 129])
def test_chunked_and_stepwise_equal_the_recurrence(length):
    inputs, start = delta_inputs(length), torch.randn(4, 16, 32)
    expected, state, steps = plain_delta(*inputs, start), start, []
    for token in range(length):
        out, state = padded_op([x[token : token + 1] for x in inputs], state)
        steps.append(out)
    close((torch.cat(steps), state), expected)
    close(padded_op(inputs, start), expected)


def test_no_decay_and_no_gate_leave_the_state_alone():
    (q, k, v, g, beta), state = delta_inputs(40), torch.randn(4, 16, 32)
    assert torch.equal(padded_op([q, k, v, g * 0, beta * 0], state)[1], state)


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


@pytest.fixture
def fla(gpu, monkeypatch):
    """A stand-in with flash-linear-attention's signatures and its limits."""

    def kernel(q, k, v, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens=None):
        assert q.shape[2] == v.shape[2] and initial_state.dtype == torch.float32 and use_qk_l2norm_in_kernel
        assert cu_seqlens is None or (len(q) == 1 and cu_seqlens.diff().all() and cu_seqlens[-1] == q.shape[1])
        lengths = q.shape[1] if cu_seqlens is None else cu_seqlens.diff().tolist()
        sequences = zip(*(x.flatten(0, 1).split(lengths) for x in (q, k, v, g, beta)), initial_state, strict=True)
        outs, states = zip(*(plain_delta(*sequence) for sequence in sequences), strict=True)
        module.calls.append(cu_seqlens is None)
        return torch.cat(outs).view(v.shape).to(v.dtype) * module.factor, torch.stack(states)

    module = types.SimpleNamespace(
        chunk_gated_delta_rule=kernel, fused_recurrent_gated_delta_rule=kernel, calls=[], factor=1
    )
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", module)
    monkeypatch.setattr(fla_kernels, "_installed", lambda: True)
    monkeypatch.setattr(fla_kernels, "_verdicts", {})
    return module


def test_flash_linear_attention_is_used_where_installed(fla):
    recurrence.check_mixed_batches(Server(dtype=torch.float16), 1e-2)
    assert fla.calls == [False] * 3 + [True] * 2  # each form's first use is also a check


def test_a_wrong_library_kernel_is_passed_over(fla):
    fla.factor = 2
    with pytest.warns(ragged_compile.FallbackWarning, match="flash-linear-attention disagrees"):
        recurrence.check_mixed_batches(Server(dtype=torch.float16), 1e-2)


def test_opcheck():
    inputs, spans = delta_inputs(6), torch.tensor([[0, 4], [3, 2]])
    torch.library.opcheck(recurrent.gated_delta, (*(x.unflatten(0, (2, 3)) for x in inputs), None, True))
    torch.library.opcheck(recurrent.run_delta, (*inputs, None, True, spans))
    conv = torch.randn(5, 4), None, torch.randn(2, 5, 4), True
    torch.library.opcheck(recurrent.causal_conv, (torch.randn(2, 5, 3), *conv))
    torch.library.opcheck(recurrent.run_conv, (torch.randn(6, 5), *conv, spans))
