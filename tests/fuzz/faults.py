"""Faults that the compiler once had, to put back one at a time. A fuzzer that misses them proves nothing."""

from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch

from ragged_compile.ops.row_expressions import NONE
from ragged_compile.passes.graph.nodes import packet
from ragged_compile.passes.lower import trace
from ragged_compile.passes.masks import terms
from ragged_compile.passes.mixers.attention_patterns import Replay
from ragged_compile.passes.needs.handed_out import HandedOut

_step, _add = Replay.step, HandedOut.add


class Fault(NamedTuple):
    planted: Callable  # gives a context manager
    may_show_in: Callable  # tells the recipes that are worth a try, where time is short


def _forgets_the_maximum(replay, *arguments):
    replay._is_shifted = False
    return _step(replay, *arguments)


def _forgets_the_floor(replay, found, node, scores):
    return packet(node) in (torch.ops.aten.clamp, torch.ops.aten.clamp_min) or _step(replay, found, node, scores)


FAULTS = {
    "autocast-region-ignored": Fault(
        lambda: mock.patch.object(trace, "ambient_state", dict), lambda recipe: recipe.autocast in ("layers", "head")
    ),
    "written-key-is-padding": Fault(
        lambda: mock.patch.object(terms, "probes_of", lambda *_: ()),
        lambda recipe: recipe.keep.startswith("column") and recipe.output == "hidden",
    ),
    "maximum-before-sink": Fault(
        lambda: mock.patch.object(Replay, "step", _forgets_the_maximum),
        lambda recipe: recipe.attention == "maximum-then-sink",
    ),
    "floor-then-scale": Fault(
        lambda: mock.patch.object(Replay, "step", _forgets_the_floor),
        lambda recipe: recipe.attention == "floor-then-scale",
    ),
    "stored-state-zeroed": Fault(
        lambda: mock.patch.object(HandedOut, "add", lambda self, node, is_stored: _add(self, node, False)),
        lambda recipe: recipe.state in ("attribute", "list", "buffer"),
    ),
    "written-fill-zeroed": Fault(
        lambda: mock.patch.object(HandedOut, "_written_rows", lambda *_: NONE),
        lambda recipe: recipe.output in ("filled", "assigned"),
    ),
}
