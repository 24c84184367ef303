"""A split graph as a flat list of steps over numbered slots, and the plain way to run them."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ragged_compile import _ledger
from ragged_compile._options import Options
from ragged_compile.kernels.job import Job
from ragged_compile.kernels.plan import Plan
from ragged_compile.ops import library
from ragged_compile.ops.select import Selection
from ragged_compile.passes.forms import Spec
from ragged_compile.passes.freeze import freeze
from ragged_compile.passes.own_linear import use_own_linear
from ragged_compile.passes.split import Kind
from ragged_compile.runtime.frozen import FrozenPiece
from ragged_compile.runtime.pieces import Piece


@dataclasses.dataclass(frozen=True)
class Attend:
    """One `ragged::run`. Only a backward reads its log-sum-exp, so otherwise it goes through `run_into`."""

    scale: float
    kernel: str
    name: str
    settings: dict[str, float]
    score_inputs: tuple[str, ...]  # the names of the tensors that follow the plan

    def __call__(self, *tensors: Tensor, out: Tensor | None = None) -> tuple[Tensor]:
        q, k, v, table, header, *rest = tensors
        scores: dict[str, Any] = dict(zip(self.score_inputs, rest, strict=True), **self.settings)
        if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
            scores["trains"] = True
            out = library.run(q, k, v, table, header, self.scale, self.kernel, **scores)[0]
        else:
            out = q.new_empty(q.shape[0], q.shape[1], v.shape[2]) if out is None else out
            library.run_into(q, k, v, table, header, self.scale, self.kernel, out, **scores)
        if (call := _ledger.active_call()) and call.explaining:
            job = Job.of(q, k, v, Plan.of(table, header), self.scale, out, None, **scores)
            call.attended[self.name] = job.plan, job.config
        return (out,)


@dataclasses.dataclass(eq=False)
class Step:
    kind: Kind
    function: Callable[..., Any]  # returns a tuple
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    row_set: int = 0  # of a piece, or of a run's queries
    frees: tuple[int, ...] = ()  # the slots that no later step reads
    piece: Piece | None = None
    nodes: Sequence[fx.Node] = ()  # what it computes, for reports
    checkpoint: int | None = None  # neighbours with one number are recomputed together in the backward

    def compute(self, values: list[Any], sizes: Sequence[int]) -> Sequence[Any]:
        arguments = [values[slot] for slot in self.inputs]
        if self.kind is Kind.PIECE:
            return self.function(sizes[self.row_set], *arguments)
        return self.function(*arguments)

    def finish(self, values: list[Any], results: Sequence[Any]) -> None:
        for slot, result in zip(self.outputs, results, strict=True):
            values[slot] = result
        for slot in self.frees:
            values[slot] = None


def run_steps(steps: Sequence[Step], values: list[Any], sizes: Sequence[int]) -> None:
    for step in steps:
        step.finish(values, step.compute(values, sizes))


def summary_of(steps: Sequence[Step]) -> Step:
    """The slots that a run of steps reads from outside, leaves for later, and frees."""
    made = [slot for step in steps for slot in step.outputs]
    freed = {slot for step in steps for slot in step.frees}
    inputs = tuple(dict.fromkeys(slot for step in steps for slot in step.inputs if slot not in made))
    outputs = tuple(slot for slot in made if slot not in freed)
    return Step(Kind.EAGER, tuple, inputs, outputs, steps[0].row_set, tuple(freed.intersection(inputs)))


def _returning_a_tuple(part: fx.GraphModule) -> int:
    output = part.graph.output_node()
    results = output.args[0] if output.args else None
    results = results if isinstance(results, tuple) else () if results is None else (results,)
    output.args = (results,)
    part.recompile()
    return len(results)


class Program:
    """`head` runs up to select, and `body` after the dispatcher has chosen sizes. Slots start with the inputs."""

    def __init__(
        self, split: fx.GraphModule, options: Options, infers: bool, show: Callable[[str, fx.GraphModule], None]
    ) -> None:
        """`infers`: with neither gradients nor CUDA graphs.

        `show` is given each module that will run, and may point its `forward` at a file for a debugger.
        """
        self._show, self._freezes = show, infers and options.freeze
        self._tunes, compiler = infers and options.compiler != "eager", options.compiler
        self._slots = {node: slot for slot, node in enumerate(split.graph.find_nodes(op="placeholder"))}
        self.inputs = len(self._slots)
        self._initial: list[Any] = [None] * self.inputs
        self.specs: dict[int, Spec] = {}  # of the slots that pieces read
        self.weights = {slot for node, slot in self._slots.items() if node.meta.get("is_state")}
        steps: list[Step] = []
        results: dict[fx.Node, tuple[int, ...]] = {}
        for node in split.graph.nodes:
            if node.op == "get_attr":
                self._slots[node] = self._new_slot(operator.attrgetter(node.target)(split))
            elif node.op == "call_module":
                part: Any = split.get_submodule(node.target)
                steps.append(self._step(node, part, compiler))
                steps[-1].nodes = [inner for inner in part.graph.nodes if inner.op == "call_function"]
                steps[-1].checkpoint = part.meta["checkpoint"]
                results[node] = steps[-1].outputs
                if len(results[node]) == 1:
                    self._slots[node] = results[node][0]
            elif node.target is operator.getitem:
                self._slots[node] = results[node.args[0]][node.args[1]]
        self._outputs = [
            self._slots[item] if isinstance(item, fx.Node) else self._new_slot(item)
            for item in split.graph.output_node().args[0]  # type: ignore[union-attr]
        ]
        read_later = set(self._outputs) | set(range(self.inputs))
        for step in reversed(steps):
            step.frees = tuple({*step.inputs, *step.outputs} - read_later)
            read_later.update(step.inputs)
        cut = next(index for index, step in enumerate(steps) if step.kind is Kind.SELECT) + 1
        self.head, self.body = steps[:cut], steps[cut:]
        self.devices = list({spec.device for spec in self.specs.values()})
        del self._slots, self._show

    def _new_slot(self, initial: Any = None) -> int:
        self._initial.append(initial)
        return len(self._initial) - 1

    def _step(self, node: fx.Node, part: Any, compiler: str) -> Step:
        kind, inputs = part.meta["kind"], tuple(self._slots[source] for source in node.args)
        outputs = tuple(self._new_slot() for _ in range(_returning_a_tuple(part)))
        placeholders = part.graph.find_nodes(op="placeholder")
        if kind is Kind.PIECE:
            last, is_weight = part.graph.output_node().prev.meta, [slot in self.weights for slot in inputs]
            self.specs.update((slot, given.meta["spec"]) for slot, given in zip(inputs, placeholders, strict=True))
            frozen = freeze(part, is_weight) if self._freezes and any(is_weight) else None
            if self._tunes and not frozen:
                use_own_linear(part)
            piece = Piece.of(frozen.main if frozen else part, "eager" if last["tiny"] else compiler)
            self._show(f"ragged_piece_{piece.number}", piece.module)
            function: Any = FrozenPiece(piece, frozen.prepare, is_weight) if frozen else piece
            return Step(kind, function, inputs, outputs, last["row_set"], piece=piece)
        if kind is Kind.RUN:
            (run,) = part.graph.find_nodes(op="call_function", target=library.run)
            *tensors, scale, kernel = run.args
            named = {name: given for name, given in run.kwargs.items() if isinstance(given, fx.Node)}
            inputs = tuple(inputs[placeholders.index(tensor)] for tensor in (*tensors, *named.values()))
            settings = {name: given for name, given in run.kwargs.items() if name not in named}
            attend = Attend(scale, kernel, run.meta["attention"], settings, tuple(named))
            return Step(kind, attend, inputs, outputs, run.meta["queries"])
        if self._tunes:
            use_own_linear(part)
        self._show(f"ragged_eager_{node.target.removeprefix('submod_')}", part)  # type: ignore[union-attr]
        return Step(kind, part.forward, inputs, outputs)

    def select(self, arguments: Sequence[Any]) -> tuple[list[Any], Selection]:
        """Nothing has been written yet, so the call may still run padded instead."""
        values = [*arguments, *self._initial[self.inputs :]]
        run_steps(self.head, values, ())
        return values, values[self.head[-1].outputs[0]]

    def outputs(self, values: list[Any]) -> tuple[Any, ...]:
        return tuple(values[slot] for slot in self._outputs)
