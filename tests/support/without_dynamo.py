"""Gives a model straight to the passes, whose lowering traces it with `make_fx`. No guard is made or checked.

So it serves tests of the passes alone, on a model that branches on nothing, and whose batches differ only in size.
"""

import itertools
from unittest import mock

import torch
from torch import fx

import ragged_compile
from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.stand_in import meant_plain
from ragged_compile.frontend.graph import CompiledGraph
from ragged_compile.passes.lower import untraced
from ragged_compile.passes.needs.analysis import Surroundings


class _Traced:
    """Stands where Dynamo's compiled function would. Axes that are equal in the first call share a size."""

    def __init__(self, model, entry):
        self._model, self._forward, self._options, self._by_dynamo = (
            model,
            entry.original,
            entry.options,
            entry._copies.compiled,
        )
        self._graph = None

    def _state(self):
        return dict(itertools.chain(self._model.named_parameters(), self._model.named_buffers()))

    def _trace(self, given):
        state, hints = self._state(), sorted({size for x in given.values() for size in x.shape})
        self._size_places = [next((name, x.shape.index(n)) for name, x in given.items() if n in x.shape) for n in hints]
        mode, sizes = _compat.symbolic_sizes(hints)
        mode.static_shapes = mode.allow_non_fake_inputs = True  # These are for the weights and the constants.

        def run(*values):
            with (
                meant_plain(),
                torch.nn.utils.stateless._reparametrize_module(self._model, dict(zip(state, values, strict=False))),
            ):
                result = self._forward(**dict(zip(given, values[len(state) :], strict=True)))
            leaves, self._structure = _compat.tree_flatten(result)
            return tuple(leaves)

        # `run` stands for Dynamo's own trace, and not for a user's untraced function.
        with _compat.tracing_in(mode), mock.patch.object(untraced, "may_read_unguarded_state", lambda _: False):
            with mode:
                fakes = [torch.empty([sizes[hints.index(n)] for n in x.shape], dtype=x.dtype) for x in given.values()]
            examples, graph = [*sizes, *state.values(), *fakes], fx.Graph()
            inputs = [graph.placeholder(f"input_{at}") for at in range(len(examples))]
            for node in inputs[len(sizes) :][: len(state)]:
                node.meta["is_state"] = True
            graph.output(graph.call_function(run, tuple(inputs[len(sizes) :])))
            traced = CompiledGraph(fx.GraphModule({}, graph), examples, self._options, False, Surroundings())
        self._is_general = not any(isinstance(_compat.expression(size), int) for size in sizes)
        return traced

    def __call__(self, *args, **given):
        self._graph, call = self._graph or self._trace(given), running.active_call()
        if not self._is_general:  # Plain Python fixes a size that is used as an index, where Dynamo keeps it symbolic.
            return self._by_dynamo(self._forward, args)(*args, **given)
        sizes = [given[name].shape[dim] for name, dim in self._size_places]
        arguments = [*sizes, *self._state().values(), *given.values()]
        with mock.patch.object(_compat, "find_caller", lambda _: _compat.Caller(call.context, None, False)):
            results = self._graph.run(*arguments)
        return _compat.tree_unflatten(list(results), self._structure)


def compiled_without_dynamo(model, **options):
    entry = ragged_compile.compile(model, **options).forward.replacement
    traced = _Traced(model, entry)
    entry._copies.compiled = lambda function, args: traced
    return model
