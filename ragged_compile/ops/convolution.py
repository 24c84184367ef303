"""A convolution along the columns that computes only some rows of its result.

The stretches of input that those rows read are laid end to end, with the convolution's own zero padding, and torch
convolves them as one long sequence. A result whose window lies within one stretch is the padded model's.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.ops import host_transfer
from ragged_compile.ops.select import Selection


class Windows(NamedTuple):
    taken: Tensor  # for each place of the long sequence: a packed row, or a padded [sequence, column]
    blank: Tensor  # the places that hold zeros instead
    given: Tensor  # for each row of the result's row set, its place in the long result


def windows_of(
    selection: Selection,
    spaces: tuple[int, int],
    needs: tuple[int, int],
    is_packed: bool,
    stride: int,
    span: int,
    padding: int,
) -> Windows:
    """`spaces` and `needs` are the result's and then the operand's. A window is `span` columns wide."""
    (result, source), device = spaces, selection.selector.spaces[spaces[0]].device
    wanted, right = selection.kept(result, needs[0]) & selection.members[result], selection.kept(source, needs[1])
    reach = -(-span // stride)  # in blocks of `stride` columns
    so_far = F.pad(wanted, (reach, reach - 1)).cumsum(1)
    blocks = so_far[:, reach:] > so_far[:, :-reach]
    if not wanted.any():
        blocks[0, :reach] = True
    row, block = blocks.nonzero().unbind(1)
    row, column = (
        row.repeat_interleave(stride),
        (block[:, None] * stride + torch.arange(stride, device="cpu") - padding).flatten(),
    )
    inside = column.clamp(0, right.shape[1] - 1)
    is_read = (inside == column) & (right & selection.members[source] if is_packed else right)[row, inside]
    taken = selection.positions(source)[row, inside] * is_read if is_packed else torch.stack([row, inside])
    ranks = (blocks.flatten().cumsum(0).view(blocks.shape) - 1)[:, : wanted.shape[1]]
    given = F.pad((ranks * wanted)[selection.members[result]], (0, selection.sizes[result] - selection.counts[result]))
    return Windows(*(host_transfer.to_device(x, device) for x in (taken, (~is_read).nonzero()[:, 0], given)))


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, windows: Windows, features: list[int], dim: int,
    stride: list[int], padding: list[int], dilation: list[int], groups: int,
) -> Tensor:  # fmt: skip
    """`x` is packed rows, or padded with its columns in axis `dim`. The result is [rows, channels, ...]."""
    if windows.taken.ndim == 2:
        long = x.movedim(dim, 1)[windows.taken.unbind()]
    else:
        long = x.index_select(0, windows.taken) if len(x) else x.new_zeros(len(windows.taken), *features)
    long = long.index_fill_(0, windows.blank, 0).view(-1, *features)
    if weight.ndim == 3:  # as an image one pixel high, its channels may stay innermost
        image = long[None, None].permute(0, 3, 1, 2)
        result = F.conv2d(image, weight[:, :, None], bias, (1, *stride), 0, (1, *dilation), groups)[0, :, 0]
    else:
        result = F.conv2d(long.movedim(0, dim - 1)[None], weight, bias, stride, padding, dilation, groups)[0]
    return result.movedim(dim - 1, 0).index_select(0, windows.given)
