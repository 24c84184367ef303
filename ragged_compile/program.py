"""Turns a split graph into a flat list of steps."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from ragged_compile.core.options import Options
from ragged_compile.ops import attention
from ragged_compile.ops.select import Selection
from ragged_compile.passes.graph.nodes import outputs as graph_outputs
from ragged_compile.passes.pack.shapes import Spec
from ragged_compile.passes.split.cpu_linear import use_own_linear
from ragged_compile.passes.split.freeze import freeze
from ragged_compile.passes.split.partition import Kind
from ragged_compile.runtime.frozen_weights import FrozenPiece
from ragged_compile.runtime.pieces import Piece
from ragged_compile.runtime.steps import Attend, Step, run_steps

Slots = tuple[int, ...]


def _returning_a_tuple(part: fx.GraphModule) -> int:
    output = part.graph.output_node()
    results = output.args[0] if output.args else None
    results = results if isinstance(results, tuple) else () if results is None else (results,)
    output.args = (results,)
    part.recompile()
    return len(results)


@dataclasses.dataclass(frozen=True)
class StepMaker:
    """Decides what runs each part of the split graph."""

    options: Options
    infers: bool  # with neither gradients nor CUDA graphs
    fuses: bool  # whether pieces are compiled
    show: Callable[[str, fx.GraphModule], None]  # is given each module that will run, for a debugger

    def make(self, name: str, part: Any, inputs: Slots, outputs: Slots, weights: set[int]) -> Step:
        if part.meta["kind"] is Kind.PIECE:
            step = self._piece(part, inputs, outputs, [slot in weights for slot in inputs])
        elif part.meta["kind"] is Kind.RUN:
            step = self._attention(part, inputs, outputs)
        else:
            self._tune(part)
            self.show(f"ragged_eager_{name.removeprefix('submod_')}", part)  # it may replace `forward`
            step = Step(part.meta["kind"], part.forward, inputs, outputs)
        step.nodes = [node for node in part.graph.nodes if node.op == "call_function"]
        step.checkpoint = part.meta["checkpoint"]
        return step

    def _tune(self, part: fx.GraphModule) -> None:
        if self.infers and self.options.compiler != "eager":
            use_own_linear(part)

    def _piece(self, part: fx.GraphModule, inputs: Slots, outputs: Slots, is_weight: list[bool]) -> Step:
        last = part.graph.output_node().prev.meta
        frozen = freeze(part, is_weight) if self.infers and self.options.freeze and any(is_weight) else None
        if not frozen:
            self._tune(part)
        compiler = self.options.compiler if self.fuses and not last["tiny"] else "eager"
        piece = Piece.of(frozen.main if frozen else part, compiler)
        self.show(f"ragged_piece_{piece.number}", piece.module)
        function: Any = FrozenPiece(piece, frozen.prepare, is_weight) if frozen else piece
        return Step(Kind.PIECE, function, inputs, outputs, last["row_set"], piece=piece)

    def _attention(self, part: fx.GraphModule, inputs: Slots, outputs: Slots) -> Step:
        slots = dict(zip(part.graph.find_nodes(op="placeholder"), inputs, strict=True))
        (run,) = part.graph.find_nodes(op="call_function", target=attention.run)
        *tensors, scale, kernel = run.args
        named = {name: given for name, given in run.kwargs.items() if isinstance(given, fx.Node)}
        settings = {name: given for name, given in run.kwargs.items() if name not in named}
        attend = Attend(scale, kernel, run.meta["attention"], settings, tuple(named))
        inputs = tuple(slots[tensor] for tensor in (*tensors, *named.values()))
        return Step(Kind.RUN, attend, inputs, outputs, run.meta["queries"])


class Program:
    """`head` runs up to select, and `body` after the dispatcher has chosen sizes. Slots start with the inputs."""

    def __init__(self, split: fx.GraphModule, maker: StepMaker) -> None:
        slots = {node: slot for slot, node in enumerate(split.graph.find_nodes(op="placeholder"))}
        self._inputs = len(slots)
        self._initial: list[Any] = [None] * self._inputs
        self.specs: dict[int, Spec] = {}  # of the slots that pieces read
        self.weights = {slot for node, slot in slots.items() if node.meta.get("is_state")}
        steps: dict[fx.Node, Step] = {}
        for node in split.graph.nodes:
            if node.op == "get_attr":
                slots[node] = self._new_slot(operator.attrgetter(node.target)(split))
            elif node.op == "call_module":
                part: Any = split.get_submodule(node.target)
                inputs = tuple(slots[source] for source in node.args)
                outputs = tuple(self._new_slot() for _ in range(_returning_a_tuple(part)))
                if part.meta["kind"] is Kind.PIECE:
                    specs = (given.meta["spec"] for given in part.graph.find_nodes(op="placeholder"))
                    self.specs.update(zip(inputs, specs, strict=True))
                steps[node] = maker.make(node.target, part, inputs, outputs, self.weights)
                if len(outputs) == 1:
                    slots[node] = outputs[0]
            elif node.target is operator.getitem:
                slots[node] = steps[node.args[0]].outputs[node.args[1]]
        self._outputs = [
            slots[item] if isinstance(item, fx.Node) else self._new_slot(item) for item in graph_outputs(split.graph)
        ]
        ordered, read_later = list(steps.values()), {*self._outputs, *range(self._inputs)}
        for step in reversed(ordered):
            step.frees = tuple({*step.inputs, *step.outputs} - read_later)
            read_later.update(step.inputs)
        cut = next(index for index, step in enumerate(ordered) if step.kind is Kind.SELECT) + 1
        self.head, self.body = ordered[:cut], ordered[cut:]
        self.devices = list({spec.device for spec in self.specs.values()})

    def _new_slot(self, initial: Any = None) -> int:
        self._initial.append(initial)
        return len(self._initial) - 1

    def select(self, arguments: Sequence[Any]) -> tuple[list[Any], Selection]:
        """Nothing has been written yet, so the call may still run padded instead."""
        values = [*arguments, *self._initial[self._inputs :]]
        run_steps(self.head, values, ())
        return values, values[self.head[-1].outputs[0]]

    def outputs(self, values: list[Any]) -> tuple[Any, ...]:
        return tuple(values[slot] for slot in self._outputs)
