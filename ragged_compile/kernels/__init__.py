"""Private. The attention kernels, and the choice among them."""

from ragged_compile.kernels.choice import attend, attend_backward
from ragged_compile.kernels.job import empty_lse

__all__ = ["attend", "attend_backward", "empty_lse"]
