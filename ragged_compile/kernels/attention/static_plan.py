"""A plan at a fixed address, so that one captured graph serves every layout within its bounds."""

import torch
from torch import Tensor

from ragged_compile.kernels.attention.plan import Plan


class StaticPlan:
    """A copy of a plan, into which later layouts are loaded.

    They must have the first one's size, pattern and number of segments.
    """

    def __init__(self, table: Tensor, header: Tensor, replayed_by_user: bool = False) -> None:
        with torch.inference_mode(False):
            self.table, self.header = table.clone(), header.clone()
        self.plan = Plan.of(self.table, self.header)
        self.plan.static, self.plan.replayed_by_user = True, replayed_by_user
        self._fresh = True

    def load(self, table: Tensor, header: Tensor) -> None:
        """Copies a new layout in, and lets each chosen kernel prepare for it."""
        self.table.copy_(table, non_blocking=True)
        self.header.copy_(header)
        self.plan.reread(header)
        for (_, config), choice in self.plan.choices.items():
            choice.kernel.prepare(config, self.plan)
        self._fresh = True

    def spend(self) -> None:
        """Marks the layout as used. It raises if it already was, as each replay needs the layout of its own call."""
        if not self._fresh:
            raise RuntimeError("a graph was about to replay with no fresh plan, on the previous batch's layout")
        self._fresh = False
