"""How far two ways of computing one value may differ by rounding alone."""

import torch

_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_QUANTIZED = 2e-1  # The smallest difference may move a quantised activation by a whole step.
_WIDEST = 0.5


def tolerance_for(dtypes: set[torch.dtype], quantizes: bool = False) -> float:
    """Returns the tolerance of the coarsest type that took part in a computation."""
    if quantizes:
        return _QUANTIZED
    return max((_TOLERANCES[dtype] for dtype in dtypes if dtype in _TOLERANCES), default=_TOLERANCES[torch.float32])


def with_a_margin(tolerance: float) -> float:
    """Widens a tolerance, for a comparison whose false alarm would be an error for the user.

    TF32 and half precision drift over many layers.
    """
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    if any(backend.fp32_precision in ("tf32", "bf16") for backend in backends):
        tolerance = max(tolerance, _TOLERANCES[torch.float16])
    return tolerance if tolerance <= _TOLERANCES[torch.float32] else min(3 * tolerance, _WIDEST)
