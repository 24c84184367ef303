"""Adds what one packed run saved to its call's counts."""

from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.core.running import Call
from ragged_compile.frontend.variant import Variant
from ragged_compile.ops.select import Selection, Tally

_NOTHING_TO_SKIP = Remark(Reason.NOTHING_TO_SKIP, "every row of this batch is needed")
_TOO_SMALL = Remark(Reason.TOO_SMALL, "the batch ran at its padded size")


def why_nothing_is_saved(selection: Selection | Tally) -> Remark | None:
    if isinstance(selection, Selection):
        return _NOTHING_TO_SKIP if selection.skips_nothing else None
    return {None: _TOO_SMALL, selection.rows * selection.columns: _NOTHING_TO_SKIP}.get(selection.tokens)


def count_packed(call: Call, variant: Variant, selection: Selection | Tally) -> int:
    """Returns the multiplications that the run skipped."""
    if isinstance(selection, Tally):
        before, after = selection.rows * selection.columns, selection.tokens or 0
        skipped = variant.work_per_token[selection.space] * (before - selection.size)
    else:
        before, after = selection.tokens
        row_sets = zip(variant.work_per_token, selection.shapes, selection.sizes, strict=True)
        skipped = sum([work * (rows * columns - size) for work, (rows, columns), size in row_sets])
    call.packed = True
    call.counts["padded_tokens"] += before
    call.counts["packed_tokens"] += after
    call.counts["skipped_work"] += skipped
    return skipped
