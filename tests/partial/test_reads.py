"""Whatever a caller does with an output, it gets eager's answer.

One that leaves the pad rows alone doesn't pay for them.
"""

import copy
import io
import pickle
import re
import sys
import threading

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import dlpack

import ragged_compile
from ragged_compile import stats
from tests.support.checks import (
    assert_same,
    check_trains,
    compiled_copy,
    lacks_rows,
    reading_pad_rows,
    shared_pair,
    work_of,
)
from tests.support.models import DECODER, ENCODER, WIDTH, Encoder, batch_of, batches, keep_of, stock


def weight(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1)) * 0.2


def bert():
    return stock("bert", **ENCODER)


def saved_and_loaded(hidden, mask):
    torch.save(hidden, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def as_data(hidden, mask):
    (holder := torch.zeros(1)).data = hidden
    return holder


def written_under_a_view(hidden, mask):
    longest = hidden[mask.sum(1).argmax()]
    hidden += hidden.flip(0) + hidden.roll(1, 0)
    return longest


def labels_for(mask):
    return (torch.arange(mask.numel()).view_as(mask) % 5).masked_fill(mask == 0, -100)


def attended(hidden, mask=None):
    return F.scaled_dot_product_attention(weight(len(hidden), 5, WIDTH), hidden, hidden, mask)


STACK = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 4, 16, batch_first=True), 1).eval()
RECURRENCE = nn.LSTM(WIDTH, 4, batch_first=True, bidirectional=True)
READS_PAD_ROWS = {
    "mean": lambda hidden, mask: hidden.mean(1),
    "maximum": lambda hidden, mask: hidden.max(1).values,
    "last column": lambda hidden, mask: hidden[:, -1].clone().numpy(),
    "flattened head": lambda hidden, mask: F.linear(hidden.flatten(1)[:, :400], weight(3, 400)),
    "convolution": lambda hidden, mask: F.conv1d(hidden.mT, weight(8, WIDTH, 3), padding=1) * mask[:, None],
    "recurrence": lambda hidden, mask: RECURRENCE(hidden)[0][mask.bool()],
    "attention with no mask": lambda hidden, mask: attended(hidden),
    "late interaction": lambda hidden, mask: (F.normalize(hidden, dim=-1) @ weight(WIDTH, 9)).amax(2).sum(1),
    "one column more than the mask": lambda hidden, mask: (hidden * mask.roll(1, 1).maximum(mask)[..., None]).sum(1),
    "torch's encoder": lambda hidden, mask: STACK(hidden, src_key_padding_mask=mask == 0).sum(1),
    "numpy": lambda hidden, mask: hidden.numpy().mean(1),
    "numpy.asarray": lambda hidden, mask: numpy.asarray(hidden).mean(1),
    "dlpack": lambda hidden, mask: numpy.from_dlpack(hidden).copy(),
    "a capsule": lambda hidden, mask: torch.from_dlpack(dlpack.to_dlpack(hidden)),
    "tolist": lambda hidden, mask: hidden.tolist(),
    "torch.save": saved_and_loaded,
    "pickle": lambda hidden, mask: pickle.loads(pickle.dumps(hidden)),
    "deep copy": lambda hidden, mask: copy.deepcopy(hidden).sum(1),
    "deep copies of many": lambda hidden, mask: torch.stack(copy.deepcopy([hidden + step for step in range(30)])),
    "a tensor of its elements": lambda hidden, mask: torch.tensor([row[-1] for row in hidden.argmax(-1)]),
    "an unusual type": lambda hidden, mask: hidden.argmax(-1).to(torch.uint16).numpy().astype(int),
    "a sparse product": lambda hidden, mask: torch.eye(mask.numel()).to_sparse() @ hidden.flatten(0, 1),
    "vmap": lambda hidden, mask: torch.vmap(lambda w: F.linear(hidden, w).mean(1))(weight(2, 3, WIDTH)),
    "torch.export": lambda hidden, mask: torch.export.export(nn.Tanh(), (hidden,)).module()(hidden).sum(1),
    "a view that is out before a write": written_under_a_view,
    "as data": as_data,
    "as a subclass": lambda hidden, mask: hidden.as_subclass(torch.Tensor),
    "reshaped in place": lambda hidden, mask: hidden.unsqueeze_(0),
    "torch.equal": lambda hidden, mask: torch.equal(hidden, hidden.masked_fill(mask[..., None] == 0, 0)),
    "another backend": lambda hidden, mask: torch.compile(lambda x: x.mean(1), backend="aot_eager")(hidden),
}
LEAVES_PAD_ROWS = {
    "first token": lambda hidden, mask: F.normalize(hidden[:, 0], dim=1),
    "last real token": lambda hidden, mask: hidden[torch.arange(len(mask)), mask.sum(1) - 1],
    "an expanded mask": lambda hidden, mask: torch.sum(hidden * mask.unsqueeze(-1).expand(hidden.size()).float(), 1),
    "masked_fill": lambda hidden, mask: hidden.masked_fill(~mask[..., None].bool(), 0.0).sum(1),
    "a product": lambda hidden, mask: torch.bmm(mask[:, None].float(), hidden),
    "einsum": lambda hidden, mask: torch.einsum("bsd,bs->bd", hidden, mask.float()),
    "a write": lambda hidden, mask: hidden.index_put_((mask == 0,), torch.tensor(-1e9)).max(1).values,
    "boolean index": lambda hidden, mask: hidden.float().cpu()[mask.bool()].numpy(),
    "slices": lambda hidden, mask: torch.cat([row[:n] for row, n in zip(hidden, mask.sum(1).tolist(), strict=True)]),
    "tags": lambda hidden, mask: F.linear(hidden, weight(5, WIDTH)).argmax(-1)[mask == 1].tolist(),
    "accuracy": lambda hidden, mask: ((hidden.argmax(-1) == labels_for(mask)) & mask.bool()).sum(),
    "unit vectors": lambda hidden, mask: (hidden / hidden.norm(dim=-1, keepdim=True) * mask[..., None]).sum(1),
    "attention with the mask": lambda hidden, mask: attended(hidden, mask[:, None].bool()),
    "ignore_index": lambda hidden, mask: F.cross_entropy(F.linear(hidden, weight(5, WIDTH)).mT, labels_for(mask)),
    "a packed recurrence": lambda hidden, mask: RECURRENCE(
        nn.utils.rnn.pack_padded_sequence(hidden, mask.sum(1), batch_first=True, enforce_sorted=False)
    )[1][0],
    "ctc_loss": lambda hidden, mask: F.ctc_loss(
        hidden.log_softmax(-1).transpose(0, 1), mask[:, :1], input_lengths=mask.sum(1), target_lengths=mask[:, 0]
    ),
    "a weighted loss": lambda hidden, mask: F.binary_cross_entropy_with_logits(hidden[..., 0], mask / 2, mask.float()),
    "padded and repeated": lambda hidden, mask: F.pad(hidden, (0, 0, 0, 2)).repeat(2, 1, 1)[:, 0],
    "its sizes": lambda hidden, mask: [
        *hidden.shape,
        hidden.numel(),
        *hidden.stride(),
        *torch.zeros_like(hidden)[0, 0],
    ],
}


def use(model, batch, function):
    return torch.as_tensor(function(model(**batch).last_hidden_state, batch["attention_mask"]))


def settled_pair():
    """Whatever an earlier test has taught the shared model, it has forgotten."""
    _, compiled = shared_pair(bert)
    while not lacks_rows(compiled(**batches()[0]).last_hidden_state):
        pass
    return shared_pair(bert)


def share_of_work(compiled, eager, call):
    return work_of(lambda: call(compiled)).linear / work_of(lambda: call(eager)).linear


@pytest.mark.shares_compiles
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("name", READS_PAD_ROWS)
def test_a_caller_that_reads_pad_rows(name):
    eager, compiled = settled_pair()
    with reading_pad_rows():
        for batch in batches():
            assert_same(*(use(each, batch, READS_PAD_ROWS[name]) for each in (compiled, eager)))
    assert list(stats(compiled).finished.values()) == [1] and stats(compiled).fallbacks == {"pad-rows-read": 3}


@pytest.mark.shares_compiles
@pytest.mark.parametrize("name", LEAVES_PAD_ROWS)
def test_a_caller_that_leaves_them(name):
    eager, compiled = settled_pair()
    for batch in batches():
        assert_same(*(use(each, batch, LEAVES_PAD_ROWS[name]) for each in (compiled, eager)))
    assert share_of_work(compiled, eager, lambda model: use(model, batch, LEAVES_PAD_ROWS[name])) < 0.45
    assert not stats(compiled).finished


@pytest.mark.shares_compiles
def test_a_batch_with_no_padding_gives_plain_tensors():
    assert type(settled_pair()[1](**batch_of(keep_of([7, 7]))).last_hidden_state) is torch.Tensor


@pytest.mark.shares_compiles
def test_one_look_doesnt_cost_the_gain():
    (eager, compiled), batch, pool = settled_pair(), batches()[2], LEAVES_PAD_ROWS["masked_fill"]
    with reading_pad_rows():
        assert str(compiled(**batch).last_hidden_state).startswith("tensor(")
    shares = [share_of_work(compiled, eager, lambda model: use(model, batch, pool)) for _ in range(4)]
    assert [share < 0.45 for share in shares] == [False, False, False, True]


@pytest.mark.shares_compiles
def test_a_caller_that_always_reads_is_spared_the_pad_rows_keys_and_values():
    (eager, compiled), batch = settled_pair(), batches()[2]
    with reading_pad_rows():
        shares = [
            share_of_work(compiled, eager, lambda model: use(model, batch, READS_PAD_ROWS["mean"])) for _ in range(6)
        ]
    assert all(0.7 < share < 0.85 for share in shares[1:]) and list(stats(compiled).finished.values()) == [1]


@pytest.mark.shares_compiles
def test_the_tools_name_the_output_and_the_line():
    (_, compiled), batch = settled_pair(), batches()[0]
    line = f"{__file__}:{sys._getframe().f_lineno + 2}"
    with pytest.warns(ragged_compile.FallbackWarning, match=f"last_hidden_state.*{re.escape(line)}.*pad_rows='zero'"):
        compiled(**batch).last_hidden_state.sum()
    assert stats(compiled).finished == {f"output.last_hidden_state when read at {line}": 1}
    assert stats(compiled).saved_work == 0
    text = str(ragged_compile.explain(compiled, **batch))
    assert f"output.last_hidden_state was finished when it was read at {line}" in text


@pytest.mark.shares_compiles
def test_a_read_after_the_inputs_were_refilled_and_in_other_threads():
    (eager, compiled), batch, found = settled_pair(), batches()[0], []
    want, hidden = eager(**batch).last_hidden_state.mean(1), compiled(**batch).last_hidden_state
    batch["input_ids"].numpy()[:] = 7
    batch["attention_mask"].fill_(1)
    compiled(**batch)
    threads = [threading.Thread(target=lambda: found.append(hidden.mean(1))) for _ in range(4)]
    with reading_pad_rows():
        for action in threading.Thread.start, threading.Thread.join:
            list(map(action, threads))
    assert_same(found, [want] * 4)


@pytest.mark.shares_compiles
def test_a_change_of_shape_in_place_under_the_profiler():
    (eager, compiled), batch = settled_pair(), batches()[0]
    with torch.profiler.profile(record_shapes=True), reading_pad_rows():
        hidden = compiled(**batch).last_hidden_state.mul_(1).transpose_(0, 1)
    assert_same(hidden + 0, eager(**batch).last_hidden_state.transpose(0, 1))


@pytest.mark.shares_compiles
def test_cpp_that_reaches_for_the_memory_gets_an_error():
    with pytest.raises(RuntimeError, match=r"pad_rows|data pointer"):
        torch.to_dlpack(settled_pair()[1](**batches()[0]).last_hidden_state)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")], ids=["inference", "autocast"])
@pytest.mark.parametrize("entry", ["compile", "backend"])
def test_a_read_outside_the_calls_mode(mode, entry):
    eager, batch = Encoder(layers=1), batches()[0]
    with mode():
        got, want = compiled_copy(eager, entry)(**batch), eager(**batch)
    with reading_pad_rows():
        assert_same(got.mean(1), want.mean(1), tolerance=2e-2)


def test_a_head_in_full_precision_after_a_model_in_half():
    eager, head = stock("bert", **ENCODER | {"hidden_size": 64}).bfloat16(), nn.Linear(64, 8)
    model = compiled_copy(eager)
    with reading_pad_rows():
        for batch in batches():
            assert_same(*(head(each(**batch)[0].float()).mean(1) for each in (model, eager)), tolerance=0.1)


@pytest.mark.shares_compiles
@torch.enable_grad()
def test_a_leaf_keeps_its_gradient_and_its_hooks_when_its_data_is_set():
    (eager, compiled), batch, gradients = settled_pair(), batches()[0], []
    with reading_pad_rows():
        for model in compiled, eager:
            with torch.no_grad():
                leaf = model(**batch).last_hidden_state.detach()
            leaf.requires_grad_().register_hook(torch.neg)
            for _ in range(2):
                leaf[:, 0].square().sum().backward()
                leaf.data = leaf.data + leaf.grad
            gradients.append([leaf.grad, copy.deepcopy(leaf).grad])
    assert_same(*gradients, tolerance=1e-3)


POOLINGS = {
    "attention": lambda h, keep: (h * (h @ weight(WIDTH)).masked_fill(~keep, -torch.inf).softmax(1)[..., None]).sum(1),
    "a maximum of the features": lambda h, keep: h.max(-1).values * keep,
    "the largest features": lambda h, keep: h.topk(3).values[keep],
}


@pytest.mark.parametrize("name", POOLINGS)
def test_a_masked_pooling_stays_packed_in_its_backward(name):
    batch = batches()[2]
    check_trains(Encoder(layers=1), [batch], 0.45, lambda h: POOLINGS[name](h, batch["attention_mask"].bool()).sum())


def test_every_kind_of_output():
    eager = stock("llama", "AutoModelForCausalLM", attn_implementation="eager", **DECODER)
    batch = batches()[0] | {"output_hidden_states": True, "output_attentions": True, "use_cache": True}
    got, want = compiled_copy(eager)(**batch), eager(**batch)

    def parts(out):
        return [out.logits, *out.hidden_states[1:], *out.attentions, *(x.values for x in out.past_key_values.layers)]

    assert all(map(lacks_rows, parts(got)))
    with reading_pad_rows():
        assert_same(*([x.sum((1, 2)) for x in parts(out)] for out in (got, want)), tolerance=1e-3)


ALIASED = {
    "a column": lambda x, keep: (x, x[:, 0]),
    "a slice and a transpose": lambda x, keep: (x, x[:, 1:], x.mT),
    "two slices that overlap": lambda x, keep: (x[..., :20], x[..., 10:]),
}


@pytest.mark.parametrize("name", ALIASED)
def test_a_write_to_one_output_shows_in_those_that_share_its_memory(name):
    eager, batch = Encoder(head=ALIASED[name], layers=1), batches()[0]
    got, want = (each(**batch) for each in (compiled_copy(eager), eager))
    assert lacks_rows(got[0]) == (name != "two slices that overlap")
    for outputs in got, want:
        outputs[1].mul_(3)
        outputs[0].add_(1)
    assert_same(got, want)


def test_exact_and_zero_give_plain_tensors():
    eager, batch = Encoder(layers=1), batches()[0]
    exact, zero = (compiled_copy(eager, pad_rows=name)(**batch) for name in ("exact", "zero"))
    assert type(exact) is type(zero) is torch.Tensor
    assert_same([exact, zero], [eager(**batch), eager(**batch) * batch["attention_mask"][..., None]])
