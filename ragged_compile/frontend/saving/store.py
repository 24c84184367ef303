"""Keeps the frames that one model has compiled or loaded, to be saved or to be used in place of a trace."""

import functools
import inspect
import logging
import os
import pickle
from typing import Any, NamedTuple

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.options import Options
from ragged_compile.core.remarks import Reason, Remark, first_line
from ragged_compile.frontend.graph import CompiledGraph
from ragged_compile.frontend.saving.graphs import LoadedGraph, SavedGraph

log = logging.getLogger("ragged_compile")


class Stored(NamedTuple):
    """A saved frame, with its pickled `SavedGraph`."""

    frame: _compat.SavedFrame
    graph: bytes


def _graph_in(frame: _compat.CompiledFrame) -> CompiledGraph:
    return inspect.unwrap(frame.graph).__self__


def _stored(frame: _compat.CompiledFrame) -> Stored:
    if frame.graph is None:
        raise _compat.Unportable("the graph breaks before its first op")
    return Stored(graph=_compat.dumps(SavedGraph.of(_graph_in(frame)), {}), frame=frame.saved())


class Store:
    """The frames and the options of one model."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.warmups: list[Any] = []  # Each describes a warm-up, so that `load` can repeat it.
        self.loaded: list[Stored] = []
        self.reports_changes = False  # It is set by a load from a file, whose user expects no compile.
        self._compiled: list[_compat.CompiledFrame] = []
        self._process = os.getpid()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Store":
        """Copies only the loaded frames. A copy of a model compiles the others for itself."""
        clone = Store(self.options)
        clone.loaded = list(self.loaded)
        return clone

    @property
    def has_dropout(self) -> bool:
        graphs = (_graph_in(frame) for frame in self._compiled if frame.graph)
        return any(graph.analysis and graph.analysis.has_dropout for graph in graphs)

    def export(self) -> tuple[list[Stored], list[str]]:
        """Returns the frames that can be saved, and the reason why each other frame can't."""
        stored, causes = list(self.loaded), [] if _compat.features.SAVING.is_on else [str(_compat.features.SAVING)]
        for frame in list(self._compiled):
            try:
                stored.append(_stored(frame))
            except _compat.Unportable as cause:
                causes.append(str(cause))
        return stored, causes

    def compile(self, miss: _compat.Miss) -> Any:
        """Has Dynamo compile a frame, and records what is needed to save it."""
        if not _compat.features.SAVING.is_on:
            return miss.compile()
        result, frame = miss.compile_and_record()
        self._compiled += [frame] if frame else []
        return result

    def _graph_of(self, stored: Stored) -> Any:
        return LoadedGraph(pickle.loads(stored.graph), self.options).run

    def adopt(self, miss: _compat.Miss) -> Any:
        """Returns the code of a loaded frame that fits this call, or None if none does.

        If a frame was made for this very kind of call and still doesn't fit, the model has changed, which is reported.
        """
        # A forked worker exports the frames that it inherited, or a change of its thread count would have Dynamo trace
        # again.
        if self._process != os.getpid():
            self.loaded, self._compiled, self._process = self.export()[0], [], os.getpid()
        digest, stale = _compat.digest_of_code(miss.code), None
        for stored in [each for each in self.loaded if each.frame.code == digest]:
            try:
                found = miss.adopt(stored.frame, functools.partial(self._graph_of, stored))
            except Exception as error:  # For example, one of the frame's classes may be gone.
                found = _compat.Mismatch(first_line(error), in_model=True)
            if not isinstance(found, _compat.Mismatch):
                return found
            log.info("a saved graph doesn't fit this call: %s", found.detail)
            stale = stale or (found.detail if found.in_model else None)
        if stale and self.reports_changes:
            detail = f"the model isn't as it was saved, so it compiles again: {stale}"
            running.report(Remark(Reason.STALE_PROGRAM, detail))
        return None
