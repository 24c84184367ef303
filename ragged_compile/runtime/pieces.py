"""A piece is the per-token work between two attentions. It is compiled once, for every token count."""

import copy
import functools
import itertools
import logging
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ragged_compile import _compat
from ragged_compile._compat import aten
from ragged_compile.core import stats
from ragged_compile.core.remarks import Reason, Remark, UnavailableError
from ragged_compile.ops import indices
from ragged_compile.passes.graph.nodes import argument, arguments, packet
from ragged_compile.passes.lower.losses import LOSSES
from ragged_compile.passes.pack.shapes import Spec

log = logging.getLogger("ragged_compile")

# Inductor picks loop orders and threading for this count. A fixed one also keeps its cache keys stable.
_TYPICAL_TOKENS = 2056
_pieces: weakref.WeakValueDictionary[Any, "Piece"] = weakref.WeakValueDictionary()
_numbers = itertools.count()
Learned = tuple[bool, ...]  # which of a piece's inputs require a gradient; empty if none does


def _anonymous(module: fx.GraphModule) -> fx.GraphModule:
    """A copy that takes the token count first and returns a tuple. Its code is the same for equal layers."""
    graph = fx.Graph()
    graph.placeholder("tokens")
    copies: dict[fx.Node, fx.Node] = {}
    for node in module.graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        if node.op == "placeholder":
            copies[node] = graph.placeholder(f"arg{len(copies)}")
        elif node.op == "output":
            graph.output(args[0] if isinstance(args[0], tuple) else (args[0],))
        else:
            copies[node] = graph.call_function(node.target, args, kwargs)
    return fx.GraphModule({}, graph)


def _with_checked_indices(module: fx.GraphModule) -> fx.GraphModule:
    graph = copy.deepcopy(module.graph)
    for node in list(graph.nodes):
        op, args = packet(node), arguments(node)
        if op in LOSSES:
            index, dim = args[1], 1
        elif op is aten.index:
            index, dim = args[1][-1], len(args[1]) - 1
        elif op in (aten.embedding, aten.gather, aten.scatter, aten.scatter_add, aten.index_select, aten.one_hot):
            index, dim = args[0] if op is aten.one_hot else argument(node, "index") or args[1], argument(node, "dim", 0)
        else:
            continue
        with graph.inserting_before(node):
            size = args[1] if op is aten.one_hot else graph.call_function(aten.sym_size.int, (args[0], dim))
            rules = op is aten.index, argument(node, "ignore_index", 0)
            node.replace_input_with(index, graph.call_function(indices.check_index, (index, size, *rules)))
    return fx.GraphModule({}, graph)


class Piece:
    """Call it with the token count and its tensors, weights included."""

    def __init__(self, module: fx.GraphModule, specs: tuple[Spec, ...], compiler: str) -> None:
        self.module, self.specs, self._compiler = module, specs, compiler
        self.number = next(_numbers)  # names it in profiles and dumps
        self._loose = [position for position, spec in enumerate(specs) if spec.stride is None]
        self._variants: dict[Learned, list[tuple[Callable[..., Any], Callable[[int], bool]]]] = {}
        self._failure: Remark | None = None
        self._for_size = functools.lru_cache(maxsize=4096)(self._find)
        # Compiling a piece that only reshapes would gain nothing.
        calls = [node for node in module.graph.nodes if node.op == "call_function"]
        self.computes = not all(getattr(node.target, "is_view", True) for node in calls)

    @staticmethod
    def of(part: fx.GraphModule, compiler: str) -> "Piece":
        module = _anonymous(part)
        specs = tuple(node.meta["spec"] for node in part.graph.find_nodes(op="placeholder"))
        settings = (
            torch.get_num_threads(),
            torch.are_deterministic_algorithms_enabled(),
            torch.get_default_dtype(),
        )
        key = module.code, specs, compiler, settings
        return _pieces.get(key) or _pieces.setdefault(key, Piece(module, specs, compiler))

    def __call__(self, size: int, *tensors: Tensor) -> Any:
        if not _compat.is_profiling():
            return self._run(size, tensors)
        with torch.profiler.record_function(f"ragged::piece_{self.number}"):
            return self._run(size, tensors)

    def _run(self, size: int, tensors: tuple[Tensor, ...]) -> Any:
        learned = tuple([tensor.requires_grad for tensor in tensors]) if torch.is_grad_enabled() else ()
        learned = learned if any(learned) else ()
        compiled = self._for_size(size, learned) if self._compiler != "eager" and self.computes and size > 1 else None
        if compiled is None:
            if self._failure:
                stats.report(self._failure)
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
        start, module = time.perf_counter(), self.module
        log.info("compiling a piece of %d ops", len(module.graph.nodes) - len(self.specs) - 2)
        if self.specs[0].device.type == "cpu":
            _compat.require_cpp_compiler()
            module = _with_checked_indices(module)
        mode, tokens = _compat.symbolic_size(hint)
        with torch.inference_mode(False), torch.set_grad_enabled(bool(learned)), _compat.outside_checkpoints():
            with mode:
                inputs: list[Any] = [tokens, *(_example(spec, tokens) for spec in self.specs)]
                for example, wanted in zip(inputs[1:], learned, strict=False):
                    example.requires_grad_(wanted)
            variant = _compat.inductor_compile(copy.deepcopy(module), mode, inputs)
        log.info("compiled it in %.1f s", time.perf_counter() - start)
        return variant


def _example(spec: Spec, tokens: Any) -> Tensor:
    if spec.stride is None:
        return torch.empty(spec.sizes(tokens), dtype=spec.dtype, device=spec.device)
    return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=spec.device)
