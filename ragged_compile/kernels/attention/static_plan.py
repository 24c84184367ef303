"""A plan at a fixed address, so that one captured graph serves every layout within its bounds."""

import torch
from torch import Tensor

from ragged_compile.kernels.attention.plan import Plan


class StaticPlan:
    def __init__(self, table: Tensor, header: Tensor, replayed_by_user: bool = False) -> None:
        """Later layouts must have this one's size, pattern and number of segments."""
        with torch.inference_mode(False):
            self.table, self.header = table.clone(), header.clone()
        self.plan = Plan.of(self.table, self.header)
        self.plan.static, self.plan.replayed_by_user = True, replayed_by_user
        self._fresh = True

    def load(self, table: Tensor, header: Tensor) -> None:
        self.table.copy_(table, non_blocking=True)
        self.header.copy_(header)
        self.plan.reread(header)
        for (_, config), choice in self.plan.choices.items():
            choice.kernel.prepare(config, self.plan)
        self._fresh = True

    def spend(self) -> None:
        """Each of the runner's replays needs a layout of its own call."""
        if not self._fresh:
            raise RuntimeError("a graph was about to replay with no fresh plan, on the previous batch's layout")
        self._fresh = False
