"""Runs the passes in order, and checks the result of each.

`analyse` runs once for each graph. `find_needs`, `rewrite` and `emit_program` run once for each variant of it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import fx

from ragged_compile import _compat
from ragged_compile.core.autocast import autocast_state
from ragged_compile.core.options import Options
from ragged_compile.core.remarks import Refusal
from ragged_compile.kernels.cpu import build as cpp_build
from ragged_compile.passes import checks
from ragged_compile.passes.axes.track import Axes
from ragged_compile.passes.graph.gradients import learned_values
from ragged_compile.passes.graph.mixer import Mixer
from ragged_compile.passes.graph.nodes import Builder, is_tensor, outputs, value
from ragged_compile.passes.lower.autocast import make_casts_explicit
from ragged_compile.passes.lower.canonicalize import canonicalize
from ragged_compile.passes.lower.equal_sizes import equate_sizes
from ragged_compile.passes.lower.expanded_inputs import spell_out_expansions
from ragged_compile.passes.lower.experts import unsort_experts
from ragged_compile.passes.lower.losses import separate_reductions
from ragged_compile.passes.lower.memory_order import keep_layouts
from ragged_compile.passes.lower.mutation import make_mutation_explicit, write_caches_in_place
from ragged_compile.passes.lower.pooling import spell_out_pooling
from ragged_compile.passes.lower.quantized import has_quantized_weights, simplify_quantization
from ragged_compile.passes.lower.simplify import simplify
from ragged_compile.passes.lower.skews import recognise_skews
from ragged_compile.passes.lower.sub_batches import widen_sub_batches
from ragged_compile.passes.lower.trace import lower
from ragged_compile.passes.masks.terms import MaskReader
from ragged_compile.passes.mixers.attention import Attention
from ragged_compile.passes.mixers.causal_conv import CausalConv, separate_histories
from ragged_compile.passes.mixers.decode import as_decode_step
from ragged_compile.passes.mixers.gated_delta import GatedDelta
from ragged_compile.passes.mixers.padded_scores import PaddedScores
from ragged_compile.passes.needs.analysis import Analysis, Surroundings, activations, input_values
from ragged_compile.passes.needs.labelled import labelled_rows
from ragged_compile.passes.needs.outputs import Policy, is_cache_entry
from ragged_compile.passes.needs.propagate import Needs
from ragged_compile.passes.needs.row_expressions import SelectInputs
from ragged_compile.passes.pack.chunked_loss import chunk_losses
from ragged_compile.passes.pack.eager_calls import keep_eager_calls
from ragged_compile.passes.pack.repeated_tables import share_repeated_tables
from ragged_compile.passes.pack.rewrite import pack
from ragged_compile.passes.pack.row_sets import RowSets
from ragged_compile.passes.split.emit import Tuning, emit
from ragged_compile.passes.split.fusion_estimate import is_worth_fusing
from ragged_compile.passes.split.partition import split
from ragged_compile.program import Program

MIXERS: tuple[type[Mixer], ...] = (Attention, PaddedScores, GatedDelta, CausalConv)

# An observer is called after each stage that changes the graph, with the stage's name and the graph.
Observer = Callable[[str, fx.GraphModule], None]


class PassError(RuntimeError):
    """A bug in this package. Its message names the pass in which it arose."""


@contextlib.contextmanager
def _stage(name: str) -> Iterator[None]:
    """Turns any error but a `Refusal` into a `PassError` that names the pass."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        raise PassError(f"the {name} pass failed ({type(error).__name__}: {error})") from error


def analyse(dynamo_graph: fx.GraphModule, inputs: Sequence[Any], around: Surroundings, observe: Observer) -> Analysis:
    """Lowers and simplifies Dynamo's graph, finds its mixers, reads their masks, and tracks the token axes."""
    mode = _compat.tracing_fake_mode()
    with _stage("lower"):
        module = lower(dynamo_graph, inputs, mode)
        graph, build = module.graph, Builder(module.graph, mode)
        contiguous = [is_tensor(node) and _compat.is_contiguous(value(node)) for node in outputs(graph)]
        for at, node in enumerate(graph.find_nodes(op="placeholder")):
            if at in around.partial_inputs and at not in around.plain_inputs:
                node.meta.update(is_partial=True, is_state=False)
        equate_sizes(graph)
        make_casts_explicit(build)
        checks.lowered(module)
    observe("lower", module)
    with autocast_state({}):
        with _stage("simplify"):
            canonicalize(build)
            make_mutation_explicit(build, trains=bool(learned_values(graph)))
            spell_out_expansions(build)
            canonicalize(build)
            keep_layouts(build)
            simplify(build, trains=bool(learned_values(graph)))
            simplify_quantization(build)
            separate_reductions(build)
            spell_out_pooling(build, trains=bool(learned_values(graph)))
            separate_histories(build)
            recognise_skews(build)
            widen_sub_batches(build)
            unsort_experts(build)
            for at, node in enumerate(outputs(graph)):
                if contiguous[at]:
                    node.meta["contiguous_output"] = True
                if at in around.stored and is_tensor(node):
                    node.meta["is_stored"] = True
            checks.pure(module)
        observe("simplify", module)
        with _stage("find mixers"):
            mixers = [mixer for kind in MIXERS for mixer in kind.find(build)]
            mixers = mixers if module.meta["eager_calls"] else as_decode_step(build, mixers)
            checks.mixers(module, mixers)
        observe("find-attention", module)
        with _stage("read masks"):
            data = input_values(graph)
            reader = MaskReader(build, data, activations(graph, data) | learned_values(graph))
            for mixer in sorted((mixer for mixer in mixers if not mixer.problem), key=lambda mixer: mixer.node):
                mixer.read_masks(reader)
            checks.well_formed(module)
        observe("read-masks", module)
        with _stage("track axes"):
            data = input_values(graph)
            axes = Axes(build, mixers, data)
            checks.axes(axes)
    by_node = {node: mixer for mixer in mixers for node in (mixer.node, *mixer.results)}
    analysis = Analysis(module, by_node, axes, data, activations(graph, data), learned_values(graph))
    # Mark the outputs that can't be partial tensors. Stored state is among them, as it outlives the weights that would
    # finish it. A KV cache is the exception, because it is only read under its mask.
    for at, node in enumerate(outputs(graph)):
        if is_tensor(node) and (at in around.untraced or (at in around.stored and not is_cache_entry(node, analysis))):
            node.meta["is_plain"] = True
    return analysis


def find_needs(analysis: Analysis, policy: Policy, ends_in_padding: bool = False) -> Needs:
    """Works out which rows of each value are needed, given the rows that `policy` promises for the outputs."""
    with _stage("find needs"):
        inputs = SelectInputs(analysis)
        labelled = {} if policy in (Policy.EXACT, Policy.QUERIES) else labelled_rows(analysis, inputs)
        needs = Needs(analysis, inputs, policy, labelled, ends_in_padding)
        checks.needs(needs)
    return needs


def _infers(row_sets: RowSets) -> bool:
    """Returns whether the graph runs with neither gradients nor CUDA graphs."""
    return row_sets.specialises and not row_sets.needs.analysis.learned


def rewrite(row_sets: RowSets, options: Options, observe: Observer) -> fx.GraphModule:
    """Rewrites the graph to run on packed tokens, and splits it into the parts that become a program's steps."""
    with _stage("pack"):
        packed = pack(row_sets, options.kernel)
        checks.pure(packed)
        keep_eager_calls(packed.graph, row_sets.needs.analysis.module)
        if row_sets.needs.analysis.learned:
            chunk_losses(packed.graph)
        else:
            share_repeated_tables(packed.graph)
            write_caches_in_place(packed.graph)
    observe("pack", packed)
    with _stage("split"):
        wants_native = _infers(row_sets) and (options.compiler == "auto" or options.freeze)
        on_cpu = any(space.device.type == "cpu" for space in row_sets.needs.analysis.axes.spaces)
        parts = split(packed, wants_native and on_cpu and cpp_build.refusal() is None)
        checks.capturable(parts)
    observe("split", packed)  # The split has put it in running order, and marked each node's part.
    return parts


def emit_program(parts: fx.GraphModule, row_sets: RowSets, options: Options, why_no_capture: str | None) -> Program:
    """Turns the split graph into a `Program`, and decides whether to compile its pieces and freeze its weights."""
    with _stage("emit"):
        infers, tunes = _infers(row_sets), options.compiler != "eager"
        freezes = infers and options.freeze and not has_quantized_weights(row_sets.needs.analysis.module.graph)
        is_up_to_us = infers and options.compiler == "auto"
        compiles, compiles_native = (tunes and (not is_up_to_us or is_worth_fusing(parts, n)) for n in (False, True))
        tuning = Tuning(compiles, compiles_native, infers and tunes, freezes, not row_sets.specialises)
        program = emit(parts, tuning, why_no_capture)
        checks.runnable(program)
    return program
