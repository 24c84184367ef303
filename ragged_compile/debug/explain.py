"""`explain`, which runs one call and reports what was packed and why the rest wasn't."""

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

    `model` may also be a method such as `lm.generate`, or a pipeline or `SentenceTransformer` given texts. It needn't
    be compiled. If it is, its options are used, and the report also names the outputs whose padding its earlier calls
    had to compute. Neither the model nor its `stats` change.
    """
    subject = Subject(model, "explain")
    options = dataclasses.replace(subject.options, compiler="eager", strict=False, check=0, background=False)
    # Only a full CUDA graph can change which kernel runs. Without those, a capture would show nothing, so a bucket of
    # one token keeps batches from being captured.
    if not options.allows_full_graphs:
        options = dataclasses.replace(options, token_buckets=(1,))
    collector, ledger = Collector(subject.name, subject.options), Ledger()

    store = Store(dataclasses.replace(options, cache=False))
    subject.call(lambda forward: Entry(forward, store, ledger, collector.add, keeps_stages=True), args, kwargs)
    return Report(collector.record([*subject.finished, *ledger.snapshot().finished]))
