"""An einsum that is rewritten as a matrix product keeps its value, whatever the order and sizes of its axes."""

import random

import pytest
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from ragged_compile import _compat
from ragged_compile.passes.graph.nodes import Builder, operand, replace, value
from ragged_compile.passes.lower.einsums import as_matmul

# An axis is in both operands or in one, and is kept or summed.
ROLES = ["both, kept"] * 3 + ["left, kept", "right, kept"] * 3 + ["both, summed", "left, summed"]


def drawn(rng):
    """An equation and its operands. Few sizes are used, so that a swap of two axes often keeps the shape."""
    roles = {"b": "both, kept", "d": "both, summed"} | {
        letter: rng.choice(ROLES) for letter in "hqK"[: rng.randint(1, 3)]
    }
    sizes = {letter: rng.choice([1, 2, 3, 3]) for letter in roles} | {"x": 3, "y": 2}
    texts = [[letter for letter in roles if absent not in roles[letter]] for absent in ("right", "left", "summed")]
    has_dots, keeps_batch_first, shapes = rng.random() < 0.3, rng.random() < 0.7, []
    for text in texts:
        rng.shuffle(text)
        if keeps_batch_first:
            text.sort(key="b".__ne__)
        if has_dots:
            text.insert(rng.randint(0, len(text)), "...")
        axes = "".join(text).replace("...", rng.choice(["", "y", "xy"]))
        shapes.append([1 if rng.random() < 0.1 else sizes[letter] for letter in axes])
    return "{},{}->{}".format(*map("".join, texts)), torch.randn(shapes[0]), torch.randn(shapes[1])


def rewritten(equation, left, right):
    """The graph of the rewrite, or None if the einsum is left as it is."""
    module = make_fx(lambda *given: torch.einsum(equation, *given), tracing_mode="fake", pre_dispatch=True)(left, right)
    einsum = operand(module.graph.output_node())
    assert einsum.target is _compat.aten.einsum.default
    if replacement := as_matmul(einsum, Builder(module.graph, value(einsum).fake_mode).before(einsum)):
        replace(einsum, replacement)
        return fx.GraphModule(module, module.graph)
    return None


@pytest.mark.parametrize("count", [60, pytest.param(3000, marks=pytest.mark.slow)])
def test_random_equations(count):
    rng, fired = random.Random(count), 0
    for _ in range(count):
        equation, *operands = drawn(rng)
        if module := rewritten(equation, *operands):
            fired += 1
            case = equation, [x.shape for x in operands]
            torch.testing.assert_close(module(*operands), torch.einsum(equation, *operands), msg=str(case))
    assert fired > count / 6
