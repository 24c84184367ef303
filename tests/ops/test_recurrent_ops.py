"""The Gated DeltaNet ops against a plain recurrence."""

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


@pytest.fixture
def fla(gpu, monkeypatch):
    """A stand-in with flash-linear-attention's signatures and its limits."""

    def kernel(
        q,
        k,
        v,
        g,
        beta,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        cu_seqlens=None,
        **host,
    ):
        assert cu_seqlens is None or torch.equal(cu_seqlens, host["cu_seqlens_cpu"])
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
    return module


def test_flash_linear_attention_is_used_where_installed(fla):
    recurrence.check_mixed_batches(Server(dtype=torch.float16), 1e-2)
    assert fla.calls == [False] * 3 + [True] * 2  # each form's first use is also a check


def test_a_wrong_library_kernel_is_passed_over(fla):
    fla.factor = 2
    with pytest.warns(ragged_compile.FallbackWarning, match="flash-linear-attention kernel disagrees"):
        recurrence.check_mixed_batches(Server(dtype=torch.float16), 1e-2)


def test_opcheck():
    inputs, spans = delta_inputs(6), torch.tensor([[0, 4], [3, 2]])
    torch.library.opcheck(recurrent.gated_delta, (*(x.unflatten(0, (2, 3)) for x in inputs), None, True))
    torch.library.opcheck(recurrent.run_delta, (*inputs, None, True, spans))
    conv = torch.randn(5, 4), None, torch.randn(2, 5, 4), True
    torch.library.opcheck(recurrent.causal_conv, (torch.randn(2, 5, 3), *conv))
    torch.library.opcheck(recurrent.run_conv, (torch.randn(6, 5), *conv, spans))
