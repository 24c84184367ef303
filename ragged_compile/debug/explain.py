"""`explain`: runs one call, and tells what was packed and why the rest wasn't."""

import dataclasses
from typing import Any

from ragged_compile.core.stats import Ledger
from ragged_compile.debug.collect import Collector
from ragged_compile.debug.report import Report
from ragged_compile.debug.trial_call import Subject
from ragged_compile.frontend.entry import Entry
from ragged_compile.frontend.saving.store import Store


def explain(model: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Calls `model` once, as `compile` would run it, and reports on what packed.

    `model` may also be a method such as `lm.generate`, or a pipeline or `SentenceTransformer` given texts.
    It needn't be compiled. If it is, its options are used, and the report tells which outputs its
    earlier calls had to finish. Neither it nor its `stats` change.
    """
    subject = Subject(model, "explain")
    options = dataclasses.replace(subject.options, compiler="eager", strict=False, check=0, background=False)
    if not options.allows_full_graphs:  # only a full graph can change which kernel runs, so no batch is captured
        options = dataclasses.replace(options, token_buckets=(1,))
    collector, ledger = Collector(subject.name, subject.options), Ledger()

    store = Store(options)
    subject.call(lambda forward: Entry(forward, store, ledger, collector.add, keeps_stages=True), args, kwargs)
    return Report(collector.record([*subject.finished, *ledger.snapshot().finished]))
