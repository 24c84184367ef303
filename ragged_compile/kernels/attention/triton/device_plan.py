"""Plans self-attention on the device, in one launch, into buffers that all of a program's graphs share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.kernels.attention.plan import Pattern, Plan, aligned
from ragged_compile.kernels.cuda import Gpu

MOST_SEGMENTS = 4096
_FARTHEST = 1 << 30
_MOST_SCANNED = 1 << 28  # All the programs together may scan this many marks.
_BLOCKS = 512, 4096  # These are the block sizes for a sequence's columns, and for a scan.


class Summary(NamedTuple):
    """What the host reads back about a plan that was made on the device."""

    tokens: int
    keys: tuple[int, ...]  # It counts each mask's keys.
    is_blind: bool  # A token that must see a key sees none.


def can_plan(sequences: int, columns: int) -> bool:
    """Tells whether a batch is small enough to plan on the device, where each sequence scans all the earlier ones."""
    return 0 < sequences <= MOST_SEGMENTS and 0 < sequences * sequences * columns <= _MOST_SCANNED


class DevicePlanner:
    """The buffers and the launcher of the planning kernel.

    Each mask's table holds the five parts of a `Plan`, `_pitch` entries apart, which leaves room for every bucket.
    """

    def __init__(
        self, gpu: Gpu, device: torch.device, bands: Sequence[tuple[int | None, int | None]], most_tokens: int
    ) -> None:
        from ragged_compile.kernels.attention.triton.plan import plan

        self._gpu, self._pitch = gpu, aligned(max(most_tokens, MOST_SEGMENTS + 1))
        self._launch = _compat.TritonLauncher(plan, device)
        edges = [(-_FARTHEST if low is None else low, _FARTHEST if high is None else high) for low, high in bands]
        edges = [[max(-_FARTHEST, min(edge, _FARTHEST)) for edge in (low, high + 1)] for low, high in edges]  # type: ignore[misc]
        with torch.inference_mode(False):
            self._bands = torch.tensor(edges, dtype=torch.int32, device=device)
            self._tables = torch.zeros(len(bands), 5, self._pitch, dtype=torch.int32, device=device)
            self.places = torch.zeros(most_tokens, 2, dtype=torch.long, device=device)  # It becomes `Rows.places`.
            self.last_key_index = self._tables[-1, 4]
            self._summaries = gpu.mailbox(len(bands), 3)

    def plan(self, marks: Tensor, positions: Tensor, room: int, segments: int) -> None:
        """Launches the planner on `marks`, which is [masks, sequences, columns].

        `positions[0]` gets each token's packed row, or -1 if it has none or that row would be `room` or later.
        `positions[1]` gets its rank among the last mask's keys in the same way.
        """
        masks, sequences, columns = marks.shape
        buffers = marks, self._bands, self._tables, self.places, positions, self._summaries
        sizes = sequences, columns, room, segments, self._pitch
        self._gpu.launch(self._launch, (sequences + 1, masks, 1), buffers, *sizes, *_BLOCKS)

    def summary(self) -> Summary:
        """Waits for the latest plan, and returns its summary."""
        found = self._gpu.read(self._summaries)
        if is_blind := any([blind for _, _, blind in found]):
            self._summaries.zero_()  # The kernel sets that flag, but never clears it.
        return Summary(found[0][0], tuple([keys for _, keys, _ in found]), is_blind)

    def as_static(self, mask: int, on_host: Plan, indexed: bool) -> tuple[Tensor, Any]:
        """Returns one mask's table and header, for a capture.

        `on_host` is the host's plan of the same batch, on which kernels are checked.
        """
        size, offsets, table = on_host.size, len(on_host.q_offsets), self._tables[mask]
        parts = [part[:length] for part, length in zip(table, (size, size, offsets, offsets, size), strict=True)]
        plan = Plan(table, Pattern.INTERVALS, (0, 0), size, indexed, on_host.q_offsets, on_host.k_offsets, static=True)
        return table, plan.with_parts(parts)
