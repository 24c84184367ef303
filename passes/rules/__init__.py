"""All that the passes know about an op: its rule, and its properties."""

from ragged_compile.passes.rules.links import BROADCAST, MIXED, Aligned, Link, broadcast, quotient
from ragged_compile.passes.rules.properties import Op, is_a, summed_length
from ragged_compile.passes.rules.table import (
    RULES,
    declared,
    links_of,
    one_of_several,
    pointwise,
    reshape,
    rule_of,
    varies_along,
)

__all__ = [
    "BROADCAST",
    "MIXED",
    "RULES",
    "Aligned",
    "Link",
    "Op",
    "broadcast",
    "declared",
    "is_a",
    "links_of",
    "one_of_several",
    "pointwise",
    "quotient",
    "reshape",
    "rule_of",
    "summed_length",
    "varies_along",
]
