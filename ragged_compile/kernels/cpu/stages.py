"""Runs pieces and attention in turn, from one C++ call."""

import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ragged_compile.kernels.attention.plan import Plan
from ragged_compile.kernels.cpu import cpp_pieces

_NO_SCHEDULE, _ADDRESSES = bytes(24), struct.Struct("2P")  # `Stage` in pieces.cpp
PLAN_VALUES = 5


class NativeStage(NamedTuple):
    """Attention's slots are those of q, k, v and its result, and then its `plan_values`."""

    slots: Sequence[int]
    schedule: bytes = _NO_SCHEDULE
    attention: bytes | None = None


def plan_values(plan: Plan) -> list[int]:
    return [*plan.addresses, len(plan.q_offsets) - 1]


class NativeStages:
    def __init__(self, stages: Sequence[NativeStage]) -> None:
        self._held = [(stage, array("q", stage.slots).tobytes()) for stage in stages]
        self._schedules = {stage.schedule for stage in stages if not stage.attention}
        self._encoded = b"".join(
            stage.schedule
            + _ADDRESSES.pack(
                cpp_pieces.address_of(stage.attention) if stage.attention else 0, cpp_pieces.address_of(slots)
            )
            for stage, slots in self._held
        )

    def workspace_bytes(self, rows: int) -> int:
        threads, of = torch.get_num_threads(), cpp_pieces.functions().workspace_bytes
        return max([of(schedule, rows, threads) for schedule in self._schedules])

    def run(self, values: Sequence[int], rows: int, workspace: int) -> None:
        table = array("Q", values).tobytes()
        cpp_pieces.functions().run_stages(
            self._encoded, len(self._held), table, rows, torch.get_num_threads(), workspace
        )
