"""Private. The attention kernels, and the choice among them."""

from ragged_compile.kernels.choice import attend
from ragged_compile.kernels.job import empty_lse

__all__ = ["attend", "empty_lse"]
