"""`generate` with random prompts, settings, processors and caches. All that it returns or shows must equal eager's.

The models are in double precision, so that no two tokens tie within rounding. Each is compiled once for many seeds.
"""

import contextlib
import copy
import functools
import random
import warnings
from unittest import mock

import torch
import transformers

import ragged_compile
from tests.support.checks import assert_same, compiled_copy
from tests.support.models import DECODER, VOCABULARY, keep_of, stock

FAMILIES = {
    "llama": ("llama", {}),
    "eager-attention": ("llama", {"attn_implementation": "eager"}),
    "window": ("mistral", {"sliding_window": 6}),
}


@functools.cache
def _pair(family):
    torch.manual_seed(0)
    name, settings = FAMILIES[family]
    eager = stock(name, "AutoModelForCausalLM", **DECODER | settings | {"num_hidden_layers": 1}).double()
    return eager, compiled_copy(eager)


def _prompts(rng):
    width, rows = rng.choice([4, 9, 24]), rng.choice([1, 3, 4])
    lengths = [width, *(rng.choice([width, rng.randint(1, width)]) for _ in range(rows - 1))]
    keep = keep_of(lengths, side=rng.choice(["left", "left", "left", "right"]))
    ids = torch.randint(3, VOCABULARY, keep.shape)
    ids[:, :-2] = ids[:1, :-2] if rng.random() < 0.3 else ids[:, :-2]
    given = {"input_ids": ids * keep, "attention_mask": keep.long()}
    return given | ({"position_ids": (torch.arange(width) % 12).repeat(rows, 1)} if rng.random() < 0.1 else {})


def _settings(rng):
    settings = {"max_new_tokens": rng.randint(2, 6), "pad_token_id": 0, "disable_compile": True}
    settings["eos_token_id"] = rng.sample(range(3, VOCABULARY), 30) if rng.random() < 0.5 else None
    ways = [{}, {}, {"do_sample": True}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 2}]
    caches = [{}, {}, {}, {"use_cache": False}, {"cache_implementation": "static"}, {"prefill_chunk_size": 5}]
    settings |= rng.choice(ways) | rng.choice(caches) | rng.choice([{}, {}, {"repetition_penalty": 1.3}])
    if rng.random() < 0.6:
        settings |= {"return_dict_in_generate": True, "output_logits": True}
    return settings


# Each is a processor's work at one step, given the caller's own cache, if any, and a list that the oracle compares.
PROCESSORS = {
    "none": None,
    "changes-the-model": None,
    "patches-the-preparation": None,
    "changes-it-between-two-loops": None,
    "watches-each-steps-outputs": None,
    "watches-the-scores": lambda scores, cache, seen: seen.append(scores.clone()),
    "mixes-the-sequences": lambda scores, cache, seen: scores.add_(scores.nan_to_num(neginf=0).mean(0)),
    "reads-the-cache": lambda scores, cache, seen: cache and seen.append(cache.layers[0].keys.mean(2)),
    "keeps-the-cache": lambda scores, cache, seen: cache and seen.append(cache.layers[0].values),
    "steers-the-cache": lambda scores, cache, seen: cache and cache.layers[0].values[::2].mul_(0.5),
}


def _twice(model, input_ids, logits_processor, stopping_criteria, generation_config, **kwargs):
    for model.model.layers[0].self_attn.scaling in 0.3, 0.9:
        result = model._sample(
            input_ids, logits_processor, stopping_criteria, generation_config, **copy.deepcopy(kwargs)
        )
    return result


def _generated(model, prompts, settings, owns_cache, processor, is_hooked):
    def rescale(ids, scores):
        model.model.layers[0].self_attn.scaling = 0.3 * (1 + ids.shape[1] % 2)
        return scores

    model.model.layers[0].self_attn.scaling = 0.3
    seen, cache = [], transformers.DynamicCache(config=model.config) if owns_cache else None
    own = {"past_key_values": cache} if owns_cache else {}
    stock, patch = model.prepare_inputs_for_generation, contextlib.nullcontext()
    if processor == "patches-the-preparation":
        disguised = functools.wraps(stock)(lambda ids, **given: rescale(ids, stock(ids, **given)))
        patch = mock.patch.object(model, "prepare_inputs_for_generation", disguised)
    elif processor == "watches-each-steps-outputs":
        update = model._update_model_kwargs_for_generation

        def watching(outputs, *args, **kwargs):
            seen.append(outputs.logits[:, -1].clone())
            return update(outputs, *args, **kwargs)

        patch = mock.patch.object(model, update.__name__, watching)
    elif processor == "changes-it-between-two-loops":
        own["custom_generate"] = _twice
    elif processor == "changes-the-model":
        own["logits_processor"] = [rescale]
    elif PROCESSORS[processor]:
        own["logits_processor"] = [lambda ids, scores: (PROCESSORS[processor](scores, cache, seen), scores)[1]]
    torch.manual_seed(1)
    hook = model.register_forward_hook(lambda module, args, out: seen.append(out.logits)) if is_hooked else None
    with patch, hook or contextlib.nullcontext():
        return model.generate(**prompts, **settings, **own), cache, seen


def run_seed(seed):
    """The verdict, and what failed."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    family, prompts, settings = rng.choice(list(FAMILIES)), _prompts(rng), _settings(rng)
    owns_cache = rng.random() < 0.3 and not settings.keys() & {"use_cache", "cache_implementation"}
    others = owns_cache, rng.choice(["none"] * 4 + list(PROCESSORS)), rng.random() < 0.05
    eager, model = _pair(family)
    try:
        want = _generated(eager, prompts, settings, *others)
    except (RuntimeError, IndexError, ValueError, TypeError, AttributeError):
        return "unfit", ""
    before = ragged_compile.stats(model)
    try:
        with warnings.catch_warnings(action="ignore"):
            assert_same(_generated(model, prompts, settings, *others), want, tolerance=1e-5)
        after = ragged_compile.stats(model)
        assert not after.fallbacks.keys() & {"internal-error", "recompile-limit"}, after
    except Exception as error:
        return "WRONG", f"seed {seed} ({family}, {settings}, {others}): {type(error).__name__}: {str(error)[:300]}"
    return "packed" if after.packed_calls > before.packed_calls else "padded", ""
