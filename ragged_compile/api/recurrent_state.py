"""`RecurrentState`: Gated DeltaNet for a server that holds packed tokens and keeps each request's state in a slot.

Error messages call a sequence of the batch a "row".
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ragged_compile.api.attention_state import planning_device, read_offsets
from ragged_compile.core import running
from ragged_compile.core.options import is_count
from ragged_compile.kernels import cuda
from ragged_compile.kernels.recurrent import causal_conv, dispatch
from ragged_compile.kernels.recurrent.delta_rule import Inputs
from ragged_compile.kernels.recurrent.plan import RecurrentPlan
from ragged_compile.ops import host_transfer

Numbers = Tensor | Sequence[int]
SPARE = -1  # The slot of a batch entry that belongs to no request.


@dataclasses.dataclass(frozen=True)
class BatchSplit:
    """How a batch divides into decodes and prefills.

    The decodes come first. From the first sequence that isn't a decode, every sequence with tokens is a prefill.
    """

    num_decodes: int
    num_prefills: int
    num_decode_tokens: int
    num_prefill_tokens: int
    has_initial_state: tuple[bool, ...] | None  # One flag per sequence, or None if there is no prefill.


class _Work(NamedTuple):
    """Vectors on the device, with one entry for each sequence that has work to do."""

    tokens: Tensor | None  # The row of the sequence's first token, or None if sequence i has just row i.
    slots: Tensor
    resumes: Tensor | None  # 0 if the sequence starts from zero, not from its slot's state. None if none does.
    live: Tensor | None  # 0 for an entry that only fills a CUDA graph's buffer and must change nothing.

    def take(self, x: Tensor) -> Tensor:
        return x[: len(self.slots)] if self.tokens is None else x.index_select(0, self.tokens)

    def put(self, out: Tensor, result: Tensor) -> None:
        if self.tokens is None:
            out[: len(result)] = result
        else:
            out.index_copy_(0, self.tokens, self.where_live(result, 0))

    def states(self, pool: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each sequence's stored state, and the state that it starts from.

        A new sequence's state is zeroed by a fill and not by a product, because its slot may hold a leftover NaN.
        """
        stored = pool.index_select(0, self.slots)
        if self.resumes is None:
            return stored, stored
        return stored, stored.masked_fill(_along_sequences(self.resumes == 0, stored), 0)

    def where_live(self, new: Tensor, old: Tensor | float) -> Tensor:
        return new if self.live is None else torch.where(_along_sequences(self.live != 0, new), new, old)


def _along_sequences(flags: Tensor, like: Tensor) -> Tensor:
    return flags.view(-1, *[1] * (like.ndim - 1))


def _per_sequence(name: str, given: Numbers, sequences: int, kind: type) -> list[int]:
    """Returns `given` as a list, after checking that it has one value of type `kind` for each sequence."""
    values = given.tolist() if isinstance(given, Tensor) else given
    if not (isinstance(values, Sequence) and all(type(value) is kind for value in values)):
        raise TypeError(f"{name} must be a vector or a list of {kind.__name__}s")
    if len(values) != sequences:
        raise ValueError(f"{name} has {len(values)} entries, but cu_seqlens describes {sequences} rows")
    return list(values)


def _split(lengths: list[int], history: list[int], flags: list[int]) -> BatchSplit:
    """Divides a batch at its first prefill: a sequence of several tokens, or a flagged one with no history."""
    is_prefill = [
        length > 1 or bool(length and flag and not past)
        for length, past, flag in zip(lengths, history, flags, strict=True)
    ]
    cut = is_prefill.index(True) if any(is_prefill) else len(lengths)
    resumes = tuple(past > 0 for past in history) if any(is_prefill) else None
    return BatchSplit(cut, sum(map(bool, lengths[cut:])), sum(lengths[:cut]), sum(lengths[cut:]), resumes)


class RecurrentState:
    """The convolution and the gated delta rule of Gated DeltaNet layers, on packed tokens.

    Call `plan` once per batch. Then call `conv` and `run` once per layer, each with that layer's pool of states.

    Given `max_segments`, a batch that has only decodes also works inside a CUDA graph, and one capture serves every
    such batch. An object holds one plan at a time, so give each thread its own. There is no backward.
    """

    def __init__(
        self, num_slots: int, *, device: torch.device | str | None = None, max_segments: int | None = None
    ) -> None:
        for name, count in (("num_slots", num_slots), ("max_segments", 1 if max_segments is None else max_segments)):
            if not is_count(count):
                raise ValueError(f"{name}={count!r} is not a positive integer")
        self._slots, self._max_segments = num_slots, max_segments
        # An empty tensor resolves "cuda" to a device with an index, which compares equal to the inputs' device.
        self._device = None if device is None else torch.empty(0, device=device).device
        self._buffer: Tensor | None = None  # The decodes' `_Work`, at a fixed address for CUDA graphs.
        self._tokens: int | None = None
        self._decodes: _Work | None = None
        self._prefills: tuple[_Work, RecurrentPlan] | None = None

    @torch.compiler.disable
    def plan(
        self, cu_seqlens: Numbers, slots: Numbers, seq_lens: Numbers, is_prefilling: Numbers | None = None
    ) -> BatchSplit:
        """Plans a batch, and returns how it divides into decodes and prefills.

        Sequence i has the tokens from `cu_seqlens[i]` up to `cu_seqlens[i + 1]`, and `seq_lens[i]` counts those and all
        its earlier tokens. A sequence with no earlier tokens starts from a zero state, whatever its slot holds. Slot -1
        marks a spare entry of the batch. If this raises, the previous plan still stands.
        """
        device = planning_device(self._device, cu_seqlens)
        offsets = read_offsets(cu_seqlens)
        sequences = len(offsets) - 1
        lengths = [end - start for start, end in itertools.pairwise(offsets)]
        slots = _per_sequence("slots", slots, sequences, int)
        totals = _per_sequence("seq_lens", seq_lens, sequences, int)
        flags = [0] * sequences
        if is_prefilling is not None:
            flags = _per_sequence("is_prefilling", is_prefilling, sequences, bool)
        history = [total - length for total, length in zip(totals, lengths, strict=True)]
        self._check_sequences(slots, history, lengths)

        working = [sequence for sequence in range(sequences) if lengths[sequence] and slots[sequence] != SPARE]
        # The sequences after the last working one are padding. An earlier spare one still takes up its tokens.
        used = max(working, default=-1) + 1
        split = _split(lengths[:used] + [0] * (sequences - used), history, flags)
        entries = {at: (offsets[at], slots[at], int(history[at] > 0), 1) for at in working}
        decodes = [entries[sequence] for sequence in working if sequence < split.num_decodes]
        prefills = [sequence for sequence in working if sequence >= split.num_decodes]
        self._device, self._tokens = device, offsets[-1]
        self._decodes = self._work(decodes) if decodes and (prefills or not self._max_segments) else None
        self._prefills = None
        if prefills:
            spans = [(offsets[sequence], lengths[sequence]) for sequence in prefills]
            plan = RecurrentPlan(*torch.tensor(spans, device="cpu").t())
            self._prefills = self._work([entries[sequence] for sequence in prefills]), plan
        if self._max_segments:
            self._load_buffer([] if prefills else decodes, self._max_segments)
        running.count("plans")
        return split

    def _check_sequences(self, slots: list[int], history: list[int], lengths: list[int]) -> None:
        if self._max_segments and len(slots) > self._max_segments:
            raise ValueError(f"the batch has {len(slots)} rows, over max_segments={self._max_segments}")
        users: dict[int, int] = {}
        for sequence, slot in enumerate(slots):
            if slot == SPARE:
                continue
            if not 0 <= slot < self._slots:
                raise ValueError(f"row {sequence} has slot {slot}, outside 0 to {self._slots - 1}; a spare row has -1")
            if users.setdefault(slot, sequence) != sequence:
                raise ValueError(f"rows {users[slot]} and {sequence} both have slot {slot}")
            if history[sequence] < 0:
                total = history[sequence] + lengths[sequence]
                raise ValueError(f"row {sequence} has {lengths[sequence]} tokens, more than its seq_lens of {total}")

    def _table(self, entries: Sequence[tuple[int, ...]]) -> Tensor:
        assert self._device
        return host_transfer.to_device(torch.tensor(entries, device="cpu").t().contiguous(), self._device)

    def _work(self, entries: Sequence[tuple[int, ...]]) -> _Work:
        (rows, _, resumes, _), table = zip(*entries, strict=True), self._table(entries)
        is_in_order = rows[-1] == len(rows) - 1
        return _Work(None if is_in_order else table[0], table[1], None if all(resumes) else table[2], None)

    def _load_buffer(self, decodes: Sequence[tuple[int, ...]], size: int) -> None:
        """Writes the decodes into the buffer that a CUDA graph reads, and fills it up to `size` entries.

        A graph can't skip entries, so the spare ones repeat a live one. If none is live, they write slot 0 back
        unchanged.
        """
        table = self._table([*decodes, *[decodes[0] if decodes else (0, 0, 0, 0)] * (size - len(decodes))])
        with torch.inference_mode(False):
            self._buffer = table.clone() if self._buffer is None else self._buffer.copy_(table)
        if self._prefills is None:
            self._decodes = _Work(*self._buffer)

    def _check(self, pool: Tensor, shape: tuple[int, ...], **tensors: Tensor) -> None:
        """Checks all the arguments against the plan, so that a bad call raises before any state is written."""
        if self._tokens is None or self._device is None:
            raise RuntimeError("there is no plan: call plan(cu_seqlens, slots, seq_lens) first")
        if pool.shape != (self._slots, *shape):
            raise ValueError(f"the states have shape {tuple(pool.shape)}, not {(self._slots, *shape)}")
        for name, tensor in (tensors | {"the states": pool}).items():
            if tensor.device != self._device:
                raise ValueError(f"{name} is on {tensor.device}, but the plan is on {self._device}; pass device=")
            if not tensor.is_floating_point():
                raise TypeError(f"{name} has dtype {tensor.dtype}, not a floating-point type")
            if tensor.requires_grad and torch.is_grad_enabled():
                raise RuntimeError(
                    f"{name} requires a gradient, and RecurrentState has no backward; use torch.no_grad()"
                )
        if (rows := len(next(iter(tensors.values())))) < self._tokens:
            raise ValueError(f"the plan is for {self._tokens} tokens, but there are {rows}")
        if (accelerator := cuda.of(self._device)) and accelerator.is_capturing():  # noqa: SIM102
            if self._prefills or not self._max_segments or rows < self._max_segments:
                raise RuntimeError(
                    "a capture needs max_segments, that many rows of tokens, and a plan of decodes alone"
                )

    @torch.compiler.disable
    def conv(
        self, x: Tensor, weight: Tensor, states: Tensor, bias: Tensor | None = None, activation: str | None = "silu"
    ) -> Tensor:
        """Computes the depthwise causal convolution of `x` [tokens, channels] with `weight` [channels, taps].

        `states` is [slots, channels, taps - 1 or more], with the latest input last. It is updated in place.
        """
        if activation not in ("silu", None):
            raise ValueError(f"activation={activation!r} is not one of 'silu', None")
        weight_fits = x.ndim == weight.ndim == 2 and len(weight) == x.shape[1]
        bias_fits = bias is None or bias.shape == x.shape[1:]
        if not (weight_fits and bias_fits):
            raise ValueError("x must be [tokens, channels], weight [channels, taps], and bias [channels]")
        width = max(states.shape[-1] if states.ndim else 0, weight.shape[1] - 1)
        self._check(states, (x.shape[1], width), x=x, weight=weight, **({} if bias is None else {"bias": bias}))
        out = torch.zeros_like(x)
        if self._prefills:
            work, plan = self._prefills
            _, history = work.states(states)
            out = causal_conv.ragged(x, weight, bias, history, bool(activation), plan)
            states.index_copy_(0, work.slots, causal_conv.history_after(x, history, plan))
        if self._decodes and len(x):
            work = self._decodes
            stored, history = work.states(states)
            own = work.take(x)
            result = causal_conv.step(own, weight, bias, history, bool(activation))
            work.put(out, result)
            shifted = torch.cat([history, own[..., None].to(states.dtype)], 2)[..., 1:]
            states.index_copy_(0, work.slots, work.where_live(shifted, stored))
        return out

    @torch.compiler.disable
    def run(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, *, normalize: bool = True
    ) -> Tensor:
        """Computes the gated delta rule. The result has v's shape, with zeros in rows that belong to no request.

        q, k and v are [tokens, heads, size], where q and k may have fewer heads. The log decay `g` and `beta` are
        [tokens, v's heads]. `states` is [slots, v's heads, key size, value size], and is updated in place.
        """
        operands_fit = q.ndim == v.ndim == 3 and q.shape == k.shape and len(q) == len(v)
        gates_fit = g.shape == beta.shape == v.shape[:2]
        if not (operands_fit and gates_fit) or not q.shape[1] or v.shape[1] % q.shape[1]:
            shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v, g, beta))
            raise ValueError(
                f"q, k and v must be [tokens, heads, size], and g and beta [tokens, v's heads], not {shapes}"
            )
        inputs = Inputs(q, k, v, g, beta)
        self._check(states, (v.shape[1], k.shape[2], v.shape[2]), **inputs._asdict())
        out = torch.zeros_like(v)
        if self._prefills:
            work, plan = self._prefills
            out, final = dispatch.delta(inputs, work.states(states)[1], normalize, plan)
            states.index_copy_(0, work.slots, final.to(states.dtype))
        if self._decodes and len(v):
            work = self._decodes
            stored, initial = work.states(states)
            result, final = dispatch.delta(Inputs(*map(work.take, inputs)), initial, normalize)
            work.put(out, result)
            states.index_copy_(0, work.slots, work.where_live(final.to(states.dtype), stored))
        return out
