"""Finds where the sequences of a causal model with no padding mask end, as far as its own loss can tell."""

import functools
import operator

from ragged_compile.ops.row_expressions import ALL, NONE, Need, reads_of, up_to
from ragged_compile.passes.axes.track import Space
from ragged_compile.passes.needs.analysis import Analysis
from ragged_compile.passes.needs.outputs import Policy
from ragged_compile.passes.needs.propagate import Needs
from ragged_compile.passes.needs.row_expressions import SelectInputs
from ragged_compile.passes.rules import Op, is_a


def labelled_rows(analysis: Analysis, inputs: SelectInputs) -> dict[Space, Need]:
    """Returns, for each causal space with no padding mask, the rows up to each sequence's last label.

    An output's other rows then count as padding.
    """
    axes = analysis.axes
    mixers = {mixer: axes.spaces_of(mixer)[0] for mixer in analysis.each_mixer if mixer.may_narrow(axes)}
    spaces = {space for space in mixers.values() if inputs.real_rows(space) == ALL}
    if not (spaces and any(is_a(node, Op.LOSS) for node in analysis.computed)):
        return {}
    without_outputs, found = Needs(analysis, inputs, Policy.ZERO, dict.fromkeys(spaces, NONE)), {}
    for space in spaces:
        needs = (without_outputs.of[mixer.output] for mixer, own in mixers.items() if own is space)
        if reads_of([need := functools.reduce(operator.or_, needs)]):
            found[space] = up_to(need, inputs.index(space))
    return found
