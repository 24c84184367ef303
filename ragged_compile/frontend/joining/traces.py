"""Compiles a graph of our own making for symbolic sizes, and finds it again by its guards."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ragged_compile import _compat
from ragged_compile.frontend.compiled_graph import CompiledGraph

Compile = Callable[[fx.Graph, list[fx.Node], list[Any]], CompiledGraph]  # given the arguments' nodes, and all examples


class Role(NamedTuple):
    varies: tuple[bool, ...]  # each size of a tensor, or an integer itself
    is_state: bool
    name: str


def _memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    """Its axes from the outermost, or None if it has gaps or overlaps."""
    order = (
        range(tensor.ndim) if tensor.is_contiguous() else sorted(range(tensor.ndim), key=lambda d: -tensor.stride()[d])
    )
    step = 1
    for dim in reversed(order):
        if tensor.shape[dim] != 1 and tensor.stride(dim) != step:
            return None
        step *= tensor.shape[dim]
    return tuple(order)


def kinds_of(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """All that a graph depends on, but sizes."""
    return tuple(
        [
            (x.dtype, x.device, x.requires_grad, x.ndim, _memory_order(x)) if isinstance(x, Tensor) else None
            for x in arguments
        ]
    )


def _numbers(argument: Any, kind: Any) -> list[int]:
    return [*argument.shape, *(argument.stride() if kind[-1] is None else ())] if kind else [argument]


def _example(kind: Any, numbers: list[Any]) -> Any:
    if not kind:
        return numbers[0]
    dtype, device, requires_grad, rank, order = kind
    settings = {"dtype": dtype, "device": device, "requires_grad": requires_grad}
    if order is None:
        return torch.empty_strided(numbers[:rank], numbers[rank:], **settings)
    return torch.empty_permuted(numbers, order, **settings)


@dataclasses.dataclass(frozen=True)
class Trace:
    """Its graph takes the symbols' values, and then the arguments. Sizes that were equal when it was made share one."""

    graph: Any  # a CompiledGraph, or what was made of one
    symbols: list[int | None]  # for each number of the arguments
    hints: list[int]  # the same numbers, as they were then
    serves: Callable[..., bool]
    fixes_a_size: bool

    def sizes_for(self, numbers: list[int]) -> list[int] | None:
        sizes: dict[int, int] = {}
        for symbol, hint, number in zip(self.symbols, self.hints, numbers, strict=True):
            if number != (hint if symbol is None else sizes.setdefault(symbol, number)):
                return None
        return list(sizes.values()) if self.serves(*sizes.values()) else None


def find(traces: list[Trace], arguments: Sequence[Any], kinds: Sequence[Any]) -> tuple[Trace, list[int]] | None:
    numbers = [number for each in zip(arguments, kinds, strict=True) for number in _numbers(*each)]
    return next(((trace, sizes) for trace in traces if (sizes := trace.sizes_for(numbers)) is not None), None)


def trace(
    arguments: Sequence[Any], kinds: Sequence[Any], roles: Sequence[Role], compile: Compile
) -> tuple[Trace, list[int]]:
    numbers = [_numbers(*each) for each in zip(arguments, kinds, strict=True)]
    distinct: dict[int, int] = {}
    symbols = []
    for own, role in zip(numbers, roles, strict=True):
        varies = [*role.varies, *[any(role.varies)] * (len(own) - len(role.varies))]
        pairs = zip(own, varies, strict=True)
        symbols.append([distinct.setdefault(n, len(distinct)) if varied and n > 1 else None for n, varied in pairs])
    mode, sizes = _compat.symbolic_sizes(list(distinct))
    graph, examples, nodes = fx.Graph(), list(sizes), []
    for at in range(len(sizes)):
        graph.placeholder(f"size_{at}")
    for at, (kind, role) in enumerate(zip(kinds, roles, strict=True)):
        own = [n if symbol is None else sizes[symbol] for n, symbol in zip(numbers[at], symbols[at], strict=True)]
        with _compat.faking(mode), torch.inference_mode(False):
            examples.append(_example(kind, own))
        nodes.append(graph.placeholder(f"input_{at}"))
        nodes[-1].meta.update(is_state=role.is_state, input_name=role.name)
    with _compat.tracing_in(mode):
        compiled = compile(graph, nodes, examples)
    flat_symbols, flat_numbers = [x for own in symbols for x in own], [x for own in numbers for x in own]
    fixes_a_size = any(isinstance(_compat.expression(size), int) for size in sizes)
    return Trace(compiled, flat_symbols, flat_numbers, _compat.size_test(mode, sizes), fixes_a_size), list(distinct)
