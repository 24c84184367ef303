"""Installs what partial tensors need of torch, and checks that torch treats them as we expect."""

import functools
import threading

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile._compat.features import PARTIAL
from ragged_compile.core import availability, running
from ragged_compile.core.stats import Ledger
from ragged_compile.partial.granules import Geometry, Table
from ragged_compile.partial.habit import Habit, Label, Origin, PartialRun
from ragged_compile.partial.memory import Memory
from ragged_compile.partial.recipe import Recipe, RecipeResult
from ragged_compile.partial.tensor import Partial, let_torch_take_partials, make_plain, wrap
from ragged_compile.partial.weights import watch_weights

_lock = threading.Lock()


def _recipe() -> tuple[Tensor]:
    with torch.enable_grad():
        ones = torch.ones(2, 2, device="cpu", requires_grad=True) * 1
    _compat.expect(ones.grad_fn, "autograd can be reached from inside an op")
    return (ones,)


def _example() -> Partial:
    """Returns a 2 x 2 partial tensor of ones, which lacks its second row."""
    draft, missing = torch.tensor([[1.0, 1], [0, 0]], device="cpu"), torch.tensor([[False], [True]], device="cpu")
    origin = Origin(PartialRun(Habit(), Ledger(), warns=False), Label(""))
    value = RecipeResult(Recipe(_recipe, [], ()), 0, Geometry.of(draft))
    return wrap(draft, Memory(draft, lambda: Table.of(draft, missing), value, (origin,), is_clean=True))


def _gives_its_address(x: Tensor) -> bool:
    try:
        torch.to_dlpack(x)  # We patch this function only under its other name, in `torch.utils.dlpack`.
    except RuntimeError:
        return False
    return True


def probe() -> None:
    """Checks on tiny examples that this version of torch treats partial tensors as we expect."""
    expect, x = _compat.expect, _example()
    expect(not _gives_its_address(x), "C++ can't reach a partial tensor's memory")
    expect(type(x[0]) is Tensor and type(x[1] * 2) is Partial and not x.memory.is_whole, "views and ops are followed")
    expect(x.sum().item() == 4 and _example().tolist() == [[1, 1], [1, 1]], "a read finishes a partial tensor")
    (taker := torch.zeros(2, 2, device="cpu")).data = _example()
    make_plain(x := _example())
    expect(type(x) is Tensor and x.tolist() == taker.tolist() == [[1, 1], [1, 1]], "a partial tensor can become plain")


@functools.cache
def _prepare_once() -> None:
    with PARTIAL.needs():
        let_torch_take_partials()
        with _compat.ordinary_dispatch(with_overrides=True), torch.no_grad(), running.unrecorded():
            probe()
        watch_weights()


@functools.cache
def prepare_partials() -> None:
    """Installs and probes the support for partial tensors, once, unless the feature is switched off."""
    with _lock:
        if PARTIAL.is_on:
            _prepare_once()


def can_hand_out_partials() -> bool:
    """Tells whether partial tensors work on this torch. It traces nothing, so a loaded program can afford it too."""
    prepare_partials()
    return availability.is_on(PARTIAL)
