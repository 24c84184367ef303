"""Adds what one packed run saved to its call's counts."""

from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.core.running import Call
from ragged_compile.frontend.variant import GraphRun
from ragged_compile.ops.select import Selection, Tally

_NOTHING_TO_SKIP = Remark(Reason.NOTHING_TO_SKIP, "every row of this batch is needed")
_TOO_SMALL = Remark(Reason.TOO_SMALL, "the batch ran at its padded size")


def _why_nothing_is_saved(selection: Selection | Tally) -> Remark | None:
    """Returns the reason if a packed run skipped no rows, and None if it skipped some."""
    if isinstance(selection, Selection):
        return _NOTHING_TO_SKIP if selection.skips_nothing else None
    return {None: _TOO_SMALL, selection.sequences * selection.columns: _NOTHING_TO_SKIP}.get(selection.tokens)


def account_for(run: GraphRun, call: Call) -> int:
    """Counts a packed run's tokens, or records why it saved none. Returns the multiplications that it skipped."""
    assert run.outcome
    selection, work_per_token = run.outcome.selection, run.variant.work_per_token
    if remark := _why_nothing_is_saved(selection):
        call.remark(remark)
        run.refusal = remark
        return 0
    if isinstance(selection, Tally):
        before, after = selection.sequences * selection.columns, selection.tokens or 0
        skipped = sum([work * (before - size) for work, size in zip(work_per_token, selection.sizes, strict=True)])
    else:
        before, after = selection.tokens
        row_sets = zip(work_per_token, selection.shapes, selection.sizes, strict=True)
        skipped = sum([work * (sequences * columns - size) for work, (sequences, columns), size in row_sets])
    call.counts["packed_calls"] = 1
    call.counts["padded_tokens"] += before
    call.counts["packed_tokens"] += after
    call.counts["skipped_work"] += skipped
    return skipped
