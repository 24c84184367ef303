"""Lets a transformers cache grow in place during one `generate`.

Each layer's keys and values move into a `Room`: memory with spare columns, so that a decode step adds its column
without copying the others.
"""

from typing import Any

import torch
from torch import Tensor

from ragged_compile.ops.decode.rooms import Room, StepOffer
from ragged_compile.ops.decode.shared_keys import Shared, find_shared
from ragged_compile.partial.memory import Draft
from ragged_compile.partial.tensor import Partial

_PLAIN = "DynamicLayer", "DynamicSlidingWindowLayer"
_GROWING = *_PLAIN, "LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"
_PARTS = "keys", "values"
_MOST_IDLE_STEPS = 2  # After this many steps in a row that grow no room, we stop offering rooms.


def _is_one_of(item: Any, *names: str) -> bool:
    """Returns whether `item` is exactly one of these cache classes. A subclass may do anything, so it doesn't count."""
    return type(item).__module__ == "transformers.cache_utils" and type(item).__name__ in names


def _grows(layer: Any) -> bool:
    """Returns whether this cache layer is of a kind that grows by a column each step, and holds keys and values."""
    if not _is_one_of(layer, *_GROWING):
        return False
    parts = (getattr(layer, name) for name in _PARTS)
    return all(type(x) in (Tensor, Partial) and x.ndim == 4 and x.numel() for x in parts)


def _hides(mask: Any, cache: Partial) -> bool:
    """Returns whether a decode step's mask, which ends with the new token, hides every column that the cache lacks."""
    if type(draft := cache.as_operand()) is not Draft:
        return True
    sequences, _, columns, _ = cache.shape
    if not (type(mask) is Tensor and mask.ndim == 2 and len(mask) == sequences and mask.shape[1] > columns):
        return False
    return not (draft.missing.any(3).any(1) & (mask[:, -columns - 1 : -1] != 0).cpu()).any()


class RoomyCache:
    """The rooms of one cache during one `generate`. With `is_handed_out`, the user gets the cache afterwards."""

    def __init__(self, cache: Any, beams: int, is_handed_out: bool) -> None:
        self._own = getattr(cache, "self_attention_cache", cache)
        is_known = _is_one_of(self._own, "DynamicCache", "Cache") and not getattr(self._own, "offloading", False)
        layers = self._own.layers if is_known else []
        self._parts = [(layer, name) for layer in layers if _grows(layer) for name in _PARTS]
        self._rooms: list[Room] = []
        self._shared: Shared | None = None
        self._beams, self._idle_steps = beams, 0
        self._last: StepOffer | None = None
        self._is_handed_out = is_handed_out
        # The prefill's partial tensors, by index in `_parts`, each with its layer's length when its draft was taken.
        self._prefilled: dict[int, tuple[Partial, int]] = {}

    def take_drafts(self, mask: Any) -> None:
        """Replaces each partial tensor in the cache with its draft, if the mask hides all the padding that they lack.

        One check is enough, because the masks of later steps only extend this one.
        """
        partial = {at: x for at, (layer, name) in enumerate(self._parts) if type(x := getattr(layer, name)) is Partial}
        # Tensors that lack the same columns need only one check.
        by_pattern = {x.memory.pattern_of(x.draft): x for x in partial.values() if not x.memory.is_whole}
        if not all(_hides(mask, x) for x in by_pattern.values()):
            return
        for at, x in partial.items():
            layer, name = self._parts[at]
            if self._is_handed_out:
                self._prefilled[at] = x, layer.get_seq_length()
            x.memory.clean()
            setattr(layer, name, x.unchecked)

    @property
    def is_partial(self) -> bool:
        """Whether the cache still holds a partial tensor."""
        return any(type(getattr(layer, name)) is Partial for layer, name in self._parts)

    def offer(self, step: StepOffer, mask: Any, may_share: bool) -> None:
        """Gives each layer room for one more column, and adds the rooms and any shared prefixes to `step`."""
        if self._last:
            self._idle_steps = 0 if self._last.grown else self._idle_steps + 1
        if not self._parts or self._idle_steps >= _MOST_IDLE_STEPS:
            return
        if not self._rooms:
            self._move_in(mask, may_share)
        for at, (layer, name) in enumerate(self._parts):
            room, cache = self._rooms[at], getattr(layer, name)
            if not room.takes_back(cache):
                room, self._shared = Room(cache), None
                self._rooms[at] = room
            if room.start:  # A sliding window has moved the columns, so the shared prefixes no longer hold.
                self._shared = None
            if room.is_full:
                room.enlarge()
            if cache is not room.cache:
                setattr(layer, name, room.cache)
            step.rooms[id(room.cache)] = room
        step.shared, self._last = self._shared, step

    def _move_in(self, mask: Any, may_share: bool) -> None:
        """Copies the cache into rooms, and finds the prefixes that sequences share.

        In a beam search, it also takes over `reorder_cache` if the beams of each prompt are equal so far.
        """
        for layer, name in self._parts:  # Each old tensor is freed before the next is copied.
            self._rooms.append(Room(getattr(layer, name)))
            setattr(layer, name, self._rooms[-1].cache)
        caches = [room.cache for room in self._rooms]
        sequences, _, columns, _ = caches[0].shape
        if (
            may_share
            and sequences > 1
            and all((len(cache), cache.shape[2]) == (sequences, columns) for cache in caches)
        ):
            has_mask = isinstance(mask, Tensor) and mask.shape == (sequences, columns + 1)
            starts = (mask != 0).byte().argmax(1).tolist() if has_mask else [0] * sequences
            self._shared = find_shared(caches, starts)
        if self._beams > 1 and "reorder_cache" not in vars(self._own):
            by_prompt = (cache.unflatten(0, (-1, self._beams)) for cache in caches)
            beams_agree = ((x == x[:, :1]).all().to(caches[0].device) for x in by_prompt)
            if sequences % self._beams == 0 and torch.stack(list(beams_agree)).all():
                for room in self._rooms:
                    room.alike = room.end
                self._own.reorder_cache = self._reorder

    def _reorder(self, sources: Tensor) -> None:
        """Reorders the cache for beam search, copying only the columns after the prompt where it can.

        The library would copy the whole cache at each step, but the beams of a prompt differ only after that prompt.
        """
        prompts = torch.arange(len(sources), device=sources.device) // self._beams
        rooms = {(id(layer), name): room for (layer, name), room in zip(self._parts, self._rooms, strict=True)}
        keeps_prompts = torch.equal(sources // self._beams, prompts)
        for layer in self._own.layers:
            names = _PARTS if keeps_prompts and _is_one_of(layer, *_PLAIN) else ()
            own = {name: rooms.get((id(layer), name)) for name in names}
            held = [room for name, room in own.items() if room and room.takes_back(getattr(layer, name))]
            if len(held) < len(_PARTS):
                layer.reorder_cache(sources)
                continue
            for room in held:
                room.reorder(sources)

    def move_out(self) -> None:
        """Gives the cache its own `reorder_cache` back and, if the user will get it, tensors that are in no room.

        The columns that came from a partial tensor are taken from it again, so that their padding can still be computed
        if something reads it.
        """
        if vars(self._own).get("reorder_cache") == self._reorder:
            del self._own.reorder_cache
        self._last = None
        for at, (layer, name) in enumerate(self._parts if self._is_handed_out else ()):
            cache = getattr(layer, name)
            is_in_room = bool(self._rooms) and self._rooms.pop(0).takes_back(cache)
            prefilled, length = self._prefilled.pop(at, (None, 0))
            if prefilled is not None and (left := cache.shape[2] - (layer.get_seq_length() - length)) > 0:
                setattr(layer, name, torch.cat([prefilled[:, :, -left:], cache[:, :, left:]], 2))
            elif is_in_room:
                setattr(layer, name, cache.clone(memory_format=torch.contiguous_format))
