"""Decode steps under `generate`: finished sequences, caches that grow in place, shared prefixes and CUDA graphs."""

import copy
import functools
import inspect
from unittest import mock

import pytest
import torch

import ragged_compile
from ragged_compile import stats
from ragged_compile.core.running import warming_up
from ragged_compile.kernels.attention import cascade
from ragged_compile.ops.caches import pitch_of
from ragged_compile.ops.decode import step as decode_step
from ragged_compile.ops.decode.shared_keys import find_shared
from tests.support.checks import assert_same, compiled_copy, shared_pair, work_of
from tests.support.marks import slow_except
from tests.support.models import DECODER, batch_of, keep_of, stock

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.shares_compiles

ENDS = [12, 2, 5, 3]  # new tokens
PROMPTS = batch_of(keep_of([3, 6, 1, 5], side="left"))
SMALL = DECODER | dict(eos_token_id=2, pad_token_id=0, initializer_range=0.3)
ONE_LAYER = SMALL | dict(num_hidden_layers=1)
GATED = dict(linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=4)
GATED |= dict(layer_types=["linear_attention", "full_attention"], head_dim=8)
SEQ2SEQ = dict(d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4, decoder_start_token_id=0)
FAMILIES = {
    "llama": ("llama", SMALL),
    "window": ("mistral", ONE_LAYER | dict(sliding_window=8)),
    "hybrid": ("qwen3_5_text", SMALL | GATED),
    "gpt2": ("gpt2", SMALL),
    "spelled out": ("llama", ONE_LAYER | dict(attn_implementation="eager")),
    "soft cap": ("gemma2", SMALL | dict(head_dim=8, sliding_window=4, attn_implementation="eager")),
    "sinks": ("gpt_oss", SMALL | dict(head_dim=8, sliding_window=4, num_local_experts=4, num_experts_per_tok=2)),
    "alibi": ("bloom", dict(hidden_size=32, n_layer=1, n_head=4, vocab_size=97, eos_token_id=2, pad_token_id=0)),
    "mamba": ("falcon_h1", SMALL | dict(mamba_d_ssm=32, mamba_n_heads=4, mamba_d_state=8, mamba_chunk_size=4)),
    "t5": ("t5", SEQ2SEQ | dict(vocab_size=97, eos_token_id=2, pad_token_id=0)),
}


def model_of(family="llama", **changes):
    model_type, settings = FAMILIES[family]
    return stock(
        model_type, "AutoModelForSeq2SeqLM" if family == "t5" else "AutoModelForCausalLM", **settings | changes
    )


def one_layer():
    return model_of(num_hidden_layers=1)


class Ends(transformers.StoppingCriteria):
    def __init__(self, counts):
        self.left = torch.tensor(counts)

    def __call__(self, input_ids, scores, **unused):
        self.left = self.left - 1
        return self.left <= 0


def generate(model, batch=PROMPTS, ends=ENDS, tokens=12, **settings):
    torch.manual_seed(1)
    settings |= {"stopping_criteria": [Ends(ends)]} if ends else {}
    return model.generate(**batch, max_new_tokens=tokens, suppress_tokens=[0, 2], disable_compile=True, **settings)


def cache_of(output):
    return next(item for item in output.values() if hasattr(item, "layers"))


@pytest.fixture(scope="module")
def recorded_steps():
    """One spy serves the whole module, as a shared model keeps the one that it was compiled with."""
    seen, own = [], decode_step.STEP_FORMS[decode_step.run]

    def spy(*x, **rest):
        seen.append((x[5].count, x[3], x[5]))
        return own(*x, **rest)

    with mock.patch.dict(decode_step.STEP_FORMS, {decode_step.run: spy}):
        yield seen


@pytest.fixture(autouse=True)
def steps(recorded_steps):
    """The rows, the keys and the plan of each attention in a decode step."""
    recorded_steps.clear()
    return recorded_steps


@pytest.mark.parametrize("family", slow_except(FAMILIES, "llama", "spelled out"))
def test_finished_sequences_cost_nothing(family, steps):
    eager = model_of(family)
    model = compiled_copy(eager)
    for settings in {}, {"do_sample": True, "top_k": 20}:
        assert torch.equal(generate(model, **settings), generate(eager, **settings))
    assert sorted({count for count, *_ in steps}) == [1, 2, 3, 4]
    assert work_of(lambda: generate(model)).linear < 0.6 * work_of(lambda: generate(eager)).linear


def test_on_a_static_cache(steps):
    eager, settings = model_of(num_hidden_layers=1), {"cache_implementation": "static"}
    assert torch.equal(generate(compiled_copy(eager), **settings), generate(eager, **settings))
    assert [count for count, *_ in steps] == [4, 3, 2, 2] + [1] * 7


def test_whoever_sees_a_finished_sequence_gets_eagers_values(steps):
    (eager, model), seen = shared_pair(one_layer), []
    asked = dict(return_dict_in_generate=True, output_scores=True, output_logits=True)
    real = torch.nn.functional.pad(PROMPTS["attention_mask"], (0, 11), value=1).bool()
    assert_same(generate(model, **asked), generate(eager, **asked), real)

    def watch(ids, scores):
        seen.append(scores.clone())
        return scores

    for each in model, eager:
        generate(each, logits_processor=[watch])
    assert_same(seen[:12], seen[12:])
    with model.register_forward_hook(lambda module, inputs, out: seen.append(out.logits)):
        generate(model)
    assert {count for count, *_ in steps} == {4} and stats(model).fallbacks["finished-kept"] == 3 * 10


@pytest.mark.parametrize("pad_rows, fewest", [("zero", 1), ("exact", 4)])
@pytest.mark.thorough
def test_the_option(pad_rows, fewest, steps):
    eager, asked = model_of(num_hidden_layers=1), dict(return_dict_in_generate=True, output_logits=True)
    got, want = generate(compiled_copy(eager, pad_rows=pad_rows), **asked), generate(eager, **asked)
    assert torch.equal(got.sequences, want.sequences) and min(count for count, *_ in steps) == fewest
    real = torch.cat(
        [PROMPTS["attention_mask"].bool(), keep_of(ENDS)[:, :-1].bool()], 1
    )  # the last token is cached too
    assert_same(cache_of(got), cache_of(want), real, zeroed=pad_rows == "zero")
    logits = (torch.stack(out.logits, 1) for out in (got, want))
    assert_same(*logits, keep_of(ENDS).bool(), zeroed=pad_rows == "zero")


@pytest.mark.parametrize("is_compiled", slow_except([True, False], True))
@pytest.mark.thorough
def test_the_tools_follow_generate_and_compare_every_sequence(is_compiled, steps):
    model = compiled_copy(model_of(**ONE_LAYER)) if is_compiled else model_of(**ONE_LAYER)
    settings = PROMPTS | dict(max_new_tokens=2, suppress_tokens=[0, 2])
    result = ragged_compile.verify(model.generate, **settings, stopping_criteria=[Ends([2, 2, 1, 2])])
    assert result.packed and result.tensors == 6 and [count for count, *_ in steps] == [4]
    report = ragged_compile.explain(model.generate, **settings, stopping_criteria=[Ends([2, 2, 1, 2])])
    assert "2 of 2 attentions packed, in 2 graphs. 19 of 28 tokens" in str(report)


@pytest.mark.thorough
def test_sequences_are_dropped_once_the_checks_are_done(steps):
    eager = model_of(**ONE_LAYER)
    model = compiled_copy(eager, check=2)
    assert generate(model).equal(generate(eager)) and not stats(model).fallbacks
    assert min(count for count, *_ in steps) == 1


def test_accelerates_hooks_and_other_wrappers_of_forward(steps):
    hooks, utilities = (pytest.importorskip(f"accelerate.{name}") for name in ("hooks", "utils"))
    eager, seen = model_of(**ONE_LAYER), []
    model = compiled_copy(eager)
    model.forward = converting = utilities.convert_outputs_to_fp32(model.forward)
    assert generate(model, tokens=4).equal(generate(eager, tokens=4))
    model.forward = functools.wraps(converting)(lambda **inputs: converting(**inputs))
    assert generate(model, tokens=4).equal(generate(eager, tokens=4))
    model.forward = converting

    class Watch(hooks.ModelHook):
        def post_forward(self, module, output):
            seen.append(output.logits)
            return output

    for each in model, eager:
        generate(hooks.add_hook_to_module(each, Watch()), tokens=4)
    assert_same(seen[:4], seen[4:])
    assert [count for count, *_ in steps] == [4, 3, 2] + [4] * 6 and stats(model).fallbacks["finished-kept"] == 4


def test_a_cache_that_a_subclass_keeps_is_whole():
    class Chat(transformers.LlamaForCausalLM):
        def generate(self, **inputs):
            self.kept = transformers.DynamicCache(config=self.config)
            name = "cache" if "cache" in inspect.signature(self.forward).parameters else "past_key_values"
            return super().generate(**inputs, **{name: self.kept})

    eager = Chat(model_of(**ONE_LAYER).config).eval()
    model = compiled_copy(eager)
    assert generate(model, tokens=5).equal(generate(eager, tokens=5)) and stats(model).packed_calls == 5
    assert_same(model.kept, eager.kept, torch.nn.functional.pad(PROMPTS["attention_mask"], (0, 4), value=1).bool())
    assert model.kept.layers[0].keys.is_contiguous()


def test_with_no_end_token_a_stopped_sequence_goes_on(steps):
    eager = model_of(num_hidden_layers=1, eos_token_id=None)
    assert torch.equal(generate(compiled_copy(eager)), generate(eager)) and {count for count, *_ in steps} == {4}


@pytest.mark.slow
def test_attention_that_changes_its_cached_keys_says_that_it_keeps_them(steps):
    eager = stock("diffllama", "AutoModelForCausalLM", **ONE_LAYER)
    model = compiled_copy(eager)
    assert torch.equal(generate(model), generate(eager)) and not steps and stats(model).fallbacks["finished-kept"] == 10


def test_a_model_that_mixes_its_sequences_computes_them_all(steps):
    class Centred(torch.nn.Module):
        def forward(self, x):
            return x - x.mean(0)

    eager = model_of(num_hidden_layers=1)
    eager.model.norm = Centred()
    assert torch.equal(generate(compiled_copy(eager)), generate(eager)) and {count for count, *_ in steps} == {4}


@pytest.mark.parametrize("rows", [slice(None), slice(1, 2)], ids=["batch", "one sequence"])
def test_the_cache_grows_in_place_and_the_plain_model_goes_on_from_it(rows, steps):
    eager, batch = one_layer(), {name: x[rows] for name, x in PROMPTS.items()}
    model = compiled_copy(eager)  # After a batch, a single sequence would run eagerly at first.
    got, want = (generate(each, batch, None, 70, return_dict_in_generate=True) for each in (model, eager))
    assert len(steps) == 69 and len({keys.data_ptr() for _, keys, _ in steps}) == 2 and stats(model).graphs == 2
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 70), value=1)
    assert_same(got, want, mask[:, :-1].bool(), 1e-3)
    _, keys, plan = steps[-1]
    assert plan.of(keys, keys, pitch_of(keys)).plan.k_offsets[-1] == mask[:, :-1].sum()
    caches = ({name: x for name, x in out.items() if hasattr(x, "layers")} for out in (got, want))
    assert_same(*(eager(want.sequences[:, -1:], mask, **cache).logits for cache in caches), tolerance=1e-3)


def with_own_layers(cache):
    twin = copy.copy(cache)
    twin.layers = list(map(copy.copy, cache.layers))
    return twin


def test_a_loop_of_ones_own_keeps_every_earlier_cache(steps):
    eager, (ids, mask) = model_of(num_hidden_layers=1), PROMPTS.values()
    model, results = compiled_copy(eager, check=1), []
    for each in model, eager:
        first = each(ids[:, :4], mask[:, :4])
        caches = [{name: with_own_layers(x) for name, x in first.items() if hasattr(x, "layers")} for _ in range(2)]
        results.append(
            [
                each(ids[:, at : at + 1], mask[:, :5] | (torch.arange(5) == 4), **cache)
                for at, cache in enumerate(caches)
            ]
        )
    assert_same(*results, (mask[:, :5] | (torch.arange(5) == 4)).bool()[:, None].squeeze(1))
    assert len(steps) == 2 and "mismatch" not in stats(model).fallbacks


def behind_a_system_prompt():
    torch.manual_seed(0)
    ids, mask = batch_of(keep_of([50, 43, 47, 9], side="left")).values()
    for row in 1, 2:
        ids[row, 50 - mask[row].sum() :][:40] = ids[0, :40]
    return {"input_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize(
    "settings, shared",
    [({"do_sample": True, "num_return_sequences": 2}, 40), ({"num_beams": 3}, 50 + 43 + 47)],
    ids=["samples", "beams"],
)
def test_a_shared_prefix_is_attended_once(settings, shared, steps, monkeypatch):
    (eager, model), batch, cascades = shared_pair(model_of), behind_a_system_prompt(), []
    kernel = cascade.CASCADES.kernels[0]
    monkeypatch.setattr(kernel, "run", lambda call, own=kernel.run: cascades.append(call) or own(call))
    settings |= dict(ends=None, tokens=6, return_dict_in_generate=True, output_logits=True)
    got, want = (generate(each, batch, **settings) for each in (model, eager))
    assert_same((got.sequences, got.logits), (want.sequences, want.logits), tolerance=1e-3)
    assert len(cascades) >= len(steps) == 10 and len({keys.data_ptr() for _, keys, _ in steps}) == 2
    assert cascades[-1].cascade.together.k_offsets[-1] in (40, shared) and "reorder_cache" not in vars(cache_of(got))


def test_samples_of_one_prompt_compute_it_once():
    (eager, model), batch = shared_pair(one_layer), batch_of(keep_of([60]))
    settings = dict(ends=None, tokens=2, do_sample=True, num_return_sequences=4)
    assert torch.equal(generate(model, batch, **settings), generate(eager, batch, **settings))
    assert stats(model).packed_tokens == 60


@pytest.mark.thorough
def test_beams_stop_sharing_once_their_window_slides(steps):
    eager, batch = model_of("window", sliding_window=54), batch_of(keep_of([50, 47], side="left"))
    settings = dict(ends=None, tokens=16, num_beams=4, return_dict_in_generate=True, output_logits=True)
    got, want = (generate(each, batch, **settings) for each in (compiled_copy(eager), eager))
    assert_same((got.sequences, got.logits), (want.sequences, want.logits))
    assert len(steps) == 15


@pytest.mark.thorough
def test_a_prompt_after_tuned_prefixes_gets_no_mask_of_its_own_length(steps):
    peft = pytest.importorskip("peft")
    tuning = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=6)
    eager, batch = peft.get_peft_model(model_of(**ONE_LAYER), tuning).eval(), batch_of(keep_of([24]))
    settings = dict(ends=None, tokens=2, num_beams=2, return_dict_in_generate=True, output_logits=True)
    got, want = (generate(each, batch, **settings) for each in (compiled_copy(eager), eager))
    assert_same(got.logits, want.logits)
    assert steps


@pytest.mark.slow
def test_warm_up_covers_prompts_with_and_without_a_common_start():
    eager, settings = model_of(**ONE_LAYER), dict(max_new_tokens=3, suppress_tokens=[2])
    model = compiled_copy(eager)
    ragged_compile.warmup(model, **batch_of(keep_of([32, 4, 9], side="left")), generate=settings)
    graphs, alike = stats(model).graphs, {name: x.repeat(2, 1) for name, x in batch_of(keep_of([40])).items()}
    for batch in alike, *(batch_of(keep_of(lengths, side="left")) for lengths in ([9, 3, 5], [7], [6, 6])):
        assert model.generate(**batch, **settings).equal(eager.generate(**batch, **settings))
    assert stats(model).graphs == graphs


def test_a_prefix_outlives_its_leader(steps):
    settings = dict(do_sample=True, num_return_sequences=2, ends=[2, 3, 9, 9, 5, 2, 9, 1])
    assert torch.equal(*(generate(each, behind_a_system_prompt(), **settings) for each in shared_pair(one_layer)))
    plan = steps[-1][2]
    assert plan.count == 3 and any(own.cascade for own in plan._plans.values())


def test_sharing_is_proved_in_every_layer():
    caches = [torch.randn(1, 2, 90, 4).repeat(4, 1, 1, 1) for _ in range(3)]
    assert find_shared(caches, [0] * 4).lengths.tolist() == [90] * 4
    caches[1][2, 1, 7, 3] += 1e-3
    assert find_shared(caches, [0] * 4) is None


@pytest.mark.parametrize("family", slow_except(["llama", "hybrid", "window", "soft cap"], "llama"))
@pytest.mark.thorough
def test_one_graph_for_each_bucket_serves_every_cache(family, gpu):
    eager, settings = model_of(family), dict(ends=[5, 2, 4, 3], tokens=5)
    model = compiled_copy(eager, token_buckets=[32], max_segments=4)
    assert torch.equal(generate(model, **settings), generate(eager, **settings))
    before, other = stats(model), batch_of(keep_of([2, 4, 5], side="left"))
    settings["ends"] = [2, 5, 3]
    assert torch.equal(generate(model, other, **settings), generate(eager, other, **settings))
    if family == "llama":  # the others have further kinds of step
        assert stats(model).captures == before.captures and stats(model).replays - before.replays == 5


@pytest.mark.slow
def test_warm_up_captures_every_bucket_of_sequences(gpu):
    eager = model_of(num_hidden_layers=1)
    model = compiled_copy(eager, token_buckets=[32], max_segments=4)
    with warming_up():
        generate(model, ends=None, tokens=2)
    before = stats(model).captures
    assert torch.equal(generate(model, tokens=6), generate(eager, tokens=6)) and stats(model).captures == before


@pytest.mark.thorough
def test_flashinfers_decode_wrapper_reads_the_cache_in_place(flashinfer):
    eager = model_of(num_hidden_layers=1, head_dim=64, initializer_range=0.02).half()
    model, asked = (
        compiled_copy(eager, kernel="flashinfer", token_buckets=[32]),
        dict(return_dict_in_generate=True, output_logits=True),
    )
    assert_same(*(generate(each, ends=None, tokens=4, **asked).logits for each in (model, eager)), tolerance=1e-2)
    assert stats(model).replays and sum(module.paged_runs for module in flashinfer.values()) >= 3


@pytest.mark.parametrize("place", slow_except(["cpu", "disk"], "cpu"))
@pytest.mark.thorough
def test_a_hybrid_under_accelerates_hooks(place, steps, tmp_path):
    accelerate, eager = pytest.importorskip("accelerate"), model_of("hybrid")
    places = {
        "model.embed_tokens": "cpu",
        "model.layers": place,
        "model.norm": "cpu",
        "model.rotary_emb": "cpu",
        "lm_head": "cpu",
    }
    hooked = accelerate.dispatch_model(copy.deepcopy(eager), places, offload_dir=tmp_path, force_hooks=True)
    model = ragged_compile.compile(hooked, compiler="eager")
    assert torch.equal(generate(model), generate(eager))
    assert [count for count, *_ in steps] == [4, 3, 2, 2] + [1] * 7
    assert stats(model).graphs == (3 if torch.__version__ < (2, 12) else 2)  # there the root's hook breaks the graph


@pytest.mark.thorough
def test_chunks_over_sliding_layers_whose_lengths_become_constants():
    eager = stock("mistral", "AutoModelForCausalLM", **SMALL | dict(sliding_window=5, num_hidden_layers=2))
    model = ragged_compile.compile(copy.deepcopy(eager), compiler="eager", strict=True)
    for lengths in [13, 2, 6], [4, 21, 9]:
        batch = batch_of(keep_of(lengths, side="left"))
        got, want = (each.generate(**batch, max_new_tokens=3, prefill_chunk_size=6) for each in (model, eager))
        assert torch.equal(got, want)
    assert stats(model).packed_calls and "internal-error" not in stats(model).fallbacks
