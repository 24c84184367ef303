"""`explain`: runs one call, and tells what was packed and why the rest wasn't."""

import dataclasses
import itertools
from typing import Any, NamedTuple

from torch import nn

from ragged_compile import _compat
from ragged_compile._api import options_of
from ragged_compile._entry import Entry, uncompiled
from ragged_compile._ledger import Call, Ledger
from ragged_compile._remarks import Remark
from ragged_compile.kernels.choice import Choice


class _Verdict(NamedTuple):
    """Neighbouring layers with equal verdicts are told once."""

    what: str
    source: str
    remark: Remark | None
    choice: Choice | None

    def lines(self, modules: list[str]) -> list[str]:
        names = modules if len(modules) < 3 else [modules[0], "...", modules[-1]]
        details = [("in", ", ".join(filter(None, names))), ("at", self.source), ("why", self.remark)]
        if self.choice:
            details.append(("kernel", self.choice.kernel.name))
            details += [("", f"not {name}: {why}") for name, why in self.choice.passed_over.items()]
        title = f"{'padded' if self.remark else 'packed'}: {self.what}" + f" x{len(modules)}" * (len(modules) > 1)
        return [title, *(f"  {label and label + ':':8}{detail}" for label, detail in details if detail)]


class Report:
    """What one call did. Print it."""

    def __init__(self, call: Call) -> None:
        self._verdicts = [
            (_Verdict(f.what, f.source, f.remark or run.refusal, run.kernels.get(f.name)), f.module)
            for run in call.runs
            for f in run.findings
        ]
        told = {verdict.remark.reason for verdict, _ in self._verdicts if verdict.remark}
        self._remarks = [remark for reason, remark in call.remarks.items() if reason not in told]
        self._tokens = call.counts["packed_tokens"], call.counts["padded_tokens"]
        self._graphs = len(call.runs)

    def _summary(self) -> str:
        remarks = [verdict.remark for verdict, _ in self._verdicts if verdict.what.startswith("attention")]
        graphs = f"{self._graphs} graph{'s' * (self._graphs != 1)}"
        text = f"{remarks.count(None)} of {len(remarks)} attentions packed, in {graphs}."
        kept, padded = self._tokens
        return f"{text} {kept} of {padded} tokens computed: {1 - kept / padded:.0%} saved." if padded else text

    def __str__(self) -> str:
        lines = [self._summary()]
        for verdict, group in itertools.groupby(self._verdicts, lambda entry: entry[0]):
            lines += ["", *verdict.lines([module for _, module in group])]
        for remark in self._remarks:
            lines += ["", str(remark)]
        return "\n".join(lines)

    __repr__ = __str__


def explain(model: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Calls `model` once, as `compile` would run it, and reports on each attention.

    The model needn't be compiled. If it is, its options are used; neither it nor its `stats` change.
    """
    if not callable(model):
        raise TypeError(f"explain takes an nn.Module or a function, not a {type(model).__name__}")
    options = dataclasses.replace(options_of(model), compiler="eager", strict=False)
    if options.max_segments is None:  # only a full graph can change which kernel runs
        options = dataclasses.replace(options, cudagraphs="off")
    module = _compat.original_module(model)
    entry = Entry(uncompiled(module.forward if isinstance(module, nn.Module) else module), options)
    call = Call(Ledger(), entry.context, explaining=True)
    entry.run(call, args, kwargs)
    return Report(call)
