"""Fuses the instructions around an integer product.

    MULTIPLY, ROUND, CLAMP, TO_WORDS   ->   QUANTIZE
    MULTIPLY, MULTIPLY, ADD            ->   RESCALE

Such a product is so quick that their separate passes over the row would take a real share of the time.
"""

import collections
from collections.abc import Sequence

import torch

from ragged_compile.kernels.cpu.instructions import CONSTANTS, Opcode
from ragged_compile.passes.native.steps import RowOp, needed


def _joined(chain: Sequence[RowOp], constants: Sequence[float]) -> RowOp | None:
    """Returns one instruction to replace the last of `chain`, if the chain ends in a known pattern.

    Each step of the chain gives the first operand of the next.
    """
    ops, last = [step.op for step in chain], chain[-1]
    if ops[-4:] == [Opcode.MULTIPLY, Opcode.ROUND, Opcode.CLAMP, Opcode.TO_WORDS] and last.precision == torch.int8:
        (x, scale), bounds = chain[-4].places[1:], chain[-2].places[2:]
        # The kernel clamps before it rounds, and takes a NaN as 0, so the bounds must be integers on either side of 0.
        fits = all(at.buffer.home == CONSTANTS and constants[at.offset] in range(-128, 128) for at in bounds)
        if fits and (x.step, scale.step) == (1, 0) and constants[bounds[0].offset] <= 0 <= constants[bounds[1].offset]:
            return last._replace(op=Opcode.QUANTIZE, places=(last.places[0], x, scale, *bounds))
    if ops[-3:] == [Opcode.MULTIPLY, Opcode.MULTIPLY, Opcode.ADD]:
        operands = *chain[-3].places[1:], chain[-2].places[2], last.places[2]
        if [place.step for place in operands] == [1, 0, 1, 1]:
            return last._replace(op=Opcode.RESCALE, places=(last.places[0], *operands))
    return None


def fused(steps: Sequence[RowOp], constants: Sequence[float]) -> list[RowOp]:
    """Returns the steps with each known pattern fused, and without the steps that this leaves unread."""
    uses = collections.Counter(place.buffer for step in steps for place in step.places)
    # It has the steps that lead to each result which one step alone reads, by that result's address, groups and width.
    chains: dict[object, list[RowOp]] = {}
    result = []
    for step in steps:
        chain = [*chains.get((step.places[1], step.groups, step.width), ()), step]
        result.append(_joined(chain, constants) or step)
        out = step.places[0]
        if result[-1] is step and uses[out.buffer] == 2 and out.buffer.home is None and step.precision == torch.float32:
            chains[out, step.groups, step.width] = chain[-3:]
    return needed(result)
