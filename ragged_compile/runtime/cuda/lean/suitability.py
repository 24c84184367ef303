"""Decides whether a program has a lean form."""

from ragged_compile.kernels.triton_support import triton_refusal
from ragged_compile.ops.convolution import windows_of
from ragged_compile.ops.select import Selection
from ragged_compile.ops.select_on_device import SUBSTITUTES
from ragged_compile.program import EagerStep, Program
from ragged_compile.runtime.code import op_of
from ragged_compile.runtime.cuda.lean.edges import eager_steps
from ragged_compile.runtime.cuda.stretch import Stretch

# This limits the eager ops before the stretch. More would be a padded model of its own, which isn't worth compiling
# just to save launches.
_MOST_OPS = 300


def why_not_lean(program: Program, stretches: list[Stretch], kernel: str) -> str | None:
    """Says why a program can't be planned on the device, or returns None if it can."""
    if kernel not in ("auto", "triton"):
        return f"the {kernel} kernel is planned on the host"
    if len(stretches) != 1:
        return "padded work lies between its layers, or it has several towers"
    (stretch,), selector = stretches, program.selector
    space = stretch.summary.row_set
    if not stretch.fits_one_graph or len(program.plans) != len(selector.masks) or selector.decodes:
        return "a mixer reads the host, a cache or a bias"
    if any((mask.query_space, mask.key_space) != (space, space) for mask in selector.masks):
        return "it has cross-attention"
    if any(each.packed.terms for at, each in enumerate(selector.spaces) if at not in stretch.row_sets):
        return "it has several row sets"
    if any(program.specs[slot].token_dim for slot in stretch.summary.inputs if slot in program.specs):
        return "an input doesn't have its tokens first"
    before, after = ([step.code for step in steps if isinstance(step, EagerStep)] for steps in eager_steps(program))
    ops = {op_of(operation) for code in before + after for operation in code.operations}
    if any(op in ops and op not in SUBSTITUTES for op in (*vars(Selection).values(), windows_of) if callable(op)):
        return "an eager step reads the rows on the host"
    if sum(len(code.operations) for code in before) > _MOST_OPS:
        return "much padded work comes before its layers"
    return triton_refusal(selector.spaces[space].device)
