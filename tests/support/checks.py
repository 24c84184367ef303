"""Compares a compiled model with eager, by the contract, and proves whether it packed."""

import contextlib
import copy
import functools
from collections.abc import Mapping
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ragged_compile
from ragged_compile.api.compile import options_of
from ragged_compile.core import running
from ragged_compile.core.stats import Ledger
from ragged_compile.frontend.backend import Backend
from ragged_compile.frontend.model import find
from ragged_compile.partial.memory import Draft
from ragged_compile.partial.tensor import Partial, whole
from tests.support.without_dynamo import compiled_without_dynamo

aten = torch.ops.aten
DEFAULT_ENTRY = "compile"


def leaves(value, path="out"):
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{path}.{key}")
    elif hasattr(value, "layers"):  # a transformers cache
        for index, layer in enumerate(value.layers):
            yield from leaves({"keys": layer.keys, "values": layer.values}, f"{path}.{index}")


def _may_be_zero(path, tensor, real):
    if real is not None and path.endswith((".keys", ".values")):
        return ~real[:, None, -tensor.shape[2] :, None]
    if real is not None and tensor.shape[:2] == real.shape:
        return ~real.view(*real.shape, *[1] * (tensor.ndim - 2))
    return tensor.new_zeros((), dtype=torch.bool)


def assert_same(got, want, real=None, tolerance=1e-4, zeroed=False):
    """Every value must match, and this counts as no read. With `real`, the call itself must have computed those rows.

    If they are `zeroed`, the rows outside `real` may hold zeros instead.
    """
    got, want = dict(leaves(got)), dict(leaves(want))
    assert want and got.keys() == want.keys()

    def compare(path, actual, may_be_zero):
        expected = want[path]
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), path
        assert actual.is_contiguous() or not expected.is_contiguous(), path
        good = torch.isclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
        good |= (actual == 0) & _may_be_zero(path, expected, real) & may_be_zero
        assert good.all(), f"{path} is off by {(actual - expected)[~good].abs().max():.3g}"

    for path, actual in got.items():
        if type(actual) is Partial and _may_be_zero(path, want[path], real).any():
            actual.memory.clean()
            compare(path, actual.draft, may_be_zero=True)
    with running.unrecorded():
        for path, actual in got.items():
            compare(path, whole(actual), zeroed)


def reading_pad_rows():
    """For a block that must read an output's pad rows, which warns."""
    import pytest  # The benchmarks use this file too, in environments that lack it.

    return pytest.warns(ragged_compile.FallbackWarning, match="pad-rows-read")


def lacks_rows(x):
    return type(x) is Partial and type(x.as_operand()) is Draft and not x.memory.is_watched


def real_of(batch):
    return batch["attention_mask"].bool()


class Work(TorchDispatchMode):
    """Counts linear layers' multiplications and the ragged ops, apart from the product's own counters."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.linear = self.runs = self.plans = 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if Partial in types:  # It calls the ops that do the work, and those come back here.
            return NotImplemented
        if getattr(op, "overloadpacket", None) in (aten.mm, aten.addmm):
            self.linear += args[-2].numel() * args[-1].shape[1]
        elif "grouped_mm" in op.name() or op.name() == "ragged::expert_matmul":
            self.linear += args[0].numel() * args[1].shape[-1]
        self.runs += op.name().startswith("ragged::run")
        self.plans += op.name().startswith("ragged::plan")
        return op(*args, **(kwargs or {}))


def work_of(function):
    with Work() as work:
        function()
    return work


def forget_graphs():
    torch._dynamo.reset()


def compiled_copy(model, entry=None, **options):
    options, entry = {"compiler": "eager"} | options, entry or DEFAULT_ENTRY
    model = copy.deepcopy(model)
    if entry == "fx":
        return compiled_without_dynamo(model, **options)
    if entry == "compile":
        return ragged_compile.compile(model, **options)
    model.forward = torch.compile(model.forward, backend="ragged", options=options, dynamic=entry == "dynamic" or None)
    return model


@functools.cache
def _pair(build):
    return (eager := build()), compiled_copy(eager)


def shared_pair(build):
    """A model and its compiled copy, with its counters at zero. Tests marked `shares_compiles` compile it once."""
    eager, compiled = _pair(build)
    find(compiled).ledger = compiled.forward.replacement.ledger = Ledger()
    return eager, compiled


def run_both(model, compiled, batches, real=real_of, tolerance=1e-4):
    """All calls come first, so a result that a later call overwrites is caught."""
    results = [compiled(**batch) for batch in batches]
    for got, batch in zip(results, batches, strict=True):
        assert_same(
            got, model(**batch), real(batch) if real else None, tolerance, options_of(compiled).pad_rows == "zero"
        )


def check_packs(model, batches, real=real_of, share=None, tolerance=1e-4, full_batches=0, **options):
    """`share` bounds the last batch's linear work; by default, its real tokens and one more per row.

    `full_batches` counts those of which every row is needed.
    """
    compiled = compiled_copy(model, **options)
    run_both(model, compiled, batches, real, tolerance)
    stats = ragged_compile.stats(compiled)
    assert stats.packed_calls == len(batches) - full_batches and not stats.finished, stats
    last = batches[-1]
    packed, padded = work_of(lambda: compiled(**last)), work_of(lambda: model(**last))
    keep = (real or real_of)(last)
    assert packed.runs
    assert packed.linear / padded.linear <= (share or 1.02 * (keep.sum() + len(keep)) / keep.numel())
    return compiled


def step_of(model, batch, loss_of=lambda out: out):
    """A training step's loss and gradients."""
    with torch.enable_grad():
        model.zero_grad()
        loss = loss_of(model(**batch))
        loss.backward()
    return loss.detach(), {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def check_trains(model, batches, share, loss_of=lambda out: out, **options):
    """The gradients are eager's, for at most `share` of its linear work on the last batch."""
    compiled = compiled_copy(model, **options)
    for batch in batches:
        got, want = (step_of(each, batch, loss_of) for each in (compiled, model))
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
    packed, padded = (work_of(lambda each=each: step_of(each, batches[-1], loss_of)) for each in (compiled, model))
    assert packed.runs and packed.linear / padded.linear <= share
    return compiled


def check_padded(model, batches, reason, **options):
    """Every row equals eager's, nothing ragged runs, and `stats` says why."""
    compiled = compiled_copy(model, **options)
    run_both(model, compiled, batches, real=None)
    stats = ragged_compile.stats(compiled)
    assert stats.packed_calls == 0 and stats.fallbacks.get(reason) == len(batches), stats
    assert not work_of(lambda: compiled(**batches[-1])).runs
    return compiled


@contextlib.contextmanager
def traced_graphs():
    """Lists the graphs that Dynamo traces meanwhile."""
    seen, stock = [], Backend.__call__
    with mock.patch.object(Backend, "__call__", lambda self, *given: seen.append(1) or stock(self, *given)):
        yield seen
