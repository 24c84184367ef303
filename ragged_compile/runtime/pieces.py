"""A piece is the per-token work between two mixers. It is compiled once, for every token count."""

import functools
import itertools
import logging
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.remarks import Remark
from ragged_compile.program import PieceStep, Spec
from ragged_compile.runtime.by_size import BySize, without_inductor
from ragged_compile.runtime.code import as_module

log = logging.getLogger("ragged_compile")

# Inductor picks loop orders and threading for this count. A fixed one also keeps its cache keys stable.
_TYPICAL_TOKENS = 2056
_pieces: weakref.WeakValueDictionary[Any, "Piece"] = weakref.WeakValueDictionary()
_numbers = itertools.count()
Learned = tuple[bool, ...]  # It marks the inputs of a piece that require a gradient, and is empty if none does.


class Piece:
    """A piece as a function of the token count and then its tensors, weights included. It compiles on first use."""

    def __init__(self, step: PieceStep, compiler: str) -> None:
        self.module, self.specs, self._compiler = as_module(step.code, takes_size=True), step.specs, compiler
        self._to_compile, self._has_native_form = step.to_compile, step.native is not None
        self.number = next(_numbers)  # It names the piece in profiles and dumps.
        self._loose = [position for position, spec in enumerate(step.specs) if spec.stride is None]
        self._forms: dict[Learned, BySize] = {}
        self._failure: Remark | None = None
        # Compiling a piece that only reshapes would gain nothing.
        calls = [node for node in self.module.graph.nodes if node.op == "call_function"]
        self.computes = not all(getattr(node.target, "is_view", True) for node in calls)

    @staticmethod
    def of(step: PieceStep, compiler: str) -> "Piece":
        """Returns the piece for a step. Steps with equal code share one, so equal layers compile once."""
        settings = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()
        # The code's `repr` tells 1 from 1.0 and True, which `==` doesn't.
        key = repr(step.code), step.specs, step.to_compile and compiler, step.native is None, settings
        return _pieces.get(key) or _pieces.setdefault(key, Piece(step, compiler))

    def __call__(self, size: int, *tensors: Tensor) -> Any:
        if not _compat.is_profiling():
            return self._run(size, tensors)
        with torch.profiler.record_function(f"ragged::piece_{self.number}"):
            return self._run(size, tensors)

    def _run(self, size: int, tensors: tuple[Tensor, ...]) -> Any:
        if not (self._to_compile and self.computes and size > 1):
            return self.module.forward(size, *tensors)
        learned = tuple([tensor.requires_grad for tensor in tensors]) if torch.is_grad_enabled() else ()
        if (learned := learned if any(learned) else ()) not in self._forms:
            self._forms.setdefault(learned, BySize(functools.partial(self._compile, learned), [_TYPICAL_TOKENS]))
        arguments = list(tensors)
        for position in self._loose:
            arguments[position] = arguments[position].contiguous()
        return self._forms[learned].find(size)(size, *arguments)

    def _uncompiled(self, size: int, *tensors: Tensor) -> Any:
        """Runs the piece's ops eagerly after Inductor has failed, and reports that on each call.

        A piece with a native form runs here only if these very ops were timed as the faster, so nothing is amiss.
        """
        assert self._failure
        if not self._has_native_form:
            running.report(self._failure)
        return self.module.forward(size, *tensors)

    def _compile(self, learned: Learned, mode: _compat.FakeTensorMode, sizes: list[Any]) -> Callable[..., Any]:
        assert self._to_compile
        if self._failure:
            return self._uncompiled
        log.info("compiling a piece of %d ops", len(self._to_compile.operations))
        try:
            if self.specs[0].device.type == "cpu":
                _compat.require_cpp_compiler()
            with torch.inference_mode(False), torch.set_grad_enabled(bool(learned)), _compat.outside_checkpoints():
                with mode:
                    examples = [_example(spec, *sizes) for spec in self.specs]
                    for example, wanted in zip(examples, learned, strict=False):
                        example.requires_grad_(wanted)
                return _compat.inductor_compile(as_module(self._to_compile, takes_size=True), mode, sizes + examples)
        except Exception as error:
            self._failure = without_inductor("a piece", error, self._compiler)
            return self._uncompiled


def _example(spec: Spec, tokens: Any) -> Tensor:
    if spec.stride is None:
        return torch.empty(spec.sizes(tokens), dtype=spec.dtype, device=spec.device)
    return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=spec.device)


def any_compiled() -> bool:
    """Tells whether Inductor has compiled any piece that is still in use."""
    return any(piece._forms and not piece._failure for piece in list(_pieces.values()))
