"""Replays a decode step, attention included, as one CUDA graph for each bucket of live sequences.

The graph holds no address of a cache or a plan. Its kernels find them in a table that is written before each replay, so
it serves every later `generate`, whatever the caches' lengths.
"""

import dataclasses
import functools
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile.kernels.attention.base import MAX_HEAD_DIM
from ragged_compile.kernels.attention.triton import split_keys
from ragged_compile.kernels.attention.triton.split_keys import UNIT, Addresses
from ragged_compile.kernels.triton_support import triton_refusal
from ragged_compile.ops.caches import pitch_of
from ragged_compile.ops.decode import step as decode_step
from ragged_compile.ops.decode.plan import DecodePlan
from ragged_compile.program import Kind
from ragged_compile.runtime.code import filled, op_of
from ragged_compile.runtime.cuda.capture import Recorder
from ragged_compile.runtime.cuda.strategies import Strategy, StretchCall
from ragged_compile.runtime.steps import BoundStep, summary_of


class _DecodeLayer(NamedTuple):
    """The slots and settings of one `decode_step.run`."""

    q: int
    new_keys: int | None
    new_values: int | None
    keys: int
    values: int
    plan: int
    scale: float
    kernel: str
    scores: dict[str, Any]


def _layer_of(step: BoundStep) -> _DecodeLayer:
    assert step.run
    operation = step.run.step.operation
    return _DecodeLayer._make([*filled(operation.args, step.inputs), dict(operation.kwargs)])


def _layers_of(call: StretchCall) -> list[_DecodeLayer]:
    """Returns the stretch's attention layers, or an empty list unless the split-key kernel serves all its mixers."""
    runs = [step for step in call.stretch.steps if step.run]
    if not all(step.run and op_of(step.run.step.operation) is decode_step.run for step in runs):
        return []
    layers = list(map(_layer_of, runs))
    for layer, step in zip(layers, runs, strict=True):
        out = call.stretch.program.specs.get(step.outputs[0])
        keys, values = call.values[layer.keys], call.values[layer.values]
        sizes = keys.shape[3], values.shape[3]
        if not out or "sinks" in layer.scores or triton_refusal(keys.device, keys.dtype):
            return []
        sizes_fit = all(size <= MAX_HEAD_DIM and size % UNIT == 0 for size in sizes)
        if not (sizes_fit and split_keys.takes_group(out.shape[1], keys.shape[1])):
            return []
    return layers


def _lies_in_rows(keys: Tensor, values: Tensor) -> bool:
    """Tells whether `cache_rows` can view both caches without a copy, with each row aligned to 16 bytes."""
    pitch = pitch_of(keys)
    for cache in keys, values:
        sequence, head, column, feature = cache.stride()
        has_pitch = feature == 1 and column != 0 and sequence == pitch * column
        is_aligned = head % UNIT == 0 and column % UNIT == 0 and cache.data_ptr() % 16 == 0
        if not (has_pitch and is_aligned):
            return False
    return True


class _AddressTable:
    """The table on the device in which the graph's kernels find each layer's `Addresses`."""

    def __init__(self, layers: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.rows = torch.zeros(layers, len(Addresses._fields), dtype=torch.int64, device=device)

    def load(self, *inputs: Any) -> tuple[()]:
        """Fills the table for one replay. `inputs` are each layer's keys, values and plan, in turn."""
        words, given, tails = array("q"), iter(inputs), dict[int, tuple[int, ...]]()
        plan: DecodePlan
        for keys, values, plan in zip(given, given, given, strict=True):
            (sequence, k_head, k_column, _), (_, v_head, v_column, _) = keys.stride(), values.stride()
            own = plan.of(keys, values, pitch := sequence // k_column)
            if id(own) not in tails:
                lo, hi, _, key_index = own.plan.addresses
                tails[id(own)] = lo, hi, key_index, plan.sequences.data_ptr(), plan.count, pitch, own.column
            of_keys = keys.data_ptr(), k_column // UNIT, k_head // UNIT
            of_values = values.data_ptr(), v_column // UNIT, v_head // UNIT
            words.extend(of_keys + of_values + tails[id(own)])
        on_host = torch.frombuffer(words, dtype=torch.int64).view(self.rows.shape)
        self.rows.copy_(on_host.pin_memory() if self.rows.is_cuda else on_host, non_blocking=True)
        return ()


class DecodeGraph(Strategy):
    """Replays a whole decode step as one graph, after a step that writes the table of addresses."""

    name = "decode"

    def refusal(self, call: StretchCall) -> str | None:
        if not call.may_capture_a_step:
            return "it is no decode step, or the options rule one graph out"
        if self not in call.stretch.notes:
            call.stretch.notes[self] = _layers_of(call)
        if not (layers := call.stretch.notes[self]):
            return "the split-key kernel doesn't serve a layer"
        values = call.values
        for layer in layers:
            sight, caches = values[layer.plan].sight, (values[layer.keys], values[layer.values])
            if sight.bias is not None:
                return "a mask adds a bias"
            if sight.score_limit:
                return "the scores are checked against a mask's fill"
            are_ours = layer.new_keys is not None and sight.column is None and caches[0].stride() == caches[1].stride()
            if not (are_ours or _lies_in_rows(*caches)):
                return "a cache is laid out otherwise"
        return super().refusal(call)

    def capture(self, recorder: Recorder, call: StretchCall) -> list[BoundStep]:
        layers: Sequence[_DecodeLayer] = call.stretch.notes[self]
        table = _AddressTable(len(layers), call.values[layers[0].keys].device)
        slots = tuple(slot for layer in layers for slot in (layer.keys, layer.values, layer.plan))
        load, steps, each = BoundStep(Kind.RUN, table.load, slots, ()), [], zip(layers, table.rows, strict=True)
        for step in call.stretch.steps:
            if step.run:
                layer, where = next(each)
                _, kv_heads, _, value_dim = call.values[layer.values].shape
                settings = where, kv_heads, value_dim, layer.scale, layer.scores.get("softcap", 0.0)
                inputs = tuple(slot for slot in layer[:3] if slot is not None)
                attend = functools.partial(split_keys.attend_indirectly, *settings)
                step = dataclasses.replace(step, function=attend, inputs=inputs, run=None)
            steps.append(step)
        return [recorder.run_uncaptured(load), recorder.whole(summary_of(steps), steps)]
