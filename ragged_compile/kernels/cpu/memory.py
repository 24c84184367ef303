"""Lays out buffers in one block of memory, so that those that are never live together share it."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)


def lay_out(uses: Sequence[Sequence[Key]], sizes: Mapping[Key, int]) -> tuple[dict[Key, int], int]:
    """Returns the offset of each buffer in `sizes`, and the size of the whole block.

    `uses` lists the buffers of each step. A buffer lives from its first use to its last.
    """
    last = {buffer: at for at, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[Key, int] = {}
    live: list[Key] = []
    for at, buffers in enumerate(uses):
        for buffer in (buffer for buffer in buffers if buffer in sizes and buffer not in offsets):
            start = 0
            for other in sorted(live, key=offsets.__getitem__):
                if start + sizes[buffer] > offsets[other]:
                    start = offsets[other] + sizes[other]
            offsets[buffer] = start
            live.append(buffer)
        live = [buffer for buffer in live if last[buffer] > at]
    return offsets, max((offset + sizes[buffer] for buffer, offset in offsets.items()), default=0)
