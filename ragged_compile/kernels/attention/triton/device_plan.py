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
_MOST_SCANNED = 1 << 28  # marks, by all programs together
_BLOCKS = 512, 4096  # of a sequence's columns, and of a scan


class Summary(NamedTuple):
    tokens: int
    indexed: tuple[bool, ...]  # by mask: some packed token is no key
    is_blind: bool  # a token that must see a key sees none


def can_plan(rows: int, columns: int) -> bool:
    return 0 < rows <= MOST_SEGMENTS and 0 < rows * rows * columns <= _MOST_SCANNED


class DevicePlanner:
    """Each mask's table holds the five parts of a `Plan`, at a pitch that suits every bucket."""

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
            self.places = torch.zeros(most_tokens, 2, dtype=torch.long, device=device)  # as in `Rows`
            self._summaries = gpu.mailbox(len(bands), 3)

    def plan(self, marks: Tensor, positions: Tensor, room: int, segments: int) -> None:
        """`marks` is [masks, sequences, columns]. `positions` gets each token's packed row, or -1 from `room` on."""
        masks, rows, columns = marks.shape
        buffers = marks, self._bands, self._tables, self.places, positions, self._summaries
        sizes = rows, columns, room, segments, self._pitch
        self._gpu.launch(self._launch, (rows + 1, masks, 1), buffers, *sizes, *_BLOCKS)

    def summary(self) -> Summary:
        """Waits for the latest plan."""
        found = self._gpu.read(self._summaries)
        if is_blind := any([blind for _, _, blind in found]):
            self._summaries.zero_()  # the kernel only ever sets that flag
        return Summary(found[0][0], tuple([tokens != keys for tokens, keys, _ in found]), is_blind)

    def as_static(self, mask: int, on_host: Plan, indexed: bool) -> tuple[Tensor, Any]:
        """The table and header for a capture. `on_host` is the same batch's plan, on which kernels are checked."""
        size, offsets, table = on_host.size, len(on_host.q_offsets), self._tables[mask]
        parts = [part[:length] for part, length in zip(table, (size, size, offsets, offsets, size), strict=True)]
        plan = Plan(table, Pattern.INTERVALS, (0, 0), size, indexed, on_host.q_offsets, on_host.k_offsets, static=True)
        return table, plan.with_parts(parts)
