"""Turns a program's code back into something that can be called."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from ragged_compile.program import Code, Operation, Value


def op_of(operation: Operation) -> Callable[..., Any]:
    """Returns the function that an operation names."""
    return pkgutil.resolve_name(operation.op) if isinstance(operation.op, str) else operation.op


def filled(arguments: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """Returns the arguments with each `Value` replaced by its entry in `values`."""
    return [values[item.index] if isinstance(item, Value) else item for item in arguments]


def _filled_deeply(items: Any, values: Sequence[Any]) -> Any:
    """Replaces each `Value` as `filled` does, but also inside nested lists, tuples and dicts."""
    return fx.node.map_aggregate(items, lambda item: values[item.index] if isinstance(item, Value) else item)


def as_module(code: Code, takes_size: bool = False) -> fx.GraphModule:
    """Builds a module that runs the code and returns a tuple.

    With `takes_size`, its first argument is the token count, which is the symbolic size that Inductor compiles for.
    """
    graph = fx.Graph()
    if takes_size:
        graph.placeholder("tokens")
    nodes = [graph.placeholder(f"arg{index}") for index in range(code.inputs)]
    for operation in code.operations:
        args, kwargs = _filled_deeply((operation.args, dict(operation.kwargs)), nodes)
        nodes.append(graph.call_function(op_of(operation), args, kwargs))
    graph.output(_filled_deeply(code.outputs, nodes))
    return fx.GraphModule({}, graph)


def interpret(code: Code, inputs: Sequence[Any], substitutes: Mapping[Any, Callable[..., Any]]) -> list[Any]:
    """Runs the code op by op, and calls an op's substitute in its place if it has one."""
    values = list(inputs)
    for operation in code.operations:
        op = op_of(operation)
        args, kwargs = _filled_deeply((operation.args, dict(operation.kwargs)), values)
        values.append(substitutes.get(op, op)(*args, **kwargs))
    return list(_filled_deeply(code.outputs, values))
