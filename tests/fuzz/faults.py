"""Faults to plant, one at a time. A fuzzer that misses them proves nothing."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch

from ragged_compile.kernels import registry
from ragged_compile.ops import late_gradients
from ragged_compile.partial import rules, source
from ragged_compile.partial.arguments import Arguments
from ragged_compile.partial.memory import Memory
from ragged_compile.partial.recipe import Recipe
from ragged_compile.passes.graph.nodes import packet
from ragged_compile.passes.lower import trace
from ragged_compile.passes.mixers.attention_patterns import ScoreRebuilder
from tests.fuzz.grammar import AS_ROWS

_step = ScoreRebuilder.step


class Fault(NamedTuple):
    patch: Callable  # gives a context manager
    may_show_in: Callable  # tells the recipes that are worth a try, where time is short

    @contextlib.contextmanager
    def planted(self):
        try:
            with self.patch():
                yield
        finally:
            registry.forget()  # A kernel that the fault has made fail would otherwise stay marked as broken.


def _forgets_the_maximum(replay, *arguments):
    replay._is_shifted = False
    return _step(replay, *arguments)


def _forgets_the_floor(replay, found, node, scores):
    return packet(node) in (torch.ops.aten.clamp, torch.ops.aten.clamp_min) or _step(replay, found, node, scores)


def _calls_for(*steps):
    return lambda recipe: recipe.output in AS_ROWS and any(step in chain for step in steps for chain in recipe.chains)


FAULTS = {
    "autocast-region-ignored": Fault(
        lambda: mock.patch.object(trace, "ambient_state", dict), lambda recipe: recipe.autocast in ("layers", "head")
    ),
    "maximum-before-sink": Fault(
        lambda: mock.patch.object(ScoreRebuilder, "step", _forgets_the_maximum),
        lambda recipe: recipe.attention == "maximum-then-sink",
    ),
    "floor-then-scale": Fault(
        lambda: mock.patch.object(ScoreRebuilder, "step", _forgets_the_floor),
        lambda recipe: recipe.attention == "floor-then-scale",
    ),
    "product-always-hides": Fault(
        lambda: mock.patch.object(rules, "_all_equal", lambda x, number, flags: torch.tensor(type(x) is torch.Tensor)),
        _calls_for("one-column-more", "half-zeroed", "scaled-by-token"),
    ),
    "inputs-not-copied": Fault(
        lambda: mock.patch.object(source, "copy_of", lambda x: x), _calls_for("inputs-refilled")
    ),
    "write-not-in-the-recipe": Fault(
        lambda: mock.patch.object(Memory, "after_write", lambda *_: None),
        _calls_for("scaled-in-place", "features-assigned"),
    ),
    "late-gradient-dropped": Fault(
        lambda: mock.patch.object(late_gradients, "_reaches", lambda *_: False),
        lambda recipe: recipe.trains and _calls_for("mean", "hook", "convolution")(recipe),
    ),
    "step-unnoticed": Fault(lambda: mock.patch.object(Recipe, "keep", lambda *_: None), _calls_for("optimiser-step")),
    "argument-unchecked": Fault(
        lambda: mock.patch.object(Arguments, "lacking", lambda *_: []), _calls_for("second-model-with-a-wider-mask")
    ),
}
