"""Finds out that a model has nothing to gain, so that its user is told and it stops paying for compiles."""

from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.core.running import Call
from ragged_compile.core.stats import Ledger

# The calls that ran as the plain model does must add up to one of these before anything is said.
_LEAST_SECONDS, _LEAST_CALLS = 0.5, 16


class Prospects:
    """How one model's calls have spent their time, until one of them packs.

    A call that has nothing to skip still gains if it runs on our kernels, as a single query does.
    """

    def __init__(self) -> None:
        self.is_open, self.are_poor = True, False
        self._plain_seconds = self._other_seconds = 0.0
        self._plain_calls, self._cause, self._has_warned = 0, "", False

    def note(self, call: Call, seconds: float) -> None:
        """Counts a call, which took `seconds` apart from compiling."""
        if call.counts.get("packed_calls"):
            self.is_open = self.are_poor = False
        elif call.counts.get("plans"):
            self._other_seconds += seconds
        elif call.graphs and call.remarks:
            self._plain_seconds, self._plain_calls = self._plain_seconds + seconds, self._plain_calls + 1
            self._cause = self._cause or next(iter(call.remarks.values())).detail
            self._has_warned |= not all(reason.quiet for reason in call.remarks)

    def judge(self, ledger: Ledger) -> None:
        """Gives up on the model if most of its time goes to calls that run as they would uncompiled."""
        is_enough = self._plain_seconds >= _LEAST_SECONDS or self._plain_calls >= _LEAST_CALLS
        if self.is_open and not self.are_poor and is_enough and self._plain_seconds > self._other_seconds:
            self.are_poor = True
            if not self._has_warned:
                detail = f"no call has packed or run much faster, so new kinds of call now run eagerly: {self._cause}"
                ledger.note(Remark(Reason.NOTHING_TO_GAIN, detail))
