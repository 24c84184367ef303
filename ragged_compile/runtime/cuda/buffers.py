"""The fixed addresses from which captured graphs read what eager steps give them."""

import torch
from torch import Tensor

from ragged_compile.program import Spec

# All buckets of a stretch share these input buffers. None is freed or moved, as graphs hold their addresses.
Buffers = dict[tuple[torch.dtype, torch.device], list[Tensor]]


class Lease:
    """One recording's use of the buffers. A buffer that is given back serves a later layer."""

    def __init__(self, buffers: Buffers) -> None:
        self._all = buffers
        self._taken: dict[int, Tensor] = {}

    def take(self, slot: int, spec: Spec, tokens: int) -> Tensor:
        """Returns a buffer for a slot: a view of the smallest free one that is large enough, or of a new one."""
        shape = torch.Size(spec.sizes(tokens))
        kin = self._all.setdefault((spec.dtype, spec.device), [])
        free = [b for b in kin if b.numel() >= shape.numel() and all(b is not t for t in self._taken.values())]
        with torch.inference_mode(False):
            if not free:  # Each size is a power of two, so growing buckets at most double the total.
                free = [torch.zeros(1 << (shape.numel() - 1).bit_length(), dtype=spec.dtype, device=spec.device)]
                kin += free
            self._taken[slot] = min(free, key=Tensor.numel)
            return self._taken[slot][: shape.numel()].view(shape)

    def give_back(self, slot: int) -> None:
        self._taken.pop(slot, None)
