"""Keeps a job from stalling on a compile for a rare call that has nothing to pack, such as a last batch of one.

Such a call runs eagerly, until those calls together have taken as long as a compile would. So however many come, the
job spends at most about twice what it would have with the best choice.
"""

from typing import Any

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.integrations.transformers.generate import begin_alike

DEFERRED = Remark(Reason.NOTHING_TO_SKIP, "this kind of call has nothing to pack, so it isn't yet worth a compile")


def _padding_of(arguments: Any) -> tuple[bool | None, int]:
    """Guesses whether a call has padding, or gives None if it has no mask. It also returns the number of sequences.

    A wrong guess costs only time.
    """
    named = [(str(path), x) for path, x in _compat.tree_leaves_with_path(arguments) if type(x) is Tensor and x.ndim > 1]
    sequences = len(named[0][1]) if named else 0
    masks = [
        x for name, x in named if "mask" in name and (x.ndim == 2 or sequences > 1) and x.numel() and not x.is_meta
    ]
    return any(bool(x.min() != x.max()) for x in masks) if masks else None, sequences


def _has_shared_prefixes(ids: Any) -> bool:
    return type(ids) is Tensor and ids.ndim == 2 and not ids.is_meta and begin_alike(ids)


class RareCalls:
    """What one entry knows of the calls that it has compiled for, and of the time that it has run eagerly."""

    def __init__(self) -> None:
        self.eager_seconds, self.has_met_random_ops = 0.0, False
        self._has_met_a_batch = False
        self._modes_with_padding: set[tuple[bool, bool]] = set()
        self._defers_random_singles: bool | None = None

    def defers(self, arguments: Any, budget: float, trains: bool, has_poor_prospects: bool) -> bool:
        """Tells whether a call that no graph serves should run eagerly. If not, it must be given a graph.

        `budget` is the time that such calls may take in all. `trains` says that the model is in training mode.
        """
        is_padded, sequences = _padding_of(arguments)
        mode = trains, torch.is_grad_enabled()
        is_rare = not is_padded and (self._has_met_a_batch if sequences == 1 else bool(self._modes_with_padding))
        is_rare = is_rare and not _has_shared_prefixes(arguments[1].get("input_ids"))
        is_futile = has_poor_prospects and (not is_padded or mode in self._modes_with_padding)
        defers = (is_rare and self.eager_seconds < budget) or (is_futile and budget > 0)
        if trains or self.has_met_random_ops:
            # A graph drops other elements than eager does, and one seed must always give the same ones. So all single
            # sequences go the way that the first one went.
            if sequences == 1 and self._defers_random_singles is None:
                self._defers_random_singles = defers
            defers = sequences == 1 and bool(self._defers_random_singles)
        if not defers:
            self._modes_with_padding |= {mode} if is_padded else set()
            self._has_met_a_batch |= sequences > 1
        return defers
