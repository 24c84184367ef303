"""A convolution along the columns that computes only some rows of its result.

The runs of input that those rows read are laid end to end, with the convolution's own zero padding, and torch convolves
them as one long sequence. Each result whose window lies within one run equals the padded model's.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.ops import host_transfer
from ragged_compile.ops.select import Selection


class Windows(NamedTuple):
    """The indices that build the long sequence, and that pick the wanted rows out of its result."""

    taken: Tensor  # For each place in the long sequence, a packed row or a padded sequence and column.
    blank: Tensor  # The places that hold zeros instead.
    given: Tensor  # For each row of the result's row set, its place in the long result.


def windows_of(
    selection: Selection,
    spaces: tuple[int, int],
    needs: tuple[int, int],
    is_packed: bool,
    stride: int,
    span: int,
    padding: int,
) -> Windows:
    """Works out which inputs the needed rows of a convolution's result read, on this call.

    `spaces` and `needs` give the result's first and then the operand's. A window is `span` columns wide.
    """
    (result, source), device = spaces, selection.selector.spaces[spaces[0]].device
    wanted, right = selection.kept(result, needs[0]) & selection.members[result], selection.kept(source, needs[1])
    reach = -(-span // stride)  # A window's width, in blocks of `stride` columns.
    so_far = F.pad(wanted, (reach, reach - 1)).cumsum(1)
    blocks = so_far[:, reach:] > so_far[:, :-reach]
    if not wanted.any():
        blocks[0, :reach] = True
    sequence, block = blocks.nonzero().unbind(1)
    sequence = sequence.repeat_interleave(stride)
    column = (block[:, None] * stride + torch.arange(stride, device="cpu") - padding).flatten()
    inside = column.clamp(0, right.shape[1] - 1)
    is_read = (inside == column) & (right & selection.members[source] if is_packed else right)[sequence, inside]
    taken = selection.positions(source)[sequence, inside] * is_read if is_packed else torch.stack([sequence, inside])
    ranks = (blocks.flatten().cumsum(0).view(blocks.shape) - 1)[:, : wanted.shape[1]]
    given = F.pad((ranks * wanted)[selection.members[result]], (0, selection.sizes[result] - selection.counts[result]))
    return Windows(*(host_transfer.to_device(x, device) for x in (taken, (~is_read).nonzero()[:, 0], given)))


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, windows: Windows, features: list[int], dim: int,
    stride: list[int], padding: list[int], dilation: list[int], groups: int,
) -> Tensor:  # fmt: skip
    """Convolves the long sequence that `windows` describes, and returns the wanted rows as [rows, channels, ...].

    `x` is either packed rows, or a padded tensor with its columns in axis `dim`.
    """
    if windows.taken.ndim == 2:
        long = x.movedim(dim, 1)[windows.taken.unbind()]
    else:
        # With no rows at all, a blank one is joined on, so that the layers before still get their gradients of zero.
        long = (x if len(x) else torch.cat([x, x.new_zeros(1, *x.shape[1:])])).index_select(0, windows.taken)
    long = long.index_fill_(0, windows.blank, 0).view(-1, *features)
    if weight.ndim == 3:  # Treated as an image one pixel high, the input can keep its channels innermost.
        image = long[None, None].permute(0, 3, 1, 2)
        result = F.conv2d(image, weight[:, :, None], bias, (1, *stride), 0, (1, *dilation), groups)[0, :, 0]
    else:
        result = F.conv2d(long.movedim(0, dim - 1)[None], weight, bias, stride, padding, dilation, groups)[0]
    return result.movedim(dim - 1, 0).index_select(0, windows.given)
