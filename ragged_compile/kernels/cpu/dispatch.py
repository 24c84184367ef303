"""Registers the kernels that run a piece. Their oracle is the piece's own ops."""

import bisect

import torch

from ragged_compile.kernels.cpu import cpp_pieces
from ragged_compile.kernels.cpu.call import PieceCall
from ragged_compile.kernels.registry import Family, FunctionKernel, Kernel, agree

_CLASSES = (4, 32, 128, 512, 2048)  # These are the most rows of each size class.
# A trial is cut down to this many multiplications, but not below this many rows for each thread.
_TRIAL_ROWS, _TRIAL_MULTIPLICATIONS = 128, 1 << 31
_CHECKED_ROWS = 8  # This many are checked at each end.


def class_of(rows: int) -> int:
    """Returns the size class of a row count. A kernel is checked and chosen once for each class."""
    return bisect.bisect_left(_CLASSES, rows)


def _trial(call: PieceCall) -> PieceCall:
    """Returns a smaller call with random rows. On real rows that are all zero or NaN, any kernel would pass."""
    most = max(_TRIAL_ROWS * torch.get_num_threads(), _TRIAL_MULTIPLICATIONS // call.program.multiplications)
    rows, tensors, generator = min(call.rows, most, _CLASSES[-1]), list(call.tensors), torch.Generator()
    for at, form in call.program.rows:
        spread = 1 if form.dtype.is_floating_point else 20
        values = form._replace(dtype=torch.float32).empty(rows).normal_(0, spread, generator=generator)
        # A row of one number may be a variance, so it mustn't be negative.
        tensors[at] = (values.abs() if form.width == 1 else values).to(form.dtype)
    return call._replace(rows=rows, tensors=tensors, in_torch=call.uncompiled)


def _is_right(kernel: Kernel[PieceCall], trial: PieceCall) -> bool:
    if kernel is _TORCH:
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


# torch's ops win where its libraries use instructions that our kernels don't, such as AMX.
_TORCH: Kernel[PieceCall] = FunctionKernel("torch", lambda call: call.in_torch(call.rows, *call.tensors))
PIECES = Family(
    "a piece",
    [cpp_pieces.ByRowsKernel(), cpp_pieces.ByOutputsKernel(), _TORCH],
    _TORCH,
    device=lambda call: torch.device("cpu"),
    # Few rows take other code than many, so each class of sizes is checked.
    configuration=lambda call: (call.program.digest, call.packed is not None and len(call.packed), class_of(call.rows)),
    is_right=_is_right,
    trial=_trial,
)
