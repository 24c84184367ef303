"""Runs pieces and attention in turn, from one C++ call."""

import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ragged_compile.kernels.cpu import cpp_pieces

_NO_SCHEDULE, _ADDRESSES = bytes(24), struct.Struct("PqP")  # These are the parts of `Stage` in pieces.cpp.


class NativeStage(NamedTuple):
    """One piece, given by its `schedule`, or one encoded call of attention.

    `slots` are the indices of its operands among the values of a run. Attention's replace the first fields of its call.
    """

    slots: Sequence[int]
    schedule: bytes = _NO_SCHEDULE
    attention: bytes | None = None


class NativeStages:
    """A list of stages, encoded once for `run_stages` in pieces.cpp. It keeps alive the bytes that they point to."""

    def __init__(self, stages: Sequence[NativeStage]) -> None:
        self._held = [(stage, array("q", stage.slots).tobytes()) for stage in stages]
        self._schedules = {stage.schedule for stage in stages if not stage.attention}
        self._encoded = b""
        for stage, slots in self._held:
            attention = cpp_pieces.address_of(stage.attention) if stage.attention else 0
            self._encoded += stage.schedule + _ADDRESSES.pack(attention, len(stage.slots), cpp_pieces.address_of(slots))

    def workspace_bytes(self, rows: int) -> int:
        threads, of = torch.get_num_threads(), cpp_pieces.functions().workspace_bytes
        return max([of(schedule, rows, threads) for schedule in self._schedules])

    def run(self, values: Sequence[int], rows: int, workspace: int) -> None:
        """Runs all the stages. `values` are what their slots index, and `workspace` is an address."""
        table, threads = array("Q", values).tobytes(), torch.get_num_threads()
        cpp_pieces.functions().run_stages(self._encoded, len(self._held), table, rows, threads, workspace)
