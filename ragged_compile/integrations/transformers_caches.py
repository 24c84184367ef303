"""Keeps a transformers cache's layers in rooms for the length of one `generate`."""

from typing import Any

import torch
from torch import Tensor

from ragged_compile.ops.rooms import Room, StepOffer
from ragged_compile.ops.shared_keys import Shared, find_shared

_PLAIN = "DynamicLayer", "DynamicSlidingWindowLayer"
_GROWING = *_PLAIN, "LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"
_PARTS = "keys", "values"
_MOST_IDLE_STEPS = 2  # after which the graph is taken to have no use for rooms


def _is_one_of(item: Any, *names: str) -> bool:
    """A subclass may do anything."""
    return type(item).__module__ == "transformers.cache_utils" and type(item).__name__ in names


def _grows(layer: Any) -> bool:
    parts = (getattr(layer, name) for name in _PARTS)
    return _is_one_of(layer, *_GROWING) and all(type(x) is Tensor and x.ndim == 4 and x.numel() for x in parts)


class RoomyCache:
    def __init__(self, cache: Any, beams: int) -> None:
        self._own = getattr(cache, "self_attention_cache", cache)
        is_known = _is_one_of(self._own, "DynamicCache", "Cache") and not getattr(self._own, "offloading", False)
        self._parts = (
            [(layer, name) for layer in self._own.layers if _grows(layer) for name in _PARTS] if is_known else []
        )
        self._rooms: list[Room] = []
        self._shared: Shared | None = None
        self._beams, self._idle_steps = beams, 0
        self._last: StepOffer | None = None

    def offer(self, step: StepOffer, mask: Any, may_share: bool) -> None:
        """Gives each layer room for one more column."""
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
            if room.start:  # the columns have moved
                self._shared = None
            if room.is_full:
                room.enlarge()
            if cache is not room.cache:
                setattr(layer, name, room.cache)
            step.rooms[id(room.cache)] = room
        step.shared, self._last = self._shared, step

    def _move_in(self, mask: Any, may_share: bool) -> None:
        for layer, name in self._parts:  # one at a time, so that each old one is freed
            self._rooms.append(Room(getattr(layer, name)))
            setattr(layer, name, self._rooms[-1].cache)
        caches = [room.cache for room in self._rooms]
        rows, _, columns, _ = caches[0].shape
        if may_share and rows > 1 and all((len(cache), cache.shape[2]) == (rows, columns) for cache in caches):
            has_mask = isinstance(mask, Tensor) and mask.shape == (rows, columns + 1)
            self._shared = find_shared(caches, (mask != 0).byte().argmax(1).tolist() if has_mask else [0] * rows)
        if self._beams > 1 and "reorder_cache" not in vars(self._own):
            by_prompt = (cache.unflatten(0, (-1, self._beams)) for cache in caches)
            if (
                rows % self._beams == 0
                and torch.stack([(x == x[:, :1]).all().to(caches[0].device) for x in by_prompt]).all()
            ):
                for room in self._rooms:
                    room.alike = room.end
                self._own.reorder_cache = self._reorder

    def _reorder(self, sources: Tensor) -> None:
        """Beam search would copy the whole cache at each step. The beams of a prompt differ only after it."""
        prompts = torch.arange(len(sources), device=sources.device) // self._beams
        rooms = {(id(layer), name): room for (layer, name), room in zip(self._parts, self._rooms, strict=True)}
        keeps_prompts = torch.equal(sources // self._beams, prompts)
        for layer in self._own.layers:
            own = (
                [rooms.get((id(layer), name)) for name in _PARTS]
                if keeps_prompts and _is_one_of(layer, *_PLAIN)
                else [None]
            )
            held = [
                room for room, name in zip(own, _PARTS, strict=False) if room and room.takes_back(getattr(layer, name))
            ]
            if len(held) < len(_PARTS):
                layer.reorder_cache(sources)
                continue
            for room in held:
                room.reorder(sources)

    def move_out(self, is_handed_out: bool) -> None:
        if vars(self._own).get("reorder_cache") == self._reorder:
            del self._own.reorder_cache
        self._last = None
        for layer, name in self._parts if is_handed_out else ():
            if self._rooms and self._rooms.pop(0).takes_back(cache := getattr(layer, name)):
                setattr(layer, name, cache.clone(memory_format=torch.contiguous_format))
