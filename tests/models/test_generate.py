"""Language models: caches, chunked prefill and decoding."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ragged_compile
from ragged_compile import stats
from ragged_compile.kernels.attention import dispatch
from ragged_compile.kernels.attention.plan import Pattern
from tests.support.checks import assert_same, compiled_copy, work_of
from tests.support.models import DECODER, VOCABULARY, batch_of, keep_of, stock

transformers = pytest.importorskip("transformers")

ONE_LAYER = DECODER | dict(num_hidden_layers=1)
LLAMA4 = ONE_LAYER | dict(attention_chunk_size=5, intermediate_size_mlp=48, moe_layers=[], no_rope_layers=[1])
PROMPTS = batch_of(keep_of([5, 23, 1, 12], side="left"))


def language_model(model_type="llama", settings=DECODER):
    return stock(model_type, "AutoModelForCausalLM", **settings)


def generate(model, batch=PROMPTS, tokens=3, **settings):
    torch.manual_seed(1)
    defaults = dict(do_sample=False, disable_compile=True, output_logits=True, return_dict_in_generate=True)
    out = model.generate(**batch, min_new_tokens=tokens, max_new_tokens=tokens, **defaults | settings)
    return out.sequences, out.logits


def cache_of(output):
    return next(item for item in output.values() if hasattr(item, "layers"))


def going_on(model, ids, mask, earlier):
    """The name of the cache argument differs between releases."""
    cache = {name: item for name, item in (earlier or {}).items() if hasattr(item, "layers")}
    return model(input_ids=ids, attention_mask=mask, **cache)


@pytest.mark.parametrize(
    "model_type, config, settings",
    [
        ("llama", DECODER, dict(prefill_chunk_size=5)),
        ("llama", ONE_LAYER, dict(prefill_chunk_size=5, cache_implementation="static")),
        pytest.param("mistral", ONE_LAYER | dict(sliding_window=4), dict(prefill_chunk_size=6), marks=pytest.mark.slow),
        ("mistral", ONE_LAYER | dict(sliding_window=8), dict(prefill_chunk_size=6, cache_implementation="static")),
        pytest.param("llama4_text", LLAMA4, dict(prefill_chunk_size=7), marks=pytest.mark.slow),
    ],
    ids=["dynamic", "static", "window", "static-window", "chunks"],
)
@pytest.mark.thorough
def test_chunked_prefill_packs_and_its_graphs_dont_grow(model_type, config, settings):
    eager = language_model(model_type, config)
    model = compiled_copy(eager, strict=True)
    assert_same(generate(model, **settings), generate(eager, **settings))
    assert_same(generate(model, **settings), generate(eager))
    packed, padded = (work_of(lambda each=each: generate(each, **settings)).linear for each in (model, eager))
    assert packed < 0.6 * padded
    graphs, longer = stats(model).graphs, batch_of(keep_of([30, 59, 2], side="left"))
    assert_same(generate(model, longer, 8, **settings), generate(eager, longer, 8, **settings))
    assert stats(model).graphs <= graphs + 3 * ("cache_implementation" in settings)  # for the cache's new sizes


def test_beam_search_and_sampling_equal_eagers():
    eager = language_model(settings=ONE_LAYER)
    model = compiled_copy(eager)
    for settings in (dict(num_beams=3), dict(do_sample=True, top_k=20)):
        assert_same(generate(model, tokens=5, **settings), generate(eager, tokens=5, **settings))
    assert stats(model).packed_calls == 2 * 5


@pytest.mark.thorough
def test_a_real_checkpoints_greedy_output_equals_eagers():
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2", padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    batch = tokenizer(["Hello", "The road goes ever on and on. " * 9, "Once upon a"], padding=True, return_tensors="pt")
    expected = generate(model, batch, 8)
    assert_same(generate(ragged_compile.compile(model, compiler="eager"), batch, 8), expected, tolerance=1e-3)
    assert (stats(model).packed_calls, stats(model).graphs) == (8, 2)


def test_chunks_give_the_whole_prefills_cache_and_logits_and_eager_goes_on_from_it():
    eager = language_model()
    model, (ids, mask), out, logits = compiled_copy(eager, strict=True), PROMPTS.values(), None, []
    for start, end in ((0, 8), (8, 16), (16, 20)):
        out = going_on(model, ids[:, start:end], mask[:, :end], out)
        logits.append(out.logits)
    whole = going_on(eager, ids[:, :20], mask[:, :20], None)
    assert_same((torch.cat(logits, 1), cache_of(out)), (whole.logits, cache_of(whole)), mask[:, :20].bool())
    assert (stats(model).packed_tokens, stats(model).plans) == (
        mask[:, :20].sum() + 2,
        3,
    )  # two rows predict a first token
    assert_same(*(going_on(eager, ids[:, 20:], mask, each).logits[mask[:, 20:].bool()] for each in (out, whole)))


def test_logits_to_keep_is_honoured():
    eager = language_model()
    model = compiled_copy(eager, strict=True)
    for keep in (1, 3):
        got, want = (each(**PROMPTS, logits_to_keep=keep, use_cache=False).logits for each in (model, eager))
        assert_same(got, want, PROMPTS["attention_mask"][:, -keep:].bool())
    assert stats(model).packed_calls == 2


@pytest.mark.thorough
def test_generates_own_compile_gets_the_decode_steps_and_we_get_the_prefill():
    eager, widths = language_model(settings=ONE_LAYER), []

    def backend(module, inputs, **_):
        widths.append({x.shape[1] for x in inputs if getattr(x, "ndim", 0) == 2 and x.dtype == torch.long})
        return module.forward

    config = transformers.CompileConfig(backend=backend, mode=None, fullgraph=True)
    config._compile_all_devices = True
    model, settings = compiled_copy(eager), dict(cache_implementation="static", prefill_chunk_size=12)
    assert_same(generate(model, compile_config=config, disable_compile=False, **settings), generate(eager, **settings))
    assert widths == [{1}] and stats(model).packed_calls == stats(model).calls == 2
    assert "get_compiled_call" not in vars(ragged_compile.restore(model))


class Cached(nn.Module):
    """One layer over a static cache of its caller's. `sees(query, key)` takes positions among a row's real tokens."""

    def __init__(self, write, sees):
        super().__init__()
        self.write, self.sees = write, sees
        self.token, self.qkv, self.out = nn.Embedding(VOCABULARY, 16), nn.Linear(16, 96), nn.Linear(32, 16)

    def forward(self, ids, keep, columns, keys, values):
        q, k, v = self.qkv(self.token(ids)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        self.write(keys, columns, k), self.write(values, columns, v)
        position = keep.cumsum(1) - 1
        key, query = position[:, None, None], position[:, None, columns, None]
        mask = keep[:, None, None] & (torch.arange(keep.shape[1]) <= columns[:, None]) & self.sees(query, key)
        return self.out(F.scaled_dot_product_attention(q, keys, values, mask).transpose(1, 2).flatten(2))


def by_index_copy(cache, columns, new):
    cache.index_copy_(2, columns, new)


def by_assignment(cache, columns, new):
    cache[:, :, columns] = new


def in_window(query, key):
    return key > query - 6


def in_chunk(query, key):
    return key // 8 == query // 8


def run_cached(eager, model, steps, dtype=torch.float32, tolerance=1e-4):
    keep = F.pad(keep_of([66, 3, 41], side="left"), (0, 14))
    ids, caches = batch_of(keep)["input_ids"], torch.zeros(2, 2, 3, 2, 80, 16, dtype=dtype)
    own, expected = ([cache.clone() for cache in pair] for pair in caches)
    for start, end in steps:
        inputs = ids[:, start:end].clone(), keep, torch.arange(start, end)
        assert_same(model(*inputs, *own), eager(*inputs, *expected), keep[:, start:end], tolerance)
    assert_same(*([cache.transpose(1, 2)[keep] for cache in pair] for pair in (own, expected)), tolerance=tolerance)
    return own


@pytest.fixture
def jobs(monkeypatch):
    seen, attend = [], dispatch.attend
    monkeypatch.setattr(
        "ragged_compile.kernels.attention.dispatch.attend", lambda name, call: (seen.append(call), attend(name, call))
    )
    return seen


@pytest.mark.parametrize(
    "write, sees, span", [(by_index_copy, in_window, [6, 3, 6]), (by_assignment, in_chunk, [2, 3, 1])]
)
def test_a_cache_is_used_in_place_and_a_decode_step_reads_only_its_span(write, sees, span, jobs, rewrites):
    eager = Cached(write, sees).eval()
    model = compiled_copy(eager, strict=True)
    keys, _ = run_cached(eager, model, [(0, 30), (30, 65), (65, 66)])
    assert stats(model).packed_calls == 3 and all(call.k.data_ptr() == keys.data_ptr() for call in jobs)
    assert torch.tensor(jobs[-1].plan.k_offsets).diff().tolist() == span
    targets = {node.target for _, split in rewrites for part in split.children() for node in part.graph.nodes}
    assert torch.ops.aten.copy_.default not in targets


def test_a_step_of_another_form_plans_only_where_that_skips_enough_keys():
    eager = Cached(lambda cache, columns, new: cache.index_add_(2, columns, new), lambda query, key: key >= 0).eval()
    model, caches = compiled_copy(eager), torch.randn(2, 2, 2, 80, 16)
    for lengths, plans in ([80, 79], 0), ([80, 3], 1):
        inputs = torch.ones(2, 1).long(), keep_of(lengths, side="left"), torch.tensor([79])
        assert_same(*(each(*inputs, *(cache.clone() for cache in caches)) for each in (model, eager)))
        assert stats(model).plans == plans and stats(model).fallbacks == {"one-column": 1}


@pytest.mark.parametrize("kernel", ["torch", "triton", "flash", "flashinfer"])
def test_every_kernel_attends_over_a_cache(kernel, flashinfer, jobs):
    eager = Cached(by_index_copy, lambda query, key: key >= 0).half().eval()
    model = compiled_copy(eager, kernel=kernel, token_buckets=[64, 128])
    run_cached(eager, model, [(0, 30), (30, 60), (60, 65)], torch.float16, 1e-2)
    assert stats(model).replays and {call.plan.pattern for call in jobs} == {Pattern.CAUSAL}
    assert {chosen.kernel.name for call in jobs for chosen in call.plan.choices.values()} == {kernel}


def test_a_memory_that_is_attended_and_then_written_gets_its_real_entries():
    class Bank(Cached):
        def forward(self, ids, keep, filled, columns, keys, values):
            q, k, v = self.qkv(self.token(ids)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
            y = F.scaled_dot_product_attention(q, k, v, keep[:, None, None])
            y = y + F.scaled_dot_product_attention(q, keys, values, filled[:, None, None])
            self.write(keys, columns, k), self.write(values, columns, v)
            return self.out(y.transpose(1, 2).flatten(2))

    eager, keep, banks = Bank(by_index_copy, None).eval(), keep_of([7, 2, 4]), torch.randn(2, 3, 2, 20, 16)
    model, inputs = (
        compiled_copy(eager),
        (batch_of(keep)["input_ids"], keep, keep_of([10, 3, 5], 20), torch.arange(10, 17)),
    )
    own, expected = ([bank.clone() for bank in banks] for _ in range(2))
    assert_same(model(*inputs, *own), eager(*inputs, *expected), keep)
    assert_same(own, expected)
    assert stats(model).packed_calls == 1


@pytest.mark.thorough
@pytest.mark.parametrize("positions", [torch.arange(24) % 12, torch.arange(24) % 20, torch.arange(24)])
def test_alike_prompts_with_no_mask_keep_their_documents_apart(positions):
    eager = stock("llama", "AutoModelForCausalLM", **DECODER | {"num_hidden_layers": 1})
    given = {"input_ids": torch.arange(5, 29).repeat(2, 1), "position_ids": positions.repeat(2, 1), "use_cache": False}
    given |= {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    model = compiled_copy(eager)
    assert_same(*(each.generate(**given).logits for each in (model, eager)))
    assert ragged_compile.stats(model).packed_calls == (positions[-1] == 23)
