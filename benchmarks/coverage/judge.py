"""Judges one model: whether its values are eager's, and how much of its work it saves."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch.overrides import TorchFunctionMode

import ragged_compile
from ragged_compile.core import running
from ragged_compile.core.remarks import Reason, first_line
from ragged_compile.partial.tensor import Partial, whole
from tests.support.checks import compiled_copy, work_of
from tests.support.models import keep_of

WORK_ALLOWANCE, DECODER_TOKENS = 1.1, 5
_ALLOWED_BY_STRICT = {reason.code for reason in Reason if reason.quiet}


@dataclasses.dataclass
class Subject:
    name: str
    kind: str
    eager: Any  # a module or a function
    inputs: Callable[[torch.Tensor], dict[str, Any]]  # given the marks of the real tokens
    keeps: list[torch.Tensor]
    is_subsampled: bool  # its outputs have other columns than those marks


@dataclasses.dataclass
class Result:
    name: str
    kind: str
    verdict: str  # packs, partly, padded, reads pads, no padding, WRONG, CRASHES, or not built
    work: float | None = None  # the share of eager's linear work, on the worse side
    needed: float | None = None  # the share that the real tokens take
    note: str = ""


def perturbed(model: torch.nn.Module) -> Any:
    """Zero biases and pad embeddings would hide misread rows."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.nan_to_num(0, 0, 0).clamp(-5, 5) + 0.03 * torch.randn_like(parameter)
    return model.eval()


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
    if len(sizes) == 3 and sizes[0] == rows and sizes[1] % width == 0 and not subsampled:
        return ~keep.repeat(1, sizes[1] // width)[..., None]  # a feature map, line after line
    if len(sizes) == 4 and sizes[0] == rows and DECODER_TOKENS < sizes[2] <= width and not subsampled:
        return ~keep[:, None, -sizes[2] :, None]
    if subsampled and len(sizes) == 4 and sizes[2] == DECODER_TOKENS:  # A transducer pairs frames with tokens.
        return _may_be_zero(tensor[:, :, 0], keep, subsampled)[..., None]
    if subsampled and len(sizes) in (3, 4) and sizes[0] == rows:
        # These models count frames from the start, whichever side is padded, and convolutions lose one or two.
        frames = torch.arange(sizes[-2]) >= keep.sum(1, keepdim=True) * sizes[-2] // width - 2
        frames |= ~keep[:, torch.arange(sizes[-2]) * width // sizes[-2]]
        return frames[:, :, None] if len(sizes) == 3 else frames[:, None, :, None]
    return torch.tensor(False)


def _draft_of(x: Partial) -> torch.Tensor:
    x.memory.clean()  # Until then, its missing rows may hold other values than zeros.
    return x.draft.clone()


def _mismatch(got: Any, want: Any, keep: torch.Tensor, subsampled: bool) -> str:
    got, want = list(_tensors(got)), list(_tensors(want))
    if [(t.shape, t.dtype) for t in got] != [(t.shape, t.dtype) for t in want]:
        return "the outputs differ in structure"
    with running.unrecorded():
        # A draft must have its real rows, or its call would count as packed for less work than it owes.
        drafts = [(_draft_of(x), y, True) for x, y in zip(got, want, strict=True) if type(x) is Partial]
        pairs = [*drafts, *((whole(x), y, False) for x, y in zip(got, want, strict=True))]
    for actual, expected, is_draft in pairs:
        scale = float(expected.double().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
        good = torch.isclose(
            actual,
            expected,
            rtol=1e-3,
            atol=2e-4 * max(1, scale) if expected.is_floating_point() else 0,
            equal_nan=True,
        )
        if not (good | ((actual == 0) & _may_be_zero(expected, keep, subsampled) & is_draft)).all():
            return f"{'a draft' if is_draft else 'an output'} of shape {tuple(expected.shape)} differs"
    return ""


def _seeded(model: Any, batch: dict[str, Any]) -> Any:
    torch.manual_seed(1)  # a few families draw random numbers even in eval()
    return model(**batch)


def _work(model: Any, batch: dict[str, Any]) -> int:
    return work_of(lambda: model(**batch)).linear


def _eager_work(model: Any, batch: dict[str, Any]) -> int:
    torch.backends.mha.set_fastpath_enabled(False)  # the fused layer hides its products
    try:
        return _work(model, batch)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


class _LinearLayers(TorchFunctionMode):
    """Keeps the result of each linear layer, with its multiplications for one row."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[tuple[torch.Tensor, int]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is F.linear and result.requires_grad:
            self.results.append((result, args[1].numel()))
            return result.clone()
        return result


def _work_read(subject: Subject, batch: dict[str, Any], keep: torch.Tensor) -> int:
    """The work of eager's `F.linear` calls that has a gradient to some output, other than at its padding positions."""
    with contextlib.suppress(RuntimeError), torch.enable_grad():  # some models have no backward
        with _LinearLayers() as layers:
            outputs = [x for x in _tensors(_seeded(subject.eager, batch)) if x.requires_grad]
        weights = [torch.randn_like(x) * ~_may_be_zero(x, keep, subject.is_subsampled) for x in outputs]
        results, costs = [result for result, _ in layers.results], [cost for _, cost in layers.results]
        gradients = torch.autograd.grad(outputs, results, weights, materialize_grads=True)
        rows = [gradient.nan_to_num().ne(0).any(-1) for gradient in gradients]
        return sum(cost * int(own.sum()) for cost, own in zip(costs, rows, strict=True))
    return 0


def _compiled(eager: Any) -> Any:
    if isinstance(eager, torch.nn.Module):
        return compiled_copy(eager)
    return ragged_compile.compile(eager, compiler="eager")


@torch.no_grad()
def judge(subject: Subject) -> Result:
    warnings.simplefilter("ignore")
    eager, keeps, named = subject.eager, subject.keeps, (subject.name, subject.kind)
    try:
        batches = [subject.inputs(keep) for keep in keeps]
        expected = [_seeded(eager, batch) for batch in batches]
        padded_work = _eager_work(eager, batches[0])
        needed_work = _needed_work(subject, padded_work)
    except Exception as error:
        return Result(*named, "not built", note=first_line(error)[:120])
    try:
        model = _compiled(eager)
        for batch, want, keep in zip(batches, expected, keeps, strict=True):
            if problem := _mismatch(_seeded(model, batch), want, keep, subject.is_subsampled):
                return Result(*named, "WRONG", note=problem)
        work = max(_work(model, batch) for batch in batches)
    except Exception as error:
        return Result(*named, "CRASHES", note=first_line(error)[:120])
    stats = ragged_compile.stats(model)
    strict = set(stats.fallbacks) <= _ALLOWED_BY_STRICT  # saves a second compile
    allowed_work = WORK_ALLOWANCE * needed_work
    fully = strict and stats.packed_calls == stats.calls and work <= allowed_work
    verdict = "packs" if fully else "partly" if stats.packed_calls else "padded"
    shares = (min(1, each / padded_work) if padded_work else None for each in (work, needed_work))
    notes = [] if fully else list(stats.fallbacks) or ["some layers need more rows"]
    if needed_work == padded_work and not stats.packed_calls:
        verdict = "no padding"
    elif not fully and (read := _work_read(subject, batches[0], keeps[0])) > allowed_work:
        verdict, notes = "reads pads", [f"{min(1, read / padded_work):.0%} of the work is read", *notes]
    return Result(*named, verdict, *shares, note=", ".join(notes))


def _needed_work(subject: Subject, padded_work: int) -> float:
    """Eager's on an unpadded batch with as many tokens. A model of one fixed width is taken to do nothing else."""
    keep = subject.keeps[0]
    try:
        return _eager_work(subject.eager, subject.inputs(keep_of([int(keep.sum()) // len(keep)] * len(keep))))
    except RuntimeError:
        return padded_work * float(keep.float().mean())
