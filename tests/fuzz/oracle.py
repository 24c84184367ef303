"""Runs one recipe compiled and eager, and judges it by the contract. It uses nothing of the compiler's own analysis."""

import contextlib
import gc
import linecache
import math
import random
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import ragged_compile
from ragged_compile.kernels import registry
from tests.fuzz import grammar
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
    names |= {"untraced": untraced, "flex": flex}
    linecache.cache["<fuzzed>"] = len(source), None, source.splitlines(keepends=True), "<fuzzed>"
    exec(compile(source, "<fuzzed>", "exec"), names)
    return type("Fuzzed", (Parts,), {"forward": names["forward"]})()


def batches_of(recipe, seed):
    """Two layouts of one shape, then another shape. In the first, as many sequences as columns hide swapped axes."""
    rng = random.Random(seed)
    shapes = [rng.choice([(3, 9), (4, 4), (5, 12)])] * 2 + [rng.choice([(2, 7), (4, 13)])] * (recipe.entry == "compile")
    for rows, columns in shapes:
        lengths = torch.tensor([columns, *(rng.randint(1, columns - 2) for _ in range(rows - 1))])
        keep = torch.arange(columns) < lengths[torch.randperm(rows), None]
        keep = {"right": keep, "left": keep.flip(1), "holes": keep[:, torch.randperm(columns)]}[recipe.side]
        yield torch.randint(1, 50, keep.shape) * keep, keep.long()


def may_be_zero(recipe, keep):
    """[B, S]: the padding positions, less those that predict a real token."""
    if grammar.OUTPUTS[recipe.output][1] == grammar.EXACT or recipe.pattern in grammar.NO_PADDING_MASK:
        return None
    return ~(keep | F.pad(keep[:, 1:], (0, 1))) if recipe.pattern in grammar.CAUSAL else ~keep


def _run(recipe, model, ids, mask):
    """The output as [B, S, ...] if it has rows, and the gradients of a loss that reads all that is promised."""
    torch.manual_seed(1)
    casts = torch.autocast("cpu", torch.bfloat16) if recipe.autocast == "caller" else contextlib.nullcontext()
    with torch.set_grad_enabled(recipe.trains):
        with casts:
            out = model(ids, mask)
        out = grammar.AS_BATCH_FIRST.get(recipe.output, lambda out, shape: out)(out, ids.shape)
        results = {"output": out.detach(), "memory": model.memory.clone()}
        if recipe.trains:
            read, free = out.float(), may_be_zero(recipe, mask.bool())
            read = read if free is None else read.masked_fill(free[..., None], 0)
            weights = dict(model.named_parameters())
            # Not a clamp, which would drop the rows where eager has NaN from eager's loss alone.
            loss = (read.masked_fill(read.abs() > 50, 0) * torch.randn(read.shape)).sum()
            gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
            results["gradients"] = torch.cat([gradient.flatten() for gradient in gradients])
    return results


def _difference(recipe, name, got, want, keep):
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"{name} is {got.dtype} {tuple(got.shape)}, not {want.dtype} {tuple(want.shape)}"
    got, want, tolerance = got.float(), want.float(), 2e-3 if recipe.autocast == "none" else 6e-2
    usual = want[want.abs() < 50]
    scale = max(1.0, float(usual.abs().max())) if usual.numel() else 1.0
    # Eager's NaN starts in a row that sees no key, and leaks through zero weights. The contract lets that go.
    right = torch.isclose(got, want, rtol=tolerance, atol=tolerance * scale) | want.isnan()
    if name == "output" and (free := may_be_zero(recipe, keep)) is not None:
        right |= (got == 0) & free[..., None]
    return (
        None if right.all() else f"{name} is off by {(got - want)[~right].abs().max():.3g}, at a scale of {scale:.3g}"
    )


def judge(recipe, seed):
    forget_graphs()
    torch.manual_seed(seed)
    eager, batches = model_of(recipe), list(batches_of(recipe, seed))
    model = compiled_copy(eager, recipe.entry, freeze=seed % 2 == 1)  # which runs the C++ kernels, and no Inductor
    try:
        expected = [_run(recipe, eager, *batch) for batch in batches]
    except (RuntimeError, IndexError, ValueError) as error:
        return Outcome("unfit", str(error))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            actual = [_run(recipe, model, *batch) for batch in batches]  # all first, so an overwritten result shows
        except Exception as error:
            return Outcome("WRONG", f"it raised {type(error).__name__}: {str(error)[:300]}")
    stats = ragged_compile.stats(model)
    if faults := _FAULTS.intersection(stats.fallbacks):
        return Outcome("WRONG", next((str(w.message) for w in caught if any(f in str(w.message) for f in faults)), ""))
    for got, want, (_, mask) in zip(actual, expected, batches, strict=True):
        for name in want:
            if difference := _difference(recipe, name, got[name], want[name], mask.bool()):
                return Outcome("WRONG", difference)
    return Outcome("packed" if stats.packed_calls and stats.saved_work > 0 else "padded", ", ".join(stats.fallbacks))


def shrink(recipe, seed):
    """Drops one choice at a time, for as long as the model stays wrong."""
    while simpler := next((each for each in recipe.simpler() if judge(each, seed).verdict == "WRONG"), None):
        recipe = simpler
    return recipe


def failure_text(recipe, seed):
    small = shrink(recipe, seed)
    habits = f"entry={small.entry}, side={small.side}, trains={small.trains}, autocast={small.autocast}"
    return f"seed {seed} ({habits}): {judge(small, seed).detail}\n{small.source()}"


def start_worker():
    torch.set_num_threads(1)
    registry.FIXED_ORDER = True  # so that a seed repeats
    torch._dynamo.config.fake_tensor_cache_enabled = False  # on models this small it costs more than it saves
    judge(grammar.Recipe(), 0)
    gc.freeze()


def run_seed(seed):
    outcome = judge(grammar.Recipe.of(seed), seed)
    return outcome.verdict, failure_text(grammar.Recipe.of(seed), seed) if outcome.verdict == "WRONG" else ""


def hunt(fault, seeds):
    """Whether some seed shows the planted fault. It tries them in order, knowing nothing of it."""
    with FAULTS[fault].planted():
        seed = next((seed for seed in seeds if judge(grammar.Recipe.of(seed), seed).verdict == "WRONG"), None)
        print(f"{fault}: {'NOT FOUND' if seed is None else failure_text(grammar.Recipe.of(seed), seed)}", flush=True)
    return seed is not None
