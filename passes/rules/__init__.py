"""All that the passes know about an op: its rule, and its properties."""

from ragged_compile.passes.rules.links import BROADCAST, MIXED, Aligned, Link, broadcast, quotient
from ragged_compile.passes.rules.table import (
    MATRIX_PRODUCTS,
    RULES,
    declared,
    links_of,
    one_of_several,
    pointwise,
    reshape,
    rule_of,
)

__all__ = [
    "BROADCAST",
    "MATRIX_PRODUCTS",
    "MIXED",
    "RULES",
    "Aligned",
    "Link",
    "broadcast",
    "declared",
    "links_of",
    "one_of_several",
    "pointwise",
    "quotient",
    "reshape",
    "rule_of",
]
