"""How far two ways of computing one value may differ by rounding alone."""

import torch

_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_QUANTIZED = 2e-1  # The least difference may move a quantised activation by a whole step.


def tolerance_for(dtypes: set[torch.dtype], quantizes: bool = False) -> float:
    """That of the coarsest type that took part."""
    if quantizes:
        return _QUANTIZED
    return max((_TOLERANCES[dtype] for dtype in dtypes if dtype in _TOLERANCES), default=_TOLERANCES[torch.float32])


def has_coarse_products() -> bool:
    """Whether torch may multiply float32 matrices at a lower precision, such as TF32."""
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    return any(backend.fp32_precision in ("tf32", "bf16") for backend in backends)
