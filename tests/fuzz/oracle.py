"""Runs one recipe compiled and eager. All that its caller sees must be equal."""

import contextlib
import copy
import functools
import gc
import itertools
import linecache
import math
import os
import random
import sys
import tempfile
import types
import warnings
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import ragged_compile
from ragged_compile.kernels import registry
from ragged_compile.partial.habit import Habit
from tests.fuzz import generation, grammar, helpers, situations
from tests.fuzz.callers import LATER, Caller
from tests.fuzz.faults import FAULTS
from tests.support.checks import compiled_copy, forget_graphs

_FAULTS = {"internal-error", "kernel-failed"}


class Outcome(NamedTuple):
    verdict: str  # "packed", "padded", "unfit" if eager fails too, or "WRONG"
    detail: str = ""


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.qkv, self.norm = nn.Embedding(50, 16), nn.Linear(16, 48), nn.LayerNorm(16)
        self.a, self.b, self.convolution = nn.Linear(16, 16), nn.Linear(16, 16), nn.Conv1d(16, 16, 3, padding=1)
        self.slopes, self.bias = nn.Parameter(torch.rand(2, 1, 1)), nn.Parameter(torch.randn(2, 16, 16))
        self.heads, self.distances = nn.Parameter(torch.randn(2, 2, 1, 1)), nn.Parameter(torch.randn(31, 8) * 0.3)
        self.register_buffer("pattern", torch.ones(16, 16, dtype=torch.bool).tril(torch.initial_seed() % 2))
        self.register_buffer("memory", torch.zeros(5, 16, 16))
        self.last, self.history = None, [torch.zeros(2, 2, 16)]

    def counted(self, x):
        """Has a side effect, which a checkpoint repeats in the backward."""
        self.memory[4, 15, 15] += 1
        return x.tanh()


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 1)
    backward = staticmethod(lambda context, gradient: -0.5 * gradient)


@torch.compiler.disable
def untraced(function, x):
    return function(x)


def flex(q, k, v, allowed):
    rows, heads, length, _ = q.shape
    pairs = allowed.expand(rows, heads, length, length).contiguous()
    blocks = create_block_mask(lambda row, head, i, j: pairs[row, head, i, j], *pairs.shape, "cpu")
    return flex_attention(q, k, v, block_mask=blocks)


def model_of(recipe):
    source, names = recipe.source(), {"torch": torch, "F": F, "math": math, "sdpa": F.scaled_dot_product_attention}
    names |= {
        "untraced": untraced,
        "flex": flex,
        "os": os,
        "checkpoint": checkpoint,
        "Reversed": Reversed,
        "helpers": helpers,
    }
    linecache.cache["<fuzzed>"] = len(source), None, source.splitlines(keepends=True), "<fuzzed>"
    module = sys.modules.setdefault("fuzzed", types.ModuleType("fuzzed"))  # A saved program names its modules.
    vars(module).update(names)
    exec(compile(source, "<fuzzed>", "exec"), vars(module))
    return type("Fuzzed", (Parts,), {"forward": module.forward})()


def batches_of(recipe, seed):
    """Two layouts of one shape, then another shape. In the first, as many sequences as columns hide swapped axes."""
    rng = random.Random(seed)
    shapes = [rng.choice([(3, 9), (4, 4), (5, 12)])] * 2 + [rng.choice([(2, 7), (4, 13)])] * (recipe.entry == "compile")
    for rows, columns in shapes:
        lengths = torch.tensor([columns, *(rng.randint(1, columns - 2) for _ in range(rows - 1))])
        keep = torch.arange(columns) < lengths[torch.randperm(rows), None]
        keep = {"right": keep, "left": keep.flip(1), "holes": keep[:, torch.randperm(columns)]}[recipe.side]
        yield torch.randint(1, 50, keep.shape) * keep, keep.long()


def _run(recipe, model, ids, mask, chain, compiled):
    """What the caller sees during one call and its backward, and the tensors that it keeps for later."""
    torch.manual_seed(1)
    ids, mask = ids.clone(), mask.clone()
    casts = torch.autocast("cpu", torch.bfloat16) if recipe.autocast == "caller" else contextlib.nullcontext()
    with torch.set_grad_enabled(recipe.trains):
        with casts:
            out = model(ids, mask)
        outputs = list(out) if isinstance(out, tuple) else [out]
        names = {"out": out, "torch": torch} | dict(zip("BS", ids.shape, strict=True))
        rows = eval(grammar.AS_ROWS[recipe.output], names).float() if recipe.output in grammar.AS_ROWS else None
        caller = Caller(rows, mask.bool(), recipe.trains, model=model, ids=ids, mask=mask, compiled=compiled)
        caller.run([name for name in chain if name not in LATER and rows is not None])
        seen = [*(caller.seen or outputs), model.memory.clone()]
        if recipe.trains:
            # Not a clamp, which would drop the rows where eager has NaN from eager's loss alone.
            terms = [x.float().masked_fill(x.abs() > 50, 0) * torch.randn(x.shape) for x in seen if x.requires_grad]
            weights = [*model.parameters(), *caller.weights]
            model.zero_grad()
            sum((term.sum() for term in terms), torch.zeros((), requires_grad=True)).backward()
            # A weight that gets a gradient in eager, even one of zeros, must get one. NaN stands for none.
            seen.append(torch.tensor([math.nan if x.grad is None else 0.0 for x in weights]))
            (0 * sum(x.sum() for x in weights)).backward()
            seen += [
                torch.cat([x.grad.flatten() for x in weights]),
                *(x.grad for x in caller.retained if x.grad is not None),
            ]
    caller.run([name for name in chain if name in LATER])
    kept = [*outputs, caller.names["t"]] if rows is not None else outputs
    return [x.detach() for x in seen], [x.detach() for x in kept]


def _moved_on(model, change_process, is_loaded=False, **options):
    """The model for the calls in the changed process. One whose program can't be saved goes on as it is."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "program")
        with contextlib.suppress(ValueError, RuntimeError):
            ragged_compile.save(model, path) if is_loaded else None
        change_process()
        if not os.path.exists(path):
            return model
        forget_graphs()
        return ragged_compile.load(ragged_compile.restore(model), path, compiler="eager", **options)


def _run_again(model, change_process, entry, **options):
    """The model as a later run of its script would have it, which knows of the earlier one only by the cache."""
    change_process()
    forget_graphs()
    if entry == "compile":
        return ragged_compile.compile(model, compiler="eager", **options)
    model.forward = torch.compile(
        type(model).forward.__get__(model), backend="ragged", options={"compiler": "eager"} | options
    )
    return model


def _run_all(recipe, model, calls, compiled, moved_on):
    """The result of `_run` for each call, with what the hooks kept, and the model that the last call ran."""
    results, captured = [], []
    for hook in recipe.hooks:
        situations.add_hook(model, *hook, captured)
    with contextlib.ExitStack() as stack:
        for number, call in enumerate(calls):
            torch.manual_seed(number)
            for name in (name for at, name in recipe.changes if at == number):
                model = situations.CHANGES[name](model) or model
            if recipe.later_process and number == len(calls) // 2:
                contexts = [situations.PROCESSES[recipe.later_process]]
                contexts += [situations.EDITS[recipe.edit][1]] if recipe.edit and recipe.is_edited else []
                model = moved_on(model, lambda contexts=contexts: [stack.enter_context(each()) for each in contexts])
            results.append(_run(recipe, model, *call, compiled))
            stored = [vars(part).get("captured") for part in model.children()]
            results[-1][1].extend(x.detach() for x in tree_leaves([captured, stored]) if x is not None)
            captured.clear()
    return results, model


def _difference(recipe, got, want):
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"is {got.dtype} {tuple(got.shape)}, not {want.dtype} {tuple(want.shape)}"
    got, want, tolerance = got.float(), want.float(), 2e-3 if recipe.autocast == "none" else 6e-2
    usual = want[want.abs() < 1e3]
    scale = max(1.0, float(usual.abs().max())) if usual.numel() else 1.0
    # Eager's NaN starts in a row that sees no key, and leaks through zero weights. The contract lets that go.
    right = torch.isclose(got, want, rtol=tolerance, atol=tolerance * scale) | want.isnan()
    return None if right.all() else f"is off by {(got - want)[~right].abs().max():.3g}, at a scale of {scale:.3g}"


def _first_difference(recipe, model, actual, expected):
    """The kept tensors are read last, so a result that a later call has overwritten shows."""
    # Registering a parametrisation writes to the weight in place, so the contract lets earlier calls' outputs raise.
    last_write = max((at for at, name in recipe.changes if name == "weight-parametrised"), default=0)
    # So it does once a function of torch's that they were computed with is replaced, as the real rows then differ.
    if recipe.later_process in situations.REPLACE_TORCH or (
        recipe.is_edited and recipe.edit in situations.REPLACE_TORCH
    ):
        last_write = len(actual) // 2
    for call, ((got, _), (want, _)) in enumerate(zip(actual, expected, strict=True)):
        for at, pair in enumerate(zip(got, want, strict=True)):
            with contextlib.suppress(*[ragged_compile.LateReadError] * (call < last_write)):
                if difference := _difference(recipe, *pair):
                    return f"in call {call}, seen value {at} of {len(got)} {difference}"
    for weight in model.parameters() if recipe.overwrites else ():
        weight.data += torch.randn_like(weight)
    for call, ((_, got), (_, want)) in enumerate(zip(actual, expected, strict=True)):
        for at, pair in enumerate(zip(got, want, strict=True)):
            with contextlib.suppress(*[ragged_compile.LateReadError] * (recipe.overwrites or call < last_write)):
                if difference := _difference(recipe, *pair):
                    return f"after call {call}, kept tensor {at} of {len(got)} {difference}"
    return None


def _calls_of(recipe, seed, eager):
    """A chain would magnify half precision's rounding, and turn the NaN that the contract lets go into other values."""
    batches = list(batches_of(recipe, seed))
    with torch.no_grad():
        outputs = [x for batch in batches for x in tree_leaves(copy.deepcopy(eager)(*batch))]
    is_steady = recipe.autocast == "none" and not any(x.isnan().any() for x in outputs)
    chains = [[name for name in chain if is_steady or name in LATER] for chain in recipe.chains or [()] * 3]
    return [(*batch, chain) for batch, chain in zip(itertools.cycle(batches), chains)]


def judge(recipe, seed):
    with tempfile.TemporaryDirectory() as folder:
        return _judge(recipe, seed, folder if recipe.edit else False)


def _judge(recipe, seed, cache):
    forget_graphs()
    torch.manual_seed(seed)
    eager, twin = model_of(recipe), model_of(recipe)  # Each has a class of its own, which a change may patch.
    twin.load_state_dict(eager.state_dict())
    options = dict(freeze=seed % 2 == 1, cache=cache)  # With `freeze`, the C++ kernels run, but no Inductor.
    model = compiled_copy(twin, recipe.entry, **options)
    compiled = functools.cache(functools.partial(torch.compile, backend="ragged", options={"compiler": "eager"}))
    try:
        calls = _calls_of(recipe, seed, eager)
        expected, _ = _run_all(recipe, eager, calls, lambda function: function, _moved_on)
    except (RuntimeError, IndexError, ValueError) as error:
        return Outcome("unfit", str(error))
    forgetful = contextlib.nullcontext() if recipe.learns else mock.patch.object(Habit, "note_read", lambda self: None)
    with warnings.catch_warnings(record=True, action="always") as caught, forgetful:
        try:
            moved_on = functools.partial(_moved_on, is_loaded=recipe.is_loaded, **options)
            moved_on = functools.partial(_run_again, entry=recipe.entry, **options) if cache else moved_on
            actual, model = _run_all(recipe, model, calls, compiled, moved_on)
            difference = _first_difference(recipe, model, actual, expected)
        except Exception as error:
            return Outcome("WRONG", f"it raised {type(error).__name__}: {str(error)[:300]}")
    messages = (str(each.message) for each in caught)
    if difference := difference or next((text for text in messages if any(f in text for f in _FAULTS)), None):
        return Outcome("WRONG", difference)
    stats = ragged_compile.stats(model)
    return Outcome("packed" if stats.packed_tokens < stats.padded_tokens else "padded", ", ".join(stats.fallbacks))


def shrink(recipe, seed):
    """Drops one choice at a time, for as long as the model stays wrong."""
    while simpler := next((each for each in recipe.simpler() if judge(each, seed).verdict == "WRONG"), None):
        recipe = simpler
    return recipe


def failure_text(recipe, seed):
    small = shrink(recipe, seed)
    habits = f"entry={small.entry}, side={small.side}, trains={small.trains}, autocast={small.autocast}"
    chains = "".join(f"call {at}: {', '.join(chain)}\n" for at, chain in enumerate(small.chains) if chain)
    names = "learns", "overwrites", "hooks", "changes", "later_process", "is_loaded", "edit", "is_edited"
    habits += "".join(f", {name}={getattr(small, name)}" for name in names if getattr(small, name))
    return f"seed {seed} ({habits}): {judge(small, seed).detail}\n{small.source()}{chains}"


def start_worker():
    torch.set_num_threads(1)
    os.environ["RAGGED_COMPILE_CACHE"] = "off"  # Only the part that tests the cache has one, in a folder of its own.
    registry.FIXED_ORDER = True  # so that a seed repeats
    torch._dynamo.config.fake_tensor_cache_enabled = False  # on models this small it costs more than it saves
    judge(grammar.Recipe(), 0)
    gc.freeze()


def run_seed(part, seed):
    if part == "generation":
        return generation.run_seed(seed)
    outcome = judge(recipe := grammar.Recipe.of(seed, part), seed)
    return outcome.verdict, failure_text(recipe, seed) if outcome.verdict == "WRONG" else ""


def hunt(fault, seeds):
    """Whether some seed shows the planted fault. It tries them in order, knowing nothing of it."""
    with FAULTS[fault].planted():
        seed = next((seed for seed in seeds if judge(grammar.Recipe.of(seed), seed).verdict == "WRONG"), None)
        print(f"{fault}: {'NOT FOUND' if seed is None else failure_text(grammar.Recipe.of(seed), seed)}", flush=True)
    return seed is not None
