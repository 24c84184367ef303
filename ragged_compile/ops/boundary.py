"""What a packed graph leaves out of its outputs, and what it needs of those arguments that lack rows themselves."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ragged_compile.ops.layout import Layout, tokens_first
from ragged_compile.ops.row_expressions import Need


class TokenRows(NamedTuple):
    """Some tokens of the argument, or of the output, at `position`."""

    position: int
    space: int
    layout: Layout
    rows: Need
    source: str = ""  # The line that made it.


class StepCache(NamedTuple):
    """An argument of which a decode step reads only the keys that one of its masks shows."""

    position: int
    step: int  # The number of that mask.
    outputs: tuple[int, ...]  # These are the cache with its new column, or slices of that.


@dataclasses.dataclass(frozen=True)
class Boundary:
    omitted: tuple[TokenRows, ...] = ()  # In the order in which the graph computes them.
    # By the position of each output that is a view: that of its argument, or the complement of that of its output.
    views: Mapping[int, int] = dataclasses.field(default_factory=dict)
    needed: tuple[TokenRows, ...] = ()
    caches: tuple[StepCache, ...] = ()
    needed_whole: tuple[int, ...] = ()
    omits_only_skipped_rows: bool = True  # So a batch of which every token ran has whole outputs.


def spread(marks: Tensor, layout: Layout, shape: torch.Size) -> Tensor:
    """[sequences, columns] marks, in a form that broadcasts to a tensor with this shape and layout."""
    token_dims = {place.dim for place in layout if place}
    flags = marks.new_empty([size if dim in token_dims else 1 for dim, size in enumerate(shape)])
    by_token = tokens_first(flags, layout, *marks.shape)
    by_token.copy_(marks[(..., *[None] * (by_token.ndim - 2))])
    return flags
