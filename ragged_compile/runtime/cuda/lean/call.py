"""Runs a whole call with its planning on the device.

    marks -> plan -> stage -> (read the count) -> replay -> finish

Everything up to the read is sized for the padded batch, so it is queued before the count is known.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.remarks import Reason, Remark, first_line
from ragged_compile.kernels.attention.plan import Plan
from ragged_compile.kernels.attention.triton.device_plan import DevicePlanner, Summary, can_plan
from ragged_compile.kernels.cuda import Replay
from ragged_compile.ops import host_transfer
from ragged_compile.ops.layout import Layout, Place
from ragged_compile.ops.select import Tally
from ragged_compile.program import Program
from ragged_compile.runtime.cuda.buckets import Buckets, narrow_size
from ragged_compile.runtime.cuda.capture import UncapturableKernel, checked_capture, settle_kernels
from ragged_compile.runtime.cuda.lean.edges import Edges
from ragged_compile.runtime.cuda.lean.fused import Unsuited
from ragged_compile.runtime.cuda.stretch import Stretch
from ragged_compile.runtime.steps import run_steps

# It takes the arguments, each row set's size and a segment count, and returns the slots as they are before the stretch.
PlanEagerly = Callable[[Sequence[Any], list[int], int], list[Any]]


class _Key(NamedTuple):
    """All that one lean graph is fixed to."""

    size: int
    segments: int
    indexed: tuple[bool, ...]  # For each mask, it says whether some packed token isn't a key.
    narrow: int  # This is the size of the narrow row set. With no such set, it is `size`.


class _LeanGraph(NamedTuple):
    """A captured stretch, and the tensors in which a replay leaves its results."""

    replay: Replay
    results: list[Tensor]


class _StagedBatch(NamedTuple):
    """A call that has been planned, and whose inputs have been gathered into the graph's buffers."""

    shape: tuple[int, int]
    room: int
    segments: int
    positions: Tensor
    kept: Sequence[Tensor]
    omitted: Sequence[Any]  # These are as `DeviceSelection.omitted` gives them.


class LeanCall:
    """The lean form of a program whose layers make one stretch."""

    def __init__(
        self, program: Program, stretch: Stretch, buckets: Buckets, compiler: str, plan_eagerly: PlanEagerly,
        work_per_token: int,
    ) -> None:  # fmt: skip
        self._program, self._stretch, self._gpu, self._buckets = program, stretch, stretch.gpu, buckets
        self._plan_eagerly, self._edges = plan_eagerly, Edges(program, stretch, compiler)
        masks, self._space = program.selector.masks, stretch.summary.row_set
        space = program.selector.spaces[self._space]
        self._narrow = stretch.row_sets[1] if len(stretch.row_sets) > 1 else None
        bands = [mask.band for mask in masks] + [(None, None)] * (self._narrow is not None)
        self._planner = DevicePlanner(self._gpu, space.device, bands, buckets.largest)
        with torch.inference_mode(False):
            self._buffers = self._edges.buffers(buckets.largest)
        self._may_index = tuple(mask.keys != space.packed for mask in masks)
        # Up to `_most_unread` tokens, computing the padding costs less than waiting to learn how much there is.
        must_read = any(mask.must_see_a_key.terms for mask in masks) or not work_per_token
        self._most_unread = 0 if must_read else self._gpu.work_of_a_read // work_per_token
        self._views = functools.cache(self._views_of)

    def _cut(self, slot: int, buffer: Tensor, size: int) -> Tensor:
        spec = self._program.specs[slot]
        return buffer if spec.token_dim is None else buffer[: spec.sizes(size)[0]]

    def _views_of(self, size: int) -> list[Tensor]:
        """Returns the row index, the narrowing and the input buffers, cut to this many rows."""
        buffers = (self._cut(*each, size) for each in zip(self._edges.staged, self._buffers, strict=True))
        return [self._planner.places[:size], self._planner.last_key_index[:size], *buffers]

    def _sizes(self, key: _Key) -> list[int]:
        return [key.narrow if at == self._narrow else key.size for at in range(len(self._program.selector.spaces))]

    def _key_for(self, summary: Summary, size: int, segments: int) -> _Key:
        indexed = tuple([keys != summary.tokens for keys in summary.keys[: len(self._may_index)]])
        narrow = size if self._narrow is None else narrow_size(summary.keys[-1], size, segments)
        return _Key(size, segments, indexed, narrow)

    def _omitted_rows(self, batch: _StagedBatch, is_about_to_wait: bool) -> list[tuple[Tensor, Layout]]:
        """Returns the rows that the outputs will lack. If the call waits anyway, their marks come along to the host."""
        given, found = iter(batch.omitted), []
        for kind in self._program.selector.boundary.kinds_omitted:
            marks = host_transfer.start_download(next(given)) if is_about_to_wait else next(given)
            found.append((marks, Layout(*[place and Place(place.dim, next(given)) for place in kind.layout])))
        return found

    def __call__(self, arguments: Sequence[Any]) -> tuple[tuple[Any, ...], Tally] | None:
        """Runs the call, or returns None if the host must plan it. Nothing of the caller's has then been written."""
        sizes, tensors = self._edges.sizes_of(arguments), self._edges.tensors_of(arguments)
        # The caller might overwrite a pinned tensor before its asynchronous copy is done.
        if any([tensors[at].is_pinned() for at in self._edges.on_host]):
            return None
        with self._gpu.turn():
            batch = self._begin(sizes, tensors)
            if batch is None:
                return None
            waits = not batch.shape[0] * batch.shape[1] <= batch.room <= self._most_unread
            omitted = self._omitted_rows(batch, waits) if batch.omitted else []
            tokens, key = None, _Key(batch.room, batch.segments, self._may_index, batch.room)
            if waits:
                tokens, _, is_blind = summary = self._planner.summary()
                if is_blind or not 0 < tokens <= batch.room:
                    return None
                key = self._key_for(summary, self._buckets.size_for(tokens), batch.segments)
            graph = self._graph(key, arguments)
            if graph is None:
                return None
            finish = self._edges.finish.for_sizes(*sizes, key.size, key.narrow)
            graph.replay()
            outputs = finish([*sizes, key.size, key.narrow, *tensors, batch.positions, *graph.results, *batch.kept])
        if call := running.active_call():
            call.counts["plans"] += len(key.indexed)
            call.counts["replays"] += 1
        return tuple(outputs), Tally(*batch.shape, tokens, self._sizes(key), omitted)

    def _begin(self, sizes: tuple[int, ...], tensors: Sequence[Tensor], cut_to: int = 0) -> _StagedBatch | None:
        """Plans the batch on the device and stages its inputs. Returns None if the batch is too large for that.

        A warm-up gives `cut_to`, which drops the tokens past that many, as `Selection.fit` does.
        """
        marks, positions, *omitted = self._edges.marks.for_sizes(*sizes)([*sizes, *tensors])
        _, sequences, columns = marks.shape
        segments = self._buckets.segments_for(sequences)
        if not (segments and can_plan(max(sequences, segments), 1) and can_plan(sequences, columns)):
            return None
        if cut_to:
            marks = marks * ((marks[0] & 1).flatten().cumsum(0) <= cut_to).view(sequences, columns)
        room = cut_to or self._buckets.size_for(min(sequences * columns, self._buckets.largest))
        try:
            self._planner.plan(marks, positions, room, segments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # For example, Triton may find no C compiler.
            cause = f"the planning kernel failed ({first_line(error)})"
            running.report(Remark(Reason.KERNEL_FAILED, f"{cause}, so calls are planned on the host"))
            raise Unsuited(cause) from error
        kept = self._edges.stage.for_sizes(*sizes, room)([*sizes, room, *tensors, *self._views(room)])
        return _StagedBatch((sequences, columns), room, segments, positions, kept, omitted)

    def _graph(self, key: _Key, arguments: Sequence[Any]) -> _LeanGraph | None:
        """Returns the graph for a key, or None if there is none.

        It is captured on first use, but not after a warm-up.
        """
        recordings = self._stretch.recordings_for(arguments)
        if recordings is None:
            return None
        found = recordings.get(key)
        if found is None and self._stretch.was_warmed(recordings):
            found = recordings.get(key._replace(indexed=self._may_index))
        elif found is None:
            self._stretch.make_room_for(key.size)
            found = recordings[key] = self._record(key, arguments)
        if isinstance(found, Remark):
            running.report(found)
            return None
        return found

    def _record(self, key: _Key, arguments: Sequence[Any]) -> _LeanGraph | Remark:
        """Captures a graph on the device's plan, and checks it against plain steps on the host's plan."""
        stretch, sizes = self._stretch, self._sizes(key)
        with running.uncounted():
            on_host = self._plan_eagerly(arguments, sizes, key.segments)
        values, plans = list(on_host), []
        for mask, indexed in enumerate(key.indexed):
            table, header = self._program.plans[f"plan_{mask}"]
            host_plan = Plan.of(on_host[table], on_host[header])
            values[table], values[header] = self._planner.as_static(mask, host_plan, indexed)
            plans.append(Plan.of(values[table], values[header]))
        for slot, buffer in zip(self._edges.staged, self._buffers, strict=True):
            values[slot] = self._cut(slot, buffer, sizes[stretch.row_set_of(slot)])

        def compute() -> list[Tensor]:
            own = list(values)
            run_steps(stretch.steps, own, sizes)
            return [own[slot].contiguous() for slot in stretch.summary.outputs]

        def capture() -> tuple[_LeanGraph, Sequence[Tensor]]:
            settle_kernels(compute, plans)
            replay, results = self._gpu.capture(compute)
            replay()
            running.count("captures")
            self._edges.result_types = [(result.shape[1:], result.dtype) for result in results]
            return _LeanGraph(replay, [_compat.borrow_memory(result) for result in results]), results

        if isinstance(graph := checked_capture("full", stretch, on_host, sizes, capture), UncapturableKernel):
            raise Unsuited(graph.detail)
        return graph

    def warm_up(self, arguments: Sequence[Any], size: int) -> bool:
        """Captures one bucket, for masks like this batch's and for any.

        Returns False if the host must plan the batch.
        """
        sizes = self._edges.sizes_of(arguments)
        if batch := self._begin(sizes, self._edges.tensors_of(arguments), cut_to=size):
            keys = [like_this := self._key_for(self._planner.summary(), size, batch.segments)]
            keys += [like_this._replace(indexed=self._may_index)]
            keys += [_Key(size, batch.segments, self._may_index, size)] * (size <= self._most_unread)
            for key in dict.fromkeys(keys):
                if self._graph(key, arguments):
                    self._edges.finish.for_sizes(*sizes, size, key.narrow)
        return batch is not None
