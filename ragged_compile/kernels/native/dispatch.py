"""Registers the kernels that run a piece. Their oracle is the piece's own ops."""

import bisect
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ragged_compile.kernels.native import cpp
from ragged_compile.kernels.native.call import PieceCall
from ragged_compile.kernels.registry import Family, Kernel, agree

_CLASSES = (4, 32, 128, 512, 2048)  # the most rows of each
_TRIAL_ROWS, _TRIAL_MULTIPLICATIONS = 128, 1 << 31  # of each thread, at the least; and in all, at the most
_CHECKED_ROWS = 8  # at each end


def class_of(rows: int) -> int:
    return bisect.bisect_left(_CLASSES, rows)


class _Torch(Kernel[PieceCall]):
    """It wins where a library's products use what ours don't, such as AMX."""

    name = "torch"

    def run(self, call: PieceCall) -> Sequence[Tensor]:
        return call.in_torch(call.rows, *call.tensors)


class _Pieces(Family[PieceCall]):
    def device(self, call: PieceCall) -> torch.device:
        return torch.device("cpu")

    def configuration(self, call: PieceCall) -> Hashable:
        """Few rows take other code than many, so each class is checked."""
        return call.program.digest, call.packed is None, class_of(call.rows)

    def trial(self, call: PieceCall) -> PieceCall:
        """Its rows are made up: on real ones that are all zero or NaN, any kernel would pass."""
        most = max(_TRIAL_ROWS * torch.get_num_threads(), _TRIAL_MULTIPLICATIONS // call.program.multiplications)
        rows, tensors, generator = min(call.rows, most, _CLASSES[-1]), list(call.tensors), torch.Generator()
        for at, form in call.program.rows:
            spread = 1 if form.dtype.is_floating_point else 20
            values = form._replace(dtype=torch.float32).empty(rows).normal_(0, spread, generator=generator)
            tensors[at] = (values.abs() if form.width == 1 else values).to(form.dtype)  # it may be a variance
        return call._replace(rows=rows, tensors=tensors, in_torch=call.uncompiled)

    def is_right(self, kernel: Kernel[PieceCall], trial: PieceCall) -> bool:
        if kernel is self.oracle:
            return True
        rows, tensors = torch.arange(trial.rows, device="cpu"), list(trial.tensors)
        ends = torch.cat([rows[:_CHECKED_ROWS], rows[-_CHECKED_ROWS:]])
        for at, form in trial.program.rows:
            tensors[at] = tensors[at].index_select(form.token_dim, ends)
        is_rough = trial.program.rounds or torch.backends.mkldnn.matmul.fp32_precision == "bf16"  # type: ignore[attr-defined]
        results = zip(kernel.run(trial), trial.uncompiled(len(ends), *tensors), trial.program.outputs, strict=True)
        return all(
            agree(*(x.bfloat16() if is_rough else x for x in (actual.index_select(form.token_dim, ends), expected)))
            for actual, expected, form in results
        )

    def describe(self, call: PieceCall) -> str:
        return f"{call.program.multiplications} multiplications for each of {call.rows} rows"


_TORCH = _Torch()
PIECES = _Pieces("a piece", [cpp.ByRowsKernel(), cpp.CppKernel(), _TORCH], _TORCH)
