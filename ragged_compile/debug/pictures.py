"""Pictures of a batch's padding and of its masks, sampled down to a size that a page can hold."""

import torch
from torch import Tensor

from ragged_compile.debug.records import Picture
from ragged_compile.ops.select import Selection
from ragged_compile.ops.visibility import Visibility

_MOST_ROWS, _MOST_COLUMNS = 96, 192


def _sample(count: int, most: int) -> Tensor:
    """Returns at most `most` evenly spaced indices below `count`."""
    return torch.linspace(0, count - 1, min(count, most), dtype=torch.float64, device="cpu").round().long()


def _picture(title: str, height: int, width: int, cells: Tensor) -> Picture:
    return Picture(title, height, width, ["".join(".#"[cell] for cell in row) for row in cells.tolist()])


def _mask_picture(title: str, mask: Visibility, asking: Tensor) -> Picture:
    """Draws which keys each query sees, in a sequence of median length. `asking` marks the queries that count."""
    sequence = int(mask.keys.sum(1).argsort(stable=True)[len(asking) // 2])
    height, width = asking.shape[1], mask.keys.shape[1]
    queries, keys = _sample(height, _MOST_ROWS), _sample(width, _MOST_ROWS)
    first, end = (bound[sequence, queries, None] for bound in mask.runs)
    seen = (keys >= first) & (keys < end) & mask.keys[sequence, keys] & asking[sequence, queries, None]
    for allowed in mask.gaps:
        seen &= allowed.expand(len(asking), -1, height, width)[sequence].any(0).cpu()[queries][:, keys]
    return _picture(f"{title}, in sequence {sequence}: queries down, keys across", height, width, seen)


def pictures_of(selection: Selection) -> list[Picture]:
    """Returns a picture of the tokens that each row set keeps, and one of each attention mask."""
    pictures = []
    for members, space in zip(selection.computed, selection.selector.spaces, strict=True):
        if space.packed.terms:
            height, width = members.shape
            cells = members[_sample(height, _MOST_ROWS)][:, _sample(width, _MOST_COLUMNS)]
            pictures.append(_picture(f"{int(members.sum())} of {members.numel()} tokens kept", height, width, cells))
    for mask in selection.masks:
        pictures.append(_mask_picture(f"Mask ({mask.spec.kind})", mask, selection.members[mask.spec.query_space]))
    return pictures
