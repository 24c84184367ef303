"""Describes the rows that a packed graph leaves out of its outputs, and those that it needs of partial arguments."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ragged_compile.ops.layout import Layout, tokens_first
from ragged_compile.ops.row_expressions import Need


class TokenRows(NamedTuple):
    """A set of rows of the graph's argument, or of its output, at `position`."""

    position: int
    space: int
    layout: Layout
    rows: Need
    source: str = ""  # The model's source line that made the tensor.

    @property
    def kind(self) -> "TokenRows":
        """These rows apart from their tensor. Tensors with the same rows in the same layout have the same kind."""
        return self._replace(position=0, source="")


class StepCache(NamedTuple):
    """A cache argument, of which a decode step reads only the keys that one of its masks shows."""

    position: int
    step: int  # That mask's index in `Selector.steps`.
    outputs: tuple[int, ...]  # The positions of the outputs that are the grown cache, or slices of it.


@dataclasses.dataclass(frozen=True)
class Boundary:
    """The rows that one graph's outputs lack (`omitted`), and what it needs of its partial arguments."""

    omitted: tuple[TokenRows, ...] = ()  # These are in the order in which the graph computes them.
    # Maps the position of each output that is a view to its base: an argument's position, or `~position` of an output.
    views: Mapping[int, int] = dataclasses.field(default_factory=dict)
    needed: tuple[TokenRows, ...] = ()
    caches: tuple[StepCache, ...] = ()
    needed_whole: tuple[int, ...] = ()
    omits_only_skipped_rows: bool = True  # If so, a call that ran every token has whole outputs.

    @functools.cached_property
    def kinds_omitted(self) -> dict[TokenRows, list[TokenRows]]:
        """The entries of `omitted`, grouped by their kind."""
        kinds: dict[TokenRows, list[TokenRows]] = {}
        for tokens in self.omitted:
            kinds.setdefault(tokens.kind, []).append(tokens)
        return kinds


def spread(marks: Tensor, layout: Layout, shape: torch.Size) -> Tensor:
    """Lays out [sequences, columns] marks so that they broadcast to a tensor with this shape and layout."""
    token_dims = {place.dim for place in layout if place}
    flags = marks.new_empty([size if dim in token_dims else 1 for dim, size in enumerate(shape)])
    by_token = tokens_first(flags, layout, *marks.shape)
    by_token.copy_(marks[(..., *[None] * (by_token.ndim - 2))])
    return flags
