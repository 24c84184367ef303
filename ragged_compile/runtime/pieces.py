"""A piece is the per-token work between two mixers. It is compiled once, for every token count."""

import functools
import itertools
import logging
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.remarks import Reason, Remark, UnavailableError
from ragged_compile.program import PieceStep, Spec
from ragged_compile.runtime.code import as_module

log = logging.getLogger("ragged_compile")

# Inductor picks loop orders and threading for this count. A fixed one also keeps its cache keys stable.
_TYPICAL_TOKENS = 2056
_pieces: weakref.WeakValueDictionary[Any, "Piece"] = weakref.WeakValueDictionary()
_numbers = itertools.count()
Learned = tuple[bool, ...]  # which of a piece's inputs require a gradient; empty if none does


class Piece:
    """Call it with the token count and its tensors, weights included."""

    def __init__(self, step: PieceStep, compiler: str) -> None:
        self.module, self.specs, self._compiler = as_module(step.code, takes_size=True), step.specs, compiler
        self._to_compile = step.to_compile
        self.number = next(_numbers)  # names it in profiles and dumps
        self._loose = [position for position, spec in enumerate(step.specs) if spec.stride is None]
        self._variants: dict[Learned, list[tuple[Callable[..., Any], Callable[[int], bool]]]] = {}
        self._failure: Remark | None = None
        self._for_size = functools.lru_cache(maxsize=4096)(self._find)
        # Compiling a piece that only reshapes would gain nothing.
        calls = [node for node in self.module.graph.nodes if node.op == "call_function"]
        self.computes = not all(getattr(node.target, "is_view", True) for node in calls)

    @staticmethod
    def of(step: PieceStep, compiler: str) -> "Piece":
        settings = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()
        key = repr(step.code), step.specs, step.to_compile and compiler, settings  # repr tells 1 from 1.0 and True
        return _pieces.get(key) or _pieces.setdefault(key, Piece(step, compiler))

    def __call__(self, size: int, *tensors: Tensor) -> Any:
        if not _compat.is_profiling():
            return self._run(size, tensors)
        with torch.profiler.record_function(f"ragged::piece_{self.number}"):
            return self._run(size, tensors)

    def _run(self, size: int, tensors: tuple[Tensor, ...]) -> Any:
        learned = tuple([tensor.requires_grad for tensor in tensors]) if torch.is_grad_enabled() else ()
        learned = learned if any(learned) else ()
        compiled = self._for_size(size, learned) if self._to_compile and self.computes and size > 1 else None
        if compiled is None:
            if self._failure:
                running.report(self._failure)
            return self.module.forward(size, *tensors)
        arguments = list(tensors)
        for position in self._loose:
            arguments[position] = arguments[position].contiguous()
        return compiled(size, *arguments)

    def _find(self, size: int, learned: Learned) -> Callable[..., Any] | None:
        """Dynamo never sees a piece's guards, so they are checked here."""
        variants = self._variants.setdefault(learned, [])

        def known() -> Callable[..., Any] | None:
            return next((compiled for compiled, serves in variants if serves(size)), None)

        if not (known() or self._failure):  # a new size alone mustn't wait for another model's compile
            with _compat.compiling():
                hints = iter((size,) if variants else (_TYPICAL_TOKENS, size))
                while not (known() or self._failure):
                    self._add_variant(next(hints), learned)
        return known()

    def _add_variant(self, hint: int, learned: Learned) -> None:
        try:
            self._variants[learned].append(self._compile(hint, learned))
        except Exception as error:
            cause = f"Inductor couldn't compile a piece ({type(error).__name__}: {str(error).strip()[:300]})"
            if self._compiler == "inductor":
                raise UnavailableError(f"{cause}. compiler='auto' or 'eager' runs without it.") from error
            self._failure = Remark(Reason.EAGER_PIECES, f"{cause}, so it runs packed but uncompiled")

    def _compile(self, hint: int, learned: Learned) -> tuple[Callable[..., Any], Callable[[int], bool]]:
        assert self._to_compile
        start = time.perf_counter()
        log.info("compiling a piece of %d ops", len(self._to_compile.operations))
        if self.specs[0].device.type == "cpu":
            _compat.require_cpp_compiler()
        mode, (tokens,) = _compat.symbolic_sizes([hint])
        with torch.inference_mode(False), torch.set_grad_enabled(bool(learned)), _compat.outside_checkpoints():
            with mode:
                inputs: list[Any] = [tokens, *(_example(spec, tokens) for spec in self.specs)]
                for example, wanted in zip(inputs[1:], learned, strict=False):
                    example.requires_grad_(wanted)
            compiled = _compat.inductor_compile(as_module(self._to_compile, takes_size=True), mode, inputs)
        log.info("compiled it in %.1f s", time.perf_counter() - start)
        return compiled, _compat.size_test(mode, [tokens])


def _example(spec: Spec, tokens: Any) -> Tensor:
    if spec.stride is None:
        return torch.empty(spec.sizes(tokens), dtype=spec.dtype, device=spec.device)
    return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=spec.device)


def any_compiled() -> bool:
    return any(any(piece._variants.values()) for piece in list(_pieces.values()))
