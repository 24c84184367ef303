"""Keeps the frames that one model has compiled or loaded, to be saved or to be used in place of a trace."""

import dataclasses
import functools
import inspect
import logging
import os
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.options import Options
from ragged_compile.core.progress import Progress
from ragged_compile.core.remarks import Reason, Remark, first_line
from ragged_compile.frontend.graph import CompiledGraph
from ragged_compile.frontend.prospects import Prospects
from ragged_compile.frontend.saving.cache import Cache, key_for
from ragged_compile.frontend.saving.graphs import LoadedGraph, Stored

log = logging.getLogger("ragged_compile")


@dataclasses.dataclass
class _Compiled:
    """A frame that was compiled in this process, and its place in the cache."""

    frame: _compat.CompiledFrame
    seconds: float
    key: str | None
    label: str
    variants_cached: int | None = None

    @property
    def graph(self) -> CompiledGraph | None:
        """It is None if the frame has no graph, or if Dynamo has wrapped it, as it does for some tensor subclasses."""
        return getattr(inspect.unwrap(self.frame.graph), "__self__", None)

    def stored(self) -> Stored:
        if self.graph is None:
            raise _compat.Unportable("the graph breaks before its first op, or takes a tensor that overrides torch")
        return Stored.of(self.frame, self.graph, self.seconds)


class Store:
    """The frames and the options of one model."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.warmups: list[Any] = []  # Each describes a warm-up, so that `load` can repeat it.
        self.loaded: list[Stored] = []
        self.reports_changes = False  # It is set by a load from a file, whose user expects no compile.
        self.longest_compile = 0.0  # It is in seconds, and covers the frames that other processes compiled too.
        self.prospects = Prospects()
        self.progress: Progress | None = None  # Under `torch.compile`, it tells of a trace whose graph hasn't yet run.
        self._compiled: list[_Compiled] = []
        self._cached: dict[str, Stored] = {}  # These frames were found in the cache, in the files of these names.
        self._outgrown: set[str] = set()  # These files of the cache lacked a variant that a call needed.
        self._process, self._has_served = os.getpid(), False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Store":
        """Copies only the loaded frames. A copy of a model compiles the others for itself, or finds them cached."""
        clone = Store(self.options)
        clone.loaded = list(self.loaded)
        return clone

    @property
    def has_dropout(self) -> bool:
        return any(x.graph and x.graph.analysis and x.graph.analysis.has_dropout for x in self._compiled)

    def export(self) -> tuple[list[Stored], list[str]]:
        """Returns the frames that can be saved, and the reason why each other frame can't."""
        stored = [*self.loaded, *(each._replace(file="") for each in list(self._cached.values()))]
        causes = [] if _compat.features.SAVING.is_on else [str(_compat.features.SAVING)]
        for compiled in list(self._compiled):
            try:
                stored.append(compiled.stored())
            except _compat.Unportable as cause:
                causes.append(str(cause))
        return stored, causes

    def find_or_compile(self, miss: _compat.Miss, modules: Sequence[nn.Module], prepare: Callable[[], None]) -> Any:
        """Returns code for a frame: from the cache, or else from Dynamo, once `prepare` has run.

        `modules` are the ones that the frame runs.
        """
        key = None
        if cache := Cache.for_calls(self.options):
            key = key_for(_compat.digest_of_code(miss.code), modules, self.options)
            for stored in cache.frames(key, self._outgrown):
                if not isinstance(found := self._adopted(miss, stored), _compat.Mismatch):
                    self._cached[stored.file] = stored
                    cache.note_use(stored.file)
                    return found
        prepare()
        if not _compat.features.SAVING.is_on:
            return miss.compile()
        start = time.perf_counter()
        result, frame = miss.compile_and_record()
        self.longest_compile = max(self.longest_compile, seconds := time.perf_counter() - start)
        if frame:
            label = type(modules[0]).__name__ if modules else miss.code.co_qualname
            self._compiled.append(_Compiled(frame, seconds, key, label))
        return result

    def update_cache(self) -> None:
        """Writes each frame that is new, or that has built a variant since it was written."""
        for compiled in list(self._compiled):
            graph = compiled.graph
            if not (compiled.key and graph) or compiled.variants_cached == graph.variant_count:
                continue
            try:
                if cache := Cache.for_calls(self.options):
                    cache.add(compiled.key, compiled.stored().for_the_cache(graph), compiled.label)
            except Exception as error:  # For example, the graph breaks, or the disk is full.
                log.info("a graph of %s isn't cached (%s)", compiled.label, first_line(error))
            compiled.variants_cached = graph.variant_count

    def _outgrow(self, stored: Stored) -> None:
        """Drops a cached frame, so that the next call of its kind is traced and can have any variant."""
        self._outgrown.add(stored.file)
        self._cached.pop(stored.file, None)

    def _adopted(self, miss: _compat.Miss, stored: Stored) -> Any:
        """Returns the code of a saved frame if it fits this call, and else a `Mismatch`."""

        def make_graph() -> Any:
            may_trace = stored.file and not self.options.background
            on_lack = functools.partial(self._outgrow, stored) if may_trace else None
            return LoadedGraph(pickle.loads(stored.graph), self.options, on_lack).run

        outgrown, name = self._outgrown, stored.file
        try:
            found = miss.adopt(stored.frame, make_graph, lambda: name not in outgrown)
        except Exception as error:  # For example, one of the frame's classes may be gone.
            found = _compat.Mismatch(first_line(error), in_model=True)
        if isinstance(found, _compat.Mismatch):
            log.info("a saved graph doesn't fit this call: %s", found.detail)
        else:
            self.longest_compile = max(self.longest_compile, stored.seconds)
        return found

    def adopt(self, miss: _compat.Miss) -> Any:
        """Returns the code of a loaded frame that fits this call, or None if none does.

        If a frame was made for this very kind of call and still doesn't fit, the model has changed, which is reported.
        """
        # A forked worker exports the frames that it inherited, or a change of its thread count would have Dynamo trace
        # again.
        if self._process != os.getpid():
            self.loaded, self._compiled, self._cached, self._process = self.export()[0], [], {}, os.getpid()
        digest, stale, unfit = self.loaded and _compat.digest_of_code(miss.code), None, ""
        for stored in [each for each in self.loaded if each.frame.code == digest]:
            if not isinstance(found := self._adopted(miss, stored), _compat.Mismatch):
                self._has_served = True
                return found
            stale, unfit = stale or (found.detail if found.in_model else None), found.detail
        if stale and self.reports_changes:
            detail = f"the model isn't as it was saved, so it compiles again: {stale}"
            running.report(Remark(Reason.STALE_PROGRAM, detail))
        elif unfit and self.reports_changes and not (self._has_served or running.is_warming_up()):
            running.report(Remark(Reason.NOT_SAVED, f"no saved graph fits this call, so it compiles: {unfit}"))
        return None
