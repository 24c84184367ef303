"""Writes a graph as lines that diff well.

A value is named for its op and numbered within its layer, and keeps that name through the passes. So an edit
renames nothing in other layers, and equal layers read the same and can be folded.
"""

import collections
import copy
import dataclasses
import itertools
import operator
import re
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from ragged_compile._compat import OpOverload, expression
from ragged_compile.passes.graph.nodes import is_tensor, module_path, shape, source_line, tensor_of, value

_LAYER = re.compile(r"(.*?(?:^|\.))(\d+)(?:\.|$)")
_SHORT_TYPES = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}


@dataclasses.dataclass(frozen=True)
class Line:
    """One line of a listing, with the line of the model's source that it came from."""

    text: str
    source: str = ""


class _Scope(NamedTuple):
    """A numbered layer, such as ("encoder.layer.", 3)."""

    stack: str = ""
    number: int = -1

    def __str__(self) -> str:
        return f"{self.stack}{self.number}" if self.number >= 0 else ""


def _scope_of(path: str) -> _Scope:
    return _Scope(match[1], int(match[2])) if (match := _LAYER.match(path)) else _Scope()


def _op_name(node: fx.Node) -> str:
    if isinstance(node.target, OpOverload):
        return str(node.target.overloadpacket).removeprefix("aten.")
    return "constant" if node.op == "get_attr" else getattr(node.target, "__name__", "call")


def _type_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return re.sub(r"^[a-z]+(?=\d)", lambda match: _SHORT_TYPES.get(match[0], match[0]), name)


def _is_size(node: fx.Node) -> bool:
    return isinstance(value(node), torch.SymInt)


class Lister:
    """The names of one graph's values and sizes, kept so that its listings agree from stage to stage."""

    def __init__(self) -> None:
        self._names: dict[fx.Node, tuple[_Scope, str]] = {}
        self._counts: collections.Counter[tuple[_Scope, str]] = collections.Counter()
        self._symbols: dict[Any, sympy.Symbol] = {}

    def fork(self) -> "Lister":
        """Returns an independent copy that starts with the same names."""
        other = Lister()
        vars(other).update({name: copy.copy(state) for name, state in vars(self).items()})
        return other

    def lines(self, graph: fx.Graph) -> list[Line]:
        """Lists the graph's inputs, its statements with equal layers folded, and its return."""
        inputs = [node for node in graph.find_nodes(op="placeholder") if is_tensor(node) and not node.meta["is_state"]]
        self._name_sizes(inputs)
        lines = [Line(f"input {self._use(node, _Scope())}{self._type(node)}") for node in inputs]
        nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output") and not _is_size(node)]
        blocks: list[tuple[_Scope, list[Line]]] = []
        part = None
        for scope, members in itertools.groupby(nodes, lambda node: self._name(node)[0]):
            blocks.append((scope, []))
            for node in members:
                if node.meta.get("part", part) != part:
                    part = node.meta["part"]
                    blocks[-1][1].append(Line(f"# ---- {part[1].name.lower()}"))
                blocks[-1][1].append(Line(self._statement(node, scope), source_line(node)))
        return [*lines, *_folded(blocks), Line(f"return {self._show(graph.output_node().args[0], _Scope())}")]

    def _name_sizes(self, inputs: list[fx.Node]) -> None:
        """Names the inputs' sizes B, S and N by their axes, since Dynamo's own names for them are hashes."""
        for node in sorted(inputs, key=lambda node: len(shape(node)) < 2):
            for dim, size in enumerate(shape(node)):
                if isinstance(size, sympy.Symbol) and size not in self._symbols:
                    letter = "BSN"[min(dim, 2)]
                    earlier = sum(str(name).startswith(letter) for name in self._symbols.values())
                    self._symbols[size] = sympy.Symbol(f"{letter}{earlier or ''}")

    def _size(self, size: Any) -> str:
        size = sympy.sympify(size)
        for symbol in sorted(size.free_symbols - self._symbols.keys(), key=str):
            self._symbols[symbol] = sympy.Symbol(f"n{len(self._symbols)}")
        return str(size.xreplace(self._symbols))

    def _name(self, node: fx.Node) -> tuple[_Scope, str]:
        node = node.meta.get("origin", node)
        if node not in self._names:
            if node.op == "placeholder":
                path = node.meta["input_name"]
                scope = _scope_of(path)
                self._names[node] = scope, path.removeprefix(f"{scope}.")
            else:
                key = scope, op = _scope_of(module_path(node)), _op_name(node).rpartition(".")[2].strip("_")
                self._names[node] = scope, f"{op}_{self._counts[key]}" if self._counts[key] else op
                self._counts[key] += 1
        return self._names[node]

    def _use(self, node: fx.Node, reader: _Scope) -> str:
        """Returns how a statement in the layer `reader` refers to a node, so that equal layers read the same."""
        if _is_size(node):
            return self._size(expression(value(node)))
        scope, name = self._name(node)
        if node.op == "placeholder" and scope.number == reader.number >= 0 and scope != reader:
            return f"{scope.stack}i.{name}"  # It is an input with this layer's number, such as its cache.
        if scope == reader or (scope == _Scope() and node.op == "placeholder"):
            return name
        if scope == _Scope():
            return f"outer.{name}"
        # Layer 0 keeps its own name, as it computes what all layers share.
        return f"previous.{name}" if scope == (reader.stack, reader.number - 1) and scope.number else f"{scope}.{name}"

    def _show(self, item: Any, reader: _Scope) -> str:
        if isinstance(item, fx.Node):
            return self._use(item, reader)
        if isinstance(item, list | tuple):
            return f"[{', '.join(self._show(part, reader) for part in item)}]"
        if isinstance(item, torch.dtype):
            return _type_name(item)
        return "END" if type(item) is int and item == 2**63 - 1 else str(item)

    def _type(self, node: fx.Node) -> str:
        spec = node.meta.get("spec")
        if spec is not None and spec.token_dim is not None:
            dtype, sizes = spec.dtype, map(str, spec.sizes(sympy.Symbol("T")))
        elif is_tensor(node):
            dtype, sizes = tensor_of(node).dtype, map(self._size, shape(node))
        else:
            return ""
        return f": {_type_name(dtype)}[{', '.join(sizes)}]"

    def _statement(self, node: fx.Node, scope: _Scope) -> str:
        given = [self._show(item, scope) for item in node.args]
        given += [f"{name}={self._show(item, scope)}" for name, item in node.kwargs.items() if name != "pin_memory"]
        call = f"{given[0]}[{given[1]}]" if node.target is operator.getitem else f"{_op_name(node)}({', '.join(given)})"
        return f"{self._name(node)[1]}{self._type(node)} = {call}"


def _folded(blocks: list[tuple[_Scope, list[Line]]]) -> list[Line]:
    """Joins the blocks into one listing, in which each run of equal layers is shown once."""

    def reading(block: tuple[_Scope, list[Line]]) -> Any:
        scope, lines = block  # To layer 1, layer 0 is also the previous one.
        return scope.stack, [line.text.replace(f"{scope.stack}0.", "previous.") for line in lines]

    folded: list[Line] = []
    for _, group in itertools.groupby(blocks, reading):
        equal = list(group)
        (first, _), (last, lines) = equal[0], equal[-1]
        if first == _Scope():
            folded += lines
        else:
            repeats = f" to {last.number} ({len(equal)} equal layers)" if len(equal) > 1 else ""
            folded += [Line(f"{first}{repeats}:"), *(Line(f"    {line.text}", line.source) for line in lines)]
    return folded
