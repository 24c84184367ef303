"""`AttentionState`, eagerly, under torch.compile, and in the user's own graph."""

import gc
import itertools
import sys
import weakref

import pytest
import torch

import ragged_compile
from ragged_compile import AttentionState
from tests.support import plans
from tests.support.plans import assert_attends

CAPTURABLE = ["auto", "triton", "flash", "flashinfer"]


def offsets_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def operands(tokens, dtype=torch.float32, heads=2, kv_heads=1, head_dim=72):
    return [torch.randn(tokens, count, head_dim, dtype=dtype) for count in (heads, kv_heads, kv_heads)]


@pytest.fixture
def kernel(request, gpu):
    if request.param.startswith("flashinfer"):
        request.getfixturevalue("flashinfer")
    return request.param


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("bounds", [{}, dict(max_tokens=40, max_segments=4)])
def test_on_the_cpu(causal, bounds):
    state = AttentionState(2, 72, num_kv_heads=1, causal=causal, scale=0.2, **bounds)
    for lengths in ([10, 20], [0, 3, 0, 1], [], [40]):
        state.plan(offsets_of(lengths).long())
        q, k, v = operands(sum(lengths))
        assert_attends(state.run(q, k, v), q, k, v, lengths, causal, 1e-5, scale=0.2)


@pytest.mark.parametrize("kernel", [*CAPTURABLE, "torch", "flashinfer-fa3"], indirect=True)
@pytest.mark.parametrize("bounds", [{}, dict(max_tokens=40, max_segments=4)])
def test_on_every_kernel(kernel, bounds):
    state = AttentionState(2, 72, num_kv_heads=1, causal=True, kernel=kernel, **bounds)
    for lengths in ([10, 20], [1, 0, 9]):
        state.plan(offsets_of(lengths).tolist())
        q, k, v = operands(sum(lengths), torch.bfloat16)
        assert_attends(state.run(q, k, v), q, k, v, lengths, causal=True)


@pytest.mark.parametrize(
    ("backend", "bounds"),
    [("inductor", {}), ("aot_eager", dict(max_tokens=40, max_segments=4)), ("ragged", {})],
)
def test_under_torch_compile_new_layouts_need_no_new_graph(backend, bounds):
    state = AttentionState(2, 72, num_kv_heads=1, **bounds)
    layer = torch.compile(lambda q, k, v: state.run(q, k, v), backend=backend, fullgraph=True, dynamic=True)
    for index, lengths in enumerate(([10, 20], [3, 4, 5], [33], [9, 0, 9, 1])):
        state.plan(offsets_of(lengths))
        q, k, v = operands(sum(lengths))
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_attends(layer(q, k, v), q, k, v, lengths, tolerance=1e-5)


def captured(gpu, state, tensors, first):
    state.plan(offsets_of(first))
    state.run(*tensors)
    return gpu.capture_as_user(lambda: state.run(*tensors))


@pytest.mark.parametrize("kernel", CAPTURABLE, indirect=True)
@pytest.mark.parametrize("first", [[128] * 4, [3], []], ids=["largest", "small", "empty"])
@pytest.mark.thorough
def test_one_capture_serves_every_layout_within_the_bounds(gpu, kernel, first):
    state = AttentionState(1, 72, kernel=kernel, max_tokens=512, max_segments=4)
    tensors = operands(512, torch.bfloat16, heads=1)
    replay, out = captured(gpu, state, tensors, first)
    for lengths in ([100, 60, 30, 20], [100, 60, 30, 0], [190, 20, 0, 0], [7, 0, 0, 0], [], [128] * 4):
        for tensor in tensors:
            tensor.normal_()[sum(lengths) :] = torch.nan
        state.plan(offsets_of(lengths))
        replay()
        assert_attends(out, *tensors, lengths)


def test_spare_segments_have_length_zero():
    state = AttentionState(2, 8, max_tokens=64, max_segments=4)
    state.plan([0, 10, 30])
    assert state._static.plan.device_offsets[0].tolist() == [0, 10, 30, 30, 30]


@pytest.mark.parametrize("kernel", ["flashinfer"], indirect=True)
def test_each_bounded_state_owns_its_workspace_and_replanning_leaks_nothing(kernel, flashinfer):
    states = [AttentionState(2, 72, num_kv_heads=1, kernel=kernel, max_tokens=32, max_segments=2) for _ in range(2)]
    tensors, counts = operands(32, torch.float16), []
    for step in range(60):
        for state in states:
            state.plan([0, step % 30, 32])
            state.run(*tensors)
        if step in (9, 59):
            gc.collect()
            counts.append(sum(type(item) is torch.Tensor for item in gc.get_objects()))
    (module,) = flashinfer.values()
    assert len(module.workspaces) == 2 and counts[1] <= counts[0]
    table = weakref.ref(states[0]._static.table)
    del states, state
    gc.collect()
    assert table() is None


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([1, 5], "start at 0"),
        ([], "is empty"),
        ([0, 5, 3], "from 5 to 3 at index 2"),
        ([0, 17], "17 tokens, over max_tokens=16"),
        ([0, 1, 2, 3], "3 segments, over max_segments=2"),
        (torch.tensor([0.0, 4.0]), "int32 or int64"),
        (torch.tensor([[0, 4]]), "one axis"),
        ([0, 4.5], "list of ints"),
    ],
)
def test_a_bad_layout_is_refused_and_the_last_plan_stands(offsets, message):
    state = AttentionState(2, 72, num_kv_heads=1, max_tokens=16, max_segments=2)
    state.plan([0, 6, 16])  # exactly at both bounds
    with pytest.raises((TypeError, ValueError), match=message):
        state.plan(offsets)
    q, k, v = operands(16)
    assert_attends(state.run(q, k, v), q, k, v, [6, 10], tolerance=1e-5)


def test_bad_operands_are_refused():
    state, (q, k, v) = AttentionState(2, 72, num_kv_heads=1, dtype=torch.float32), operands(8)
    with pytest.raises(RuntimeError, match="no plan"):
        state.run(q, k, v)
    state.plan([0, 8])
    for arguments, message in [
        ((q.half(), k.half(), v.half()), "dtype torch.float16, not torch.float32"),
        ((q, k, v.double()), "v has dtype"),
        ((q, q, q), r"k has shape \(8, 2, 72\), not \[tokens, 1 heads"),
        ((q[..., :8], k, v), "head_dim 72"),
        ((q, k[:7], v), "k has 7 tokens"),
        ((q[:7], k[:7], v[:7]), "plan is for 8 tokens"),
        ((q, k.to("meta"), v), "k is on device meta"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            state.run(*arguments)


def test_it_has_a_backward_unless_it_has_bounds():
    state, case = ragged_compile.AttentionState(4, 32, num_kv_heads=2, scale=0.2), plans.padding([5, 3])
    bounded = ragged_compile.AttentionState(4, 32, num_kv_heads=2, max_tokens=8, max_segments=2)
    state.plan([0, 5, 8]), bounded.plan([0, 5, 8])
    with torch.enable_grad():
        operands = [x.requires_grad_() for x in case.operands()]
        outs = state.run(*operands), plans.dense_attention(case, *operands, 0.2)
        state.plan([0, 8])
        torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), operands) for out in outs))
        with pytest.raises(RuntimeError, match="no backward"):
            bounded.run(*operands)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(num_kv_heads=3), "not a multiple"),
        (dict(max_tokens=8), "both max_tokens and max_segments"),
        (dict(max_tokens=0, max_segments=1), "positive integer"),
        (dict(kernel="fast"), "'auto', 'torch'"),
        (dict(dtype=torch.int8), "floating-point"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ragged_compile.AttentionState(4, 8, **settings)


def test_captures_that_could_go_stale_are_refused(gpu):
    def state(**settings):
        return AttentionState(2, 72, num_kv_heads=1, **settings)

    bounds, tensors = dict(max_tokens=16, max_segments=2), operands(16, torch.float16)
    with pytest.raises(RuntimeError, match="give max_tokens and max_segments"):
        captured(gpu, state(), tensors, [16])
    with pytest.raises(RuntimeError, match="torch kernel can't be captured"):
        captured(gpu, state(kernel="torch", **bounds), tensors, [16])
    with pytest.raises(ValueError, match="needs max_tokens rows"):
        captured(gpu, state(**bounds), [tensor[:8] for tensor in tensors], [8])
    cold = state(**bounds)
    cold.plan([0, 16])
    with pytest.raises(RuntimeError, match="once before capturing"):
        gpu.capture_as_user(lambda: cold.run(*tensors))
    with pytest.raises(RuntimeError, match="outside the CUDA graph"):
        gpu.capture_as_user(lambda: cold.plan([0, 16]))


def test_neither_autocast_nor_the_default_device_changes_it():
    state, lengths = AttentionState(2, 72, num_kv_heads=1, causal=True, device="cpu"), [3, 3, 4, 4, 2, 30]
    q, k, v = operands(sum(lengths))
    with torch.autocast("cpu", torch.bfloat16):
        offsets = offsets_of(lengths)
        with torch.device("meta"):
            state.plan(offsets)
        out = state.run(q, k, v)
    assert_attends(out, q, k, v, lengths, causal=True, tolerance=1e-5)


@pytest.mark.parametrize("settings", [{"window": sys.maxsize}, {"window": 2**64}, {"chunk": 2**70}])
def test_a_boundless_window_hides_nothing(settings):
    (state := AttentionState(2, 72, num_kv_heads=1, **settings)).plan([0, 3, 9])
    q, k, v = operands(9)
    assert_attends(state.run(q, k, v), q, k, v, [3, 6], False, 1e-5)


@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_a_scale_that_isnt_positive_leaves_later_keys_hidden(scale):
    (state := AttentionState(2, 72, num_kv_heads=1, causal=True, scale=scale, kernel="torch")).plan([0, 140])
    q, k, v = operands(140)
    scores = (q.transpose(0, 1) @ k.permute(1, 2, 0) * scale).masked_fill(torch.ones(140, 140).triu(1) > 0, -torch.inf)
    torch.testing.assert_close(state.run(q, k, v), (scores.softmax(-1) @ v[:, 0]).transpose(0, 1))


def test_a_forward_mode_derivative_is_refused_rather_than_dropped():
    (state := AttentionState(2, 72, num_kv_heads=1)).plan([0, 5])
    q, k, v = operands(5)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda q: state.run(q, k, v), (q,), (q,))
