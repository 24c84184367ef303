"""`explain`: runs one call, and tells what was packed and why the rest wasn't."""

import dataclasses
import itertools
from typing import Any

from torch import nn

from ragged_compile import _compat
from ragged_compile._api import options_of
from ragged_compile._entry import Entry, uncompiled
from ragged_compile._graph import GraphRun
from ragged_compile._ledger import Call, Ledger
from ragged_compile._remarks import Remark
from ragged_compile.passes.findings import Finding


class Report:
    """What one call did. Print it."""

    def __init__(self, call: Call) -> None:
        runs = [event for event in call.events if isinstance(event, GraphRun)]
        self._findings = [
            finding.blaming(run.refusal) if run.refusal and not finding.remark else finding
            for run in runs
            for finding in run.findings
        ]
        self._kernels = dict(event for event in call.events if isinstance(event, tuple))
        told = {finding.remark.reason for finding in self._findings if finding.remark}
        self._remarks = [remark for reason, remark in call.remarks.items() if reason not in told]
        self._tokens = call.counts["packed_tokens"], call.counts["padded_tokens"]
        self._graphs = len(runs)

    def _summary(self) -> str:
        attentions = [finding for finding in self._findings if finding.what.startswith("attention")]
        packed = sum(finding.remark is None for finding in attentions)
        text = f"{packed} of {len(attentions)} attentions packed, in {self._graphs} graph{'s' * (self._graphs != 1)}."
        kept, padded = self._tokens
        return (
            f"{text} {kept} of {padded} tokens computed: {1 - kept / padded:.0%} saved." if padded else text
        )

    def _verdict(self, finding: Finding) -> tuple[str, str, Remark | None, str | None]:
        return finding.what, finding.source, finding.remark, self._kernels.get(finding.name)

    def __str__(self) -> str:
        lines = [self._summary()]
        for (what, source, remark, kernel), group in itertools.groupby(self._findings, self._verdict):
            modules = [finding.module for finding in group]
            lines += [
                "",
                f"{'padded' if remark else 'packed'}: {what}" + f" x{len(modules)}" * (len(modules) > 1),
            ]
            names = modules if len(modules) < 3 else [modules[0], "...", modules[-1]]
            details = {"in": ", ".join(filter(None, names)), "at": source, "kernel": kernel, "why": remark}
            lines += [f"  {label + ':':8}{detail}" for label, detail in details.items() if detail]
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
    options = dataclasses.replace(options_of(model), compiler="eager", cudagraphs="off", strict=False)
    module = _compat.original_module(model)
    entry = Entry(uncompiled(module.forward if isinstance(module, nn.Module) else module), options)
    call = Call(Ledger(), entry.context, explaining=True)
    entry.run(call, args, kwargs)
    return Report(call)
