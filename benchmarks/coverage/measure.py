"""Judges one family, on both padding sides."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers

import ragged_compile
from benchmarks.coverage import families
from ragged_compile.core.remarks import first_line
from tests.support.checks import compiled_copy, work_of
from tests.support.models import keep_of

WORK_ALLOWANCE = 1.1
_ALLOWED_BY_STRICT = {"no-padding-mask", "one-column", "all-rows-needed", "graph-break", "nothing-to-skip"}


@dataclasses.dataclass
class Result:
    family: str
    kind: str
    verdict: str  # packs, if asked, partly, padded, WRONG, CRASHES, or not built
    work: float | None = None  # the share of eager's linear work, on the worse side
    needed: float | None = None  # the share that the real tokens take
    note: str = ""


def _tensors(value: Any, depth: int = 6) -> Iterator[torch.Tensor]:
    """Those in caches too."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and not isinstance(value, str | type | torch.nn.Module | transformers.PreTrainedConfig):
        items = (
            value
            if isinstance(value, list | tuple)
            else (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
        )
        for item in items:
            yield from _tensors(item, depth - 1)


def _may_be_zero(tensor: torch.Tensor, keep: torch.Tensor, subsampled: bool) -> torch.Tensor:
    """The padding positions of [B, S, ...], [B, H, last columns, D], [S, B, ...] or [B * S, ...]."""
    sizes, (rows, width) = tensor.shape, keep.shape
    for lead, padding in (((rows, width), ~keep), ((width, rows), ~keep.t()), ((rows * width,), ~keep.flatten())):
        if sizes[: len(lead)] == lead and not subsampled:
            return padding.reshape(*lead, *[1] * (len(sizes) - len(lead)))
    if len(sizes) == 4 and sizes[0] == rows and families.DECODER_TOKENS < sizes[2] <= width and not subsampled:
        return ~keep[:, None, -sizes[2] :, None]
    if subsampled and len(sizes) in (3, 4) and sizes[0] == rows:
        # These models count frames from the start, whichever side is padded, and convolutions lose one or two.
        frames = torch.arange(sizes[-2]) >= keep.sum(1, keepdim=True) * sizes[-2] // width - 2
        frames |= ~keep[:, torch.arange(sizes[-2]) * width // sizes[-2]]
        return frames[:, :, None] if len(sizes) == 3 else frames[:, None, :, None]
    return torch.tensor(False)


def _mismatch(got: Any, want: Any, keep: torch.Tensor, subsampled: bool) -> str:
    got, want = list(_tensors(got)), list(_tensors(want))
    if [(t.shape, t.dtype) for t in got] != [(t.shape, t.dtype) for t in want]:
        return "the outputs differ in structure"
    for actual, expected in zip(got, want, strict=True):
        scale = float(expected.double().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
        good = torch.isclose(
            actual,
            expected,
            rtol=1e-3,
            atol=2e-4 * max(1, scale) if expected.is_floating_point() else 0,
            equal_nan=True,
        )
        if not (good | ((actual == 0) & _may_be_zero(expected, keep, subsampled))).all():
            return f"an output of shape {tuple(expected.shape)} differs"
    return ""


def _seeded(model: Any, batch: dict[str, Any]) -> Any:
    torch.manual_seed(1)  # a few families draw random numbers even in eval()
    return model(**batch)


def _work(model: Any, batch: dict[str, Any]) -> int:
    return work_of(lambda: model(**batch)).linear


@torch.no_grad()
def measure(family: str) -> Result:
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    kind, keeps = families.kind_of(family), [keep_of(families.LENGTHS, side=side) for side in ("right", "left")]
    for keep_head_size in (False, True):
        try:
            eager = families.build(family, keep_head_size)
            batches = [families.inputs(family, eager, keep) for keep in keeps]
            expected = [_seeded(eager, batch) for batch in batches]
            unpadded = families.inputs(family, eager, keep_of([families.MEAN_LENGTH] * len(families.LENGTHS)))
            padded_work, needed_work = (_work(eager, batch) for batch in (batches[0], unpadded))
            break
        except Exception as error:
            if keep_head_size:
                return Result(family, kind, "not built", note=first_line(error)[:120])

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            for pad_rows in ("auto", "zero"):
                model = compiled_copy(eager, pad_rows=pad_rows)
                for batch, want, keep in zip(batches, expected, keeps, strict=True):
                    if problem := _mismatch(_seeded(model, batch), want, keep, kind != "text"):
                        return Result(family, kind, "WRONG", note=problem)
                if "pad-rows-kept" not in ragged_compile.stats(model).fallbacks:
                    break
            work = max(_work(model, batch) for batch in batches)
        except Exception as error:
            return Result(family, kind, "CRASHES", note=first_line(error)[:120])
    stats = ragged_compile.stats(model)
    strict = set(stats.fallbacks) <= _ALLOWED_BY_STRICT  # saves a second compile
    fully = strict and stats.packed_calls == stats.calls and work <= WORK_ALLOWANCE * needed_work
    verdict = "packs" if fully else "partly" if stats.packed_calls else "padded"
    shares = (each / padded_work if padded_work else None for each in (work, needed_work))
    notes = [] if fully else list(stats.fallbacks) or ["some layers need more rows"]
    if pad_rows == "zero":
        verdict, notes = "if asked" if fully else verdict, ["pad-rows-kept", *notes]
    return Result(family, kind, verdict, *shares, note=", ".join(notes))
