"""All that the passes know about each op: its properties, and its rule for how its operands' axes line up."""

from ragged_compile.passes.rules.links import BROADCAST, MIXED, Aligned, Link, broadcast, quotient
from ragged_compile.passes.rules.properties import PROPERTIES, Op, is_a, summed_length
from ragged_compile.passes.rules.table import (
    DECLARED,
    RULES,
    along,
    declared,
    links_of,
    one_of_several,
    pointwise,
    reduction,
    reshape,
    rule_of,
    varies_along,
)
