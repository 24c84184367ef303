"""Private. The attention kernels, and the choice among them."""

from ragged_compile.kernels.choice import attend

__all__ = ["attend"]
