"""Learns that a caller reads its outputs' padding positions, and records each such read for `stats`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.remarks import LateReadError, Reason, Remark
from ragged_compile.core.stats import Ledger

_PATIENCE = 3  # After this many calls whose padding nobody has read, a graph leaves it out again.


class Habit:
    """A prediction of whether a graph's callers will read its padding. If so, computing it at once beats finishing.

    With `can_finish` false, the first call computes every row, and one read makes all later calls do so.
    """

    def __init__(self, can_finish: bool = True) -> None:
        self._patience = _PATIENCE if can_finish else math.inf
        self._whole_calls: float = 0 if can_finish else 1

    def note_read(self) -> None:
        self._whole_calls = self._patience

    def expects_a_read(self) -> bool:
        """Tells whether this call should compute every row. It counts the call, so ask only once for each."""
        expects = self._whole_calls > 0
        self._whole_calls -= expects
        return expects


@dataclasses.dataclass(eq=False)
class Label:
    """What an output of a graph is called in messages."""

    text: str


@dataclasses.dataclass(eq=False)
class PartialRun:
    """One run of a graph that handed out partial tensors."""

    habit: Habit
    ledger: Ledger
    warns: bool
    skipped_work: int = 0
    was_read: bool = False


class Origin(NamedTuple):
    """A graph's output whose missing rows a partial tensor depends on."""

    run: PartialRun
    label: Label


def reading_line() -> str:
    """Returns the line of the caller's own code that is reading a tensor."""
    return _compat.line_outside("torch", "ragged_compile", "numpy", "copy", "contextlib")


def note_finished(origins: Sequence[Origin], where: str) -> None:
    """Records that an output was finished, and takes back the work that its runs were counted as saving.

    Finishing runs the padded graph, so those runs have saved nothing. `origins` ends with the output that was read.
    """
    for run, _ in origins:
        run.ledger.take_back(run.skipped_work)
        run.skipped_work = 0
    origins[-1].run.ledger.note_finished(f"{origins[-1].label.text} {where}")


def note_read(origins: Sequence[Origin], was_finished: bool) -> None:
    """Records a read of the padding, so that later calls compute every row. Our own tools' reads don't count."""
    if running.is_unrecorded():
        return
    for origin in origins:
        origin.run.habit.note_read()
    (run, label), line = origins[-1], reading_line()
    if was_finished:
        note_finished(origins, f"when read at {line}")
    if not run.was_read:
        run.was_read = True
        detail = f"later calls compute every row, since the padding positions of {label.text} are read"
        run.ledger.note(Remark(Reason.PAD_ROWS_READ, detail, line), run.warns)


def late_read(origins: Sequence[Origin], cause: str) -> LateReadError:
    """Returns the error for a read of rows that can no longer be computed.

    It also makes later calls compute every row, so a caller that catches the error can try again.
    """
    for origin in origins:
        origin.run.habit.note_read()
    return LateReadError(
        f"{reading_line()} reads the padding positions of {origins[-1].label.text}. Its call left them out, and they "
        f"can't be computed now: {cause}. Mask them, read them sooner, or compile with pad_rows='exact'."
    )
