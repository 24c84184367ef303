"""Turns a program's code back into something that can be called."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from ragged_compile.program import Code, Operation, Value


def op_of(operation: Operation) -> Callable[..., Any]:
    return pkgutil.resolve_name(operation.op) if isinstance(operation.op, str) else operation.op


def filled(arguments: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    return [values[item.index] if isinstance(item, Value) else item for item in arguments]


def as_module(code: Code, takes_size: bool = False) -> fx.GraphModule:
    """It returns a tuple. With `takes_size`, its first argument is the token count, which Inductor compiles for."""
    graph = fx.Graph()
    if takes_size:
        graph.placeholder("tokens")
    nodes = [graph.placeholder(f"arg{index}") for index in range(code.inputs)]

    def with_nodes(items: Any) -> Any:
        return fx.node.map_aggregate(items, lambda item: nodes[item.index] if isinstance(item, Value) else item)

    for operation in code.operations:
        nodes.append(graph.call_function(op_of(operation), *with_nodes((operation.args, dict(operation.kwargs)))))
    graph.output(with_nodes(code.outputs))
    return fx.GraphModule({}, graph)


def interpret(code: Code, inputs: Sequence[Any], substitutes: Mapping[Any, Callable[..., Any]]) -> list[Any]:
    values = list(inputs)

    def with_values(items: Any) -> Any:
        return fx.node.map_aggregate(items, lambda item: values[item.index] if isinstance(item, Value) else item)

    for operation in code.operations:
        op = op_of(operation)
        values.append(substitutes.get(op, op)(*with_values(operation.args), **with_values(dict(operation.kwargs))))
    return list(with_values(code.outputs))
