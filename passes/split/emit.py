"""Writes a split graph out as a `Program`: each part becomes a step, and each value between parts gets a slot."""

import dataclasses
import operator
import pkgutil
from collections.abc import Callable
from typing import Any

from torch import fx

from ragged_compile._compat import OpOverload, aten
from ragged_compile.kernels.cpu.instructions import RowProgram
from ragged_compile.passes.graph.nodes import operand, outputs, packet
from ragged_compile.passes.native.translate import translate
from ragged_compile.passes.split.cpu_linear import use_linear_op
from ragged_compile.passes.split.freeze import freeze
from ragged_compile.passes.split.gpu_forms import join_projections, upload_without_waiting, with_enough_integer_rows
from ragged_compile.passes.split.index_checks import with_checked_indices
from ragged_compile.passes.split.signature import signature_of
from ragged_compile.program import (
    Code,
    EagerStep,
    Kind,
    Operation,
    PieceStep,
    Program,
    RunStep,
    SelectStep,
    Slots,
    Spec,
    Step,
    Value,
)


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The choices of how to run a program's steps."""

    compiles: bool  # Whether pieces go to Inductor.
    # Whether pieces that have a `RowProgram` go to Inductor too, should torch's ops prove faster than that.
    compiles_native: bool
    picks_linear_kernels: bool  # Whether linear layers on a CPU go through `ragged::linear`.
    freezes: bool  # Whether the work on weights alone is done once, and kept.
    is_for_graphs: bool  # Whether the program will run under CUDA graphs.


def _name_of(op: Any) -> str | Callable[..., Any]:
    """Returns a name by which the op can be imported, so that it pickles, or the op itself if it has none."""
    if isinstance(op, OpOverload):
        return f"torch:ops.{op}"
    name = f"{op.__module__}:{getattr(op, '__qualname__', '')}"
    try:
        return name if pkgutil.resolve_name(name) is op else op
    except (ValueError, AttributeError, ImportError):
        return op


def _results(graph: fx.Graph) -> tuple[Any, ...]:
    results = next(iter(graph.output_node().args), None)
    return results if isinstance(results, tuple) else () if results is None else (results,)


def _code(graph: fx.Graph) -> Code:
    """Writes a graph as plain data, in which its inputs and the results of its calls are numbered in order."""
    inputs = graph.find_nodes(op="placeholder")
    calls = [node for node in graph.nodes if node.op == "call_function"]
    values: Any = {node: Value(index) for index, node in enumerate([*inputs, *calls])}
    operations = (Operation(_name_of(n.target), *fx.map_arg((n.args, n.kwargs), values.__getitem__)) for n in calls)
    return Code(len(inputs), tuple(operations), fx.map_arg(_results(graph), values.__getitem__))


def _specs(graph: fx.Graph) -> tuple[Spec, ...]:
    return tuple(node.meta["spec"] for node in graph.find_nodes(op="placeholder"))


def _is_inexact_in_inductor(node: fx.Node) -> bool:
    """Tells whether Inductor computes the op by a shortcut that can be far off, as `exp(x) - 1` is for a small x."""
    if packet(node) in (aten.floor_divide, aten.remainder) or node.kwargs.get("rounding_mode") == "floor":
        return (spec := node.meta.get("spec")) is None or spec.dtype.is_floating_point
    return packet(node) in (aten.expm1, aten.special_expm1, aten.atanh, aten.acosh, aten.softshrink)


class _Emitter:
    """Turns the parts of a split graph into steps, and numbers the slots. The graph's arguments take the first ones."""

    def __init__(self, split: fx.GraphModule, tuning: Tuning) -> None:
        self.split, self.tuning = split, tuning
        self.slots = {node: slot for slot, node in enumerate(split.graph.find_nodes(op="placeholder"))}
        self.arguments = len(self.slots)
        self.weights = frozenset(slot for node, slot in self.slots.items() if node.meta.get("is_state"))
        self.initial: list[Any] = []
        self.specs: dict[int, Spec] = {}
        self.plans: dict[str, Slots] = {}
        self.translations: dict[Any, RowProgram | None] = {}  # Layers repeat, so equal pieces are translated once.

    def new_slot(self, initial: Any = None) -> int:
        self.initial.append(initial)
        return self.arguments + len(self.initial) - 1

    def steps(self) -> list[Step]:
        steps: dict[fx.Node, Step] = {}
        for node in self.split.graph.nodes:
            if node.op == "get_attr":
                self.slots[node] = self.new_slot(operator.attrgetter(node.target)(self.split))
            elif node.op == "call_module":
                steps[node] = self._step(self.split.get_submodule(node.target), tuple(self.slots[x] for x in node.args))
                if len(steps[node].outputs) == 1:
                    self.slots[node] = steps[node].outputs[0]
            elif node.target is operator.getitem:
                self.slots[node] = steps[node.args[0]].outputs[node.args[1]]
        return list(steps.values())

    def _step(self, part: Any, inputs: Slots) -> Step:
        graph, kind = part.graph, part.meta["kind"]
        common = {"inputs": inputs, "checkpoint": part.meta["checkpoint"]}
        common["outputs"] = tuple(self.new_slot() for _ in _results(graph))
        if kind is Kind.PIECE:
            return self._piece(graph, part.meta["is_native"], **common)
        if kind is Kind.RUN:
            return self._run(graph, **common)
        if kind is Kind.SELECT:
            self.selector = graph.output_node().prev.meta["selector"]
            return SelectStep(arguments=_code(graph).operations[0].args, **common)
        if (narrow := graph.output_node().prev.meta.get("narrows_to")) is not None:
            index = operand(graph.output_node().prev, 2)
            slot = inputs[graph.find_nodes(op="placeholder").index(index)]
            self.specs[slot] = index.meta["spec"]
            return EagerStep(code=_code(graph), row_set=narrow, narrowing=slot, **common)
        graph = with_enough_integer_rows(upload_without_waiting(graph))
        return EagerStep(code=_code(use_linear_op(graph) if self.tuning.picks_linear_kernels else graph), **common)

    def _piece(self, graph: fx.Graph, is_native: bool, inputs: Slots, **common: Any) -> PieceStep:
        self.specs.update(zip(inputs, _specs(graph), strict=True))
        last, is_weight, prepare = graph.output_node().prev.meta, [slot in self.weights for slot in inputs], None
        native = self._translated(graph) if is_native else None
        fuses_well = not any(map(_is_inexact_in_inductor, graph.nodes))
        if self.tuning.freezes and any(is_weight):
            weights_graph, main_graph = freeze(graph, is_weight)
            if _code(weights_graph).operations:
                prepare, graph = _code(weights_graph), main_graph
        if self.tuning.picks_linear_kernels:
            graph = use_linear_op(graph)
        elif self.tuning.is_for_graphs:
            graph = join_projections(graph)
        graph = with_enough_integer_rows(graph)
        specs, to_compile = _specs(graph), None
        if (self.tuning.compiles_native if native else self.tuning.compiles) and not last["tiny"] and fuses_well:
            to_compile = _code(with_checked_indices(graph) if specs[0].device.type == "cpu" else graph)
        own = {"code": _code(graph), "specs": specs, "to_compile": to_compile, "prepare": prepare, "native": native}
        own["packs_ahead"] = bool(self.tuning.freezes and native and all(is_weight[at] for at in native.weights))
        return PieceStep(inputs=inputs, row_set=last["row_set"], **own, **common)  # type: ignore[arg-type]

    def _translated(self, graph: fx.Graph) -> RowProgram | None:
        key = repr(_code(graph)), _specs(graph)
        if key not in self.translations:
            self.translations[key] = translate(graph, _results(graph))
        return self.translations[key]

    def _run(self, graph: fx.Graph, inputs: Slots, **common: Any) -> RunStep:
        slots = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        items = _results(graph)
        op = operand(items[0]) if items[0].target is operator.getitem else items[0]
        run = op.meta["run"]
        self.plans[run.plan] = tuple(slots[source] for source in op.all_input_nodes if "plan" in source.meta)
        results = tuple(0 if item is op else item.args[1] for item in items)
        return RunStep(inputs=inputs, operation=_code(graph).operations[0], results=results, **run._asdict(), **common)


def emit(split: fx.GraphModule, tuning: Tuning, why_no_capture: str | None) -> Program:
    """Returns the split graph as a `Program`. Each step frees the slots that no later one reads."""
    new = _Emitter(split, tuning)
    steps = new.steps()
    results = tuple(new.slots[x] if isinstance(x, fx.Node) else new.new_slot(x) for x in outputs(split.graph))
    read_later = {*results, *range(new.arguments)}
    for at, step in reversed(list(enumerate(steps))):
        steps[at] = dataclasses.replace(step, frees=tuple(sorted({*step.inputs, *step.outputs} - read_later)))
        read_later.update(step.inputs)
    cut = next(at for at, step in enumerate(steps) if step.kind is Kind.SELECT) + 1
    slots = new.arguments, tuple(new.initial), results, new.weights, new.specs, new.plans
    signature = None if why_no_capture else signature_of(split.graph)
    return Program(*slots, new.selector, tuple(steps[:cut]), tuple(steps[cut:]), why_no_capture, signature)
