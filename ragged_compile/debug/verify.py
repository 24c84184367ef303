"""`verify`, which checks that a compiled call gives the values of the uncompiled one."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ragged_compile.api.model_state import keeping_state
from ragged_compile.core import running
from ragged_compile.core.autocast import ambient_state
from ragged_compile.core.rounding import tolerance_for
from ragged_compile.core.stats import Ledger
from ragged_compile.debug.render_text import counted, printable
from ragged_compile.debug.trial_call import Subject
from ragged_compile.frontend.calls import ModelCall
from ragged_compile.frontend.checking.compare import differs, tensors_in
from ragged_compile.frontend.checking.first_mismatch import first_difference
from ragged_compile.frontend.checking.paddings import paddings_of, with_allowed_zeros
from ragged_compile.frontend.entry import Entry
from ragged_compile.frontend.saving.store import Store
from ragged_compile.partial.memory import Draft
from ragged_compile.partial.tensor import Partial, whole
from ragged_compile.passes.needs.outputs import Policy


class MismatchError(AssertionError):
    """`verify` found a value that differs from the uncompiled model's by more than the contract allows."""


class NothingToCompare(ValueError):
    """The call returned no tensor, array or number for `verify` to compare."""


@dataclasses.dataclass(frozen=True)
class Verification:
    """What `verify` measured on a call that matched. The results of several calls can be added with `+`."""

    tensors: int = 0
    largest_difference: float = 0.0
    zeroed_rows: int = 0  # Under `pad_rows="zero"`, the padding positions that hold zeros in place of their values.
    packed: bool = False

    def __add__(self, other: "Verification") -> "Verification":
        largest = max(self.largest_difference, other.largest_difference)
        zeroed, packed = self.zeroed_rows + other.zeroed_rows, self.packed or other.packed
        return Verification(self.tensors + other.tensors, largest, zeroed, packed)

    def __str__(self) -> str:
        text = f"It matches in {counted(self.tensors, 'tensor')}, to within {self.largest_difference:.1e}."
        if not self.packed:
            return f"{text} Nothing ran packed; explain says why."
        if not self.zeroed_rows:
            return f"{text} That includes the pad rows."
        return f"{text} {counted(self.zeroed_rows, 'non-zero pad row')} zeroed. If you read them, drop pad_rows='zero'."


class _Verifier:
    """Runs each `forward` of a subject both uncompiled and compiled, and adds up the comparisons in `result`."""

    def __init__(self, subject: Subject) -> None:
        self._subject, self.result = subject, Verification()

    def substitute(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a function that runs `forward` uncompiled on copies of its arguments, then compiled, and compares."""
        options = dataclasses.replace(self._subject.options, strict=False, check=0, background=False)
        calls: list[ModelCall] = []
        entry = Entry(forward, Store(dataclasses.replace(options, cache=False)), Ledger(), observe=calls.append)

        def run(*args: Any, **kwargs: Any) -> Any:
            copies = {id(tensor): whole(tensor).detach().clone() for _, tensor in tensors_in((args, kwargs), "")}
            own_args, own_kwargs = copy.deepcopy((args, kwargs), copies | {id(m): m for m in self._subject.modules})
            seed = torch.get_rng_state()
            with keeping_state(self._subject.modules):
                expected = forward(*own_args, **own_kwargs)
            is_random = not torch.equal(seed, torch.get_rng_state()) or any(m.training for m in self._subject.modules)
            torch.set_rng_state(seed)
            actual, call = entry(*args, **kwargs), calls.pop()
            self._compare(_named(actual, args, kwargs), _named(expected, own_args, own_kwargs), call, is_random)
            return actual

        return run

    def _compare(
        self, actual: dict[str, Tensor], expected: dict[str, Tensor], call: ModelCall, is_random: bool
    ) -> None:
        if actual.keys() != expected.keys():
            raise MismatchError(printable(f"only one of the models gives {sorted(actual.keys() ^ expected.keys())}"))
        given = [argument for run in call.runs for argument in run.arguments if isinstance(argument, Tensor)]
        dtypes = {tensor.dtype for tensor in (*given, *expected.values())} | set(ambient_state().values())
        tolerance = tolerance_for(dtypes, any(run.graph.analysis and run.graph.analysis.quantizes for run in call.runs))
        vouched = (run for run in call.runs if run.variant.policy in (Policy.ZERO, Policy.MASKED))
        paddings = [padding for run in vouched for padding in paddings_of(run)]
        largest, zeroed = 0.0, 0
        for path, got, wanted in _comparisons(actual, expected):
            if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
                found, due = (f"{x.dtype} {tuple(x.shape)}" for x in (got, wanted))
                raise MismatchError(printable(f"{path} is {found}, but the uncompiled model's is {due}"))
            wanted, changed = with_allowed_zeros(got, wanted, paddings)
            zeroed = max(zeroed, changed) if self._subject.options.pad_rows == "zero" else 0
            wrong = differs(got, wanted, tolerance)
            gap = (got - wanted).abs().nan_to_num(0, 0) if got.is_floating_point() else torch.zeros(())
            if wrong.any():
                first = tuple(wrong.nonzero()[0].tolist())
                text = f"{path} differs from the uncompiled model's in {int(wrong.sum())} of {wrong.numel()} values: "
                text += f"at {list(first)} it is {got[first].item():.6g}, not {wanted[first].item():.6g}.\n"
                raise MismatchError(printable(text + self._cause(call, tolerance, is_random)))
            largest = max(largest, float(gap.max()) if gap.numel() else 0.0)
        packed = bool(call.counts["packed_calls"])
        self.result += Verification(sum(path.startswith("output") for path in expected), largest, zeroed, packed)

    def _cause(self, call: ModelCall, tolerance: float, is_random: bool) -> str:
        """Returns a sentence on the likely cause of a mismatch, which names the first wrong node if there is one."""
        options, packed = self._subject.options, [run for run in call.runs if run.selection]
        if is_random and any(run.variant.needs and run.variant.needs.analysis.is_random for run in packed):
            return "The model draws random numbers, and packed dropout has a stream of its own. Call eval() first."
        for run in packed:
            if culprit := first_difference(run, options.kernel, tolerance):
                return str(culprit)
        if options.pad_rows == "zero" and len(call.runs) > 1:
            return "Each graph is right in its real rows, so code after a break reads pad rows. Drop pad_rows='zero'."
        return "Run op by op, every node agrees. Try compiler='eager', and check that the model is deterministic."


def _comparisons(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yields (path, actual, expected) for each comparison to make.

    The rows that a partial tensor already holds come first, because computing its padding would mistake a fault in
    those rows for a changed weight.
    """
    for path, got in actual.items():
        if type(got) is Partial and type(draft := got.as_operand()) is Draft and got.shape == expected[path].shape:
            yield path, draft.tensor.where(~draft.missing.to(got.device), whole(expected[path])), whole(expected[path])
    for path, wanted in expected.items():
        yield path, whole(actual[path]), whole(wanted)


def _named(result: Any, args: Any, kwargs: Any) -> dict[str, Tensor]:
    """Returns the tensors of a call's result and arguments, by path. Arguments count, as a model may write to them."""
    outputs = tensors_in(result, "output", numbers=True)
    return dict(itertools.chain(outputs, tensors_in(args, "args"), tensors_in(kwargs, "kwargs")))


def verify(model: Any, /, *args: Any, **kwargs: Any) -> Verification:
    """Calls `model` uncompiled and compiled, without gradients, and compares the results.

    Raises `MismatchError`, which names the first node that differs, if they differ by more than rounding and the
    `pad_rows` option allow. It takes what `explain` takes. With a method such as `generate`, every call of `forward` is
    compared.
    """
    subject = Subject(model, "verify")
    verifier = _Verifier(subject)
    with torch.no_grad(), running.unrecorded():
        subject.call(verifier.substitute, args, kwargs)
    if not verifier.result.tensors:
        raise NothingToCompare(f"{subject.name} returned no tensor, array or number, so there was nothing to compare")
    return verifier.result
