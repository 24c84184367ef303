"""`verify` passes what the contract allows, and finds a planted fault."""

import pytest
import torch

import ragged_compile
from ragged_compile import MismatchError, verify
from ragged_compile.kernels.attention import dispatch
from ragged_compile.partial import memory
from ragged_compile.passes import rules
from tests.support.checks import compiled_copy, lacks_rows
from tests.support.models import DECODER, Encoder, batch_of, batches, keep_of, key_mask, stock, with_forward

BATCH = batch_of(keep_of([13, 2, 6]))


def running_sum(x, keep):
    return x + x.cumsum(1)


def reads_after_a_break(x, keep):
    torch._dynamo.graph_break()
    return x.mean(1)


def test_it_counts_the_pad_rows_that_were_zeroed():
    model = compiled_copy(Encoder(), pad_rows="zero")
    result = verify(model, **BATCH)
    assert (result.packed, result.zeroed_rows, result.tensors) == (True, 39 - 21, 1)
    assert result.largest_difference < 1e-5 and "18 non-zero pad rows zeroed" in str(result)
    assert ragged_compile.stats(model).calls == 0
    exact = verify(compiled_copy(Encoder(), pad_rows="exact"), **BATCH)
    assert exact.zeroed_rows == 0 and "Nothing ran packed" in str(exact)


def test_by_default_it_compares_the_pad_rows_too_and_that_counts_as_no_read(monkeypatch):
    model, fill = compiled_copy(Encoder()), memory._fill
    assert "That includes the pad rows" in str(verify(model, **BATCH))
    assert lacks_rows(model(**BATCH)) and not ragged_compile.stats(model).finished
    monkeypatch.setattr(memory, "_fill", lambda *given: fill(*given[:-1], given[-1] + 1))
    with pytest.raises(MismatchError, match=f"in {18 * 32} of"):
        verify(model, **BATCH)


def test_it_names_the_node_line_and_rows_of_a_wrong_rule(monkeypatch):
    model = compiled_copy(Encoder(between=running_sum))
    assert verify(model, **BATCH).tensors == 1
    monkeypatch.setitem(rules.RULES, torch.ops.aten.cumsum, rules.pointwise)
    with pytest.raises(MismatchError) as caught:
        verify(model, **BATCH)
    message, line = str(caught.value), running_sum.__code__.co_firstlineno + 1
    assert "first node that differs is cumsum (aten.cumsum)" in message and f"test_verify.py:{line}" in message
    assert "rows: row 1 (2 columns, 0 to 1), row 2 (6 columns, 0 to 5)" in message


def test_it_blames_a_wrong_kernel_on_the_attention(monkeypatch):
    model, run = compiled_copy(Encoder(), kernel="torch"), dispatch.TORCH.run
    model(**BATCH)  # it passes its first-use check, and goes wrong only later
    monkeypatch.setattr(dispatch.TORCH, "run", lambda call: (run(call), call.out[13:15].zero_()))
    with pytest.raises(MismatchError, match=r"(?s)\(attention\).*in: +layers.0\n.*rows: row 1 \(2 columns"):
        verify(model, **BATCH)


def test_it_catches_a_false_promise_about_pad_rows():
    with pytest.raises(MismatchError, match="code after a break reads pad rows"):
        verify(compiled_copy(Encoder(head=reads_after_a_break), pad_rows="zero"), **BATCH)


def test_every_forward_of_generate_is_compared_with_its_cache():
    model = compiled_copy(stock("llama", "AutoModelForCausalLM", **DECODER))
    result = verify(model.generate, **batches("left")[0], min_new_tokens=2, max_new_tokens=2, do_sample=False)
    assert result.packed and not result.zeroed_rows and result.tensors >= 10


@pytest.mark.parametrize("tool", [verify, ragged_compile.explain])
def test_a_trial_call_undoes_a_resized_buffer_and_keeps_what_a_lazy_layer_built(tool):
    def forward(self, input_ids, attention_mask):
        first = self.hidden(self.note(input_ids), key_mask(attention_mask.bool()))[:, 0]
        return self.norm(first)

    class Note(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("highest", torch.zeros(1))

        @torch.compiler.disable
        def forward(self, ids):
            self.highest.resize_(len(ids)).copy_(ids.amax(1))
            return ids

    model = with_forward(forward, {"note": Note(), "norm": torch.nn.LazyBatchNorm1d()})
    result = tool(model, **BATCH)
    assert result.packed if tool is verify else "2 of 2 attentions packed" in str(result)
    assert model.note.highest.tolist() == [0] and model.norm.num_features == 32
