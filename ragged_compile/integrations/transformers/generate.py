"""Learns from transformers' `generate` what each call of the model may skip.

`generate` can vouch for two things: which sequences are still live, and that it alone holds the cache, which it reads
only under its mask. We read these from the local variables of its own loop. With any other loop, or one whose names
have changed, a step runs every sequence and copies the cache.
"""

import contextvars
import inspect
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.options import Options
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.core.stand_in import StandIn
from ragged_compile.core.stats import Ledger
from ragged_compile.integrations.accelerate import has_users_hook
from ragged_compile.integrations.callers import callers
from ragged_compile.integrations.transformers.caches import RoomyCache
from ragged_compile.integrations.transformers.static import PrefillRecord, can_prefill_again, take_static_drafts
from ragged_compile.kernels import cuda
from ragged_compile.ops.decode.rooms import StepOffer
from ragged_compile.partial.probe import can_hand_out_partials

_HOME, _PREFILL = "transformers.generation.utils", "_prefill"
_LOOPS = _PREFILL, "_sample", "_beam_search"
# The dropped mask is put back for prompts up to this long. Past that, it would slow a model down that doesn't pack.
_LONGEST_MASKED = 1024
_SHORTEST_PREFIX = 16  # It is also put back if two prompts share this many tokens.
_ONLY_PASSING_ON = "ragged_compile.", "torch.", "accelerate.hooks", "accelerate.utils.operations"
_KNOWN_HOMES = "transformers", "torch", "contextlib"  # The last two only decorate the library's methods.
_HARMLESS_THREADS = "tqdm.", "torch._inductor.", "ragged_compile."  # None of these touches a model.
_CACHE_NAMES = "cache", "past_key_values"


class Promises(NamedTuple):
    """What `generate` vouches for in one call of the model."""

    masks_its_caches: bool = False  # Nothing will read the padding of a cache that the call writes.
    step: StepOffer | None = None
    # If only the library's own code has run since the last step, this holds what that step's checks have found.
    held: dict[Any, Any] | None = None


def _are_the_librarys(items: Iterable[Any]) -> bool:
    """Returns whether all the items are transformers' own and unpatched, so that we know what they read."""
    return all(_compat.is_from(item, "transformers") and not _has_a_patched_call(item) for item in items)


def _has_a_patched_call(item: Any) -> bool:
    return inspect.isfunction(call := type(item).__call__) and not _compat.is_from(call, *_KNOWN_HOMES)


def _runs_known_code(helper: Any, names: Iterable[str]) -> bool:
    """Returns whether an object is the library's, holds no callback, and has none of the named methods patched."""
    own = getattr(helper, "__dict__", {}).values()
    if not _are_the_librarys([type(helper)]) or any(callable(x) and not isinstance(x, StandIn) for x in own):
        return False
    methods = [method for name in names if callable(method := getattr(type(helper), name, None))]
    return all(_compat.is_from(method, *_KNOWN_HOMES, "builtins") for method in methods)


def _has_users_method(model: Any) -> bool:
    """Tells whether a subclass or a patch has replaced a method that `generate` calls, and so sees each step."""
    names = vars(sys.modules[_HOME].GenerationMixin).keys() - {"generate", "get_compiled_call"} | {"_reorder_cache"}
    found = (getattr(model, name, None) for name in names if not name.startswith("__"))
    methods = (method.original if isinstance(method, StandIn) else method for method in found)
    return not all(_compat.is_from(method, *_KNOWN_HOMES, "peft") for method in methods if callable(method))


def _is_harmless(top: types.FrameType) -> bool:
    """A thread that has only `threading` on its stack, such as a timer, may be about to run anything."""
    homes = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(top)} - {"threading"}
    return bool(homes) and all(home.startswith(_HARMLESS_THREADS) for home in homes)


def _runs_alone() -> bool:
    """Tells whether no other thread could change the model. Only code that we don't know could start one that does."""
    known = {threading.get_ident(), *_compat.inductors_threads()}
    # This is a list because a generator would hold our own frame too, and that cycle would keep the cache alive.
    return all(map(_is_harmless, [top for thread, top in sys._current_frames().items() if thread not in known]))


def cache_in(arguments: Mapping[str, Any]) -> Any:
    return next((arguments[name] for name in _CACHE_NAMES if arguments.get(name) is not None), None)


def _calling_loop() -> tuple[types.FrameType | None, str | None]:
    """Returns the frame of `generate`'s loop, if any, and the name of the first function between that and us.

    Such a function may be a wrapper, or a logits processor that calls the model. Those that only pass a call on don't
    count.
    """
    between = None
    for home, frame in callers():
        if home == _HOME and frame.f_code.co_name in _LOOPS:
            return frame, between
        if not home.startswith(_ONLY_PASSING_ON):
            between = between or frame.f_code.co_qualname
    return None, between


def _live_sequences(loop: Mapping[str, Any], options: Options) -> Tensor | None:
    """Returns `generate`'s flags for the unfinished sequences, or None if every sequence must be computed.

    Without an end token, a finished sequence goes on generating.
    """
    may_drop = loop.get("has_eos_stopping_criteria") and options.pad_rows != "exact"
    return loop.get("unfinished_sequences") if may_drop else None


def _note_finished(live: Tensor | None, why: str) -> None:
    """Reports that finished sequences are still computed, and why, if there are any."""
    if live is not None and not live.all():
        running.report(Remark(Reason.FINISHED_KEPT, f"finished sequences are still computed, as {why}"))


class _Generation:
    """The state of one call of `generate`: who else can see its cache, and what we have done to that cache."""

    def __init__(self, model: Any, given: Mapping[str, Any]) -> None:
        self.model, self._has_users_cache = model, cache_in(given) is not None
        hooks = (hook for table in _compat.hook_tables(model.modules()) for hook in table.values())
        has_hook = not _are_the_librarys(hooks) or any(map(has_users_hook, model.modules()))
        self._is_hooked = has_hook or _has_users_method(model)
        self.afterwards: dict[Callable[[Ledger], None], Ledger] = {}
        self._cache: Any = None
        self._roomy: RoomyCache | None = None
        self._hands_out, self._masks_its_cache = True, False
        self._prefill: PrefillRecord | None = None
        self._loop: types.FrameType | None = None
        self._held: dict[Any, Any] | None = None
        self._obeys_its_mask = _are_the_librarys([type(getattr(model, "base_model", model))])

    def _note_owner(self, cache: Any, config: Any) -> None:
        """Notes whether the user can reach the cache, by having passed it in or by getting it back."""
        # A subclass's `generate` may pass in a cache that our wrapper didn't see.
        self._has_users_cache |= getattr(cache, "_is_user_defined", False)
        self._hands_out = self._has_users_cache or config.return_dict_in_generate

    def prefill(self, loop: Mapping[str, Any], options: Options, ledger: Ledger, kwargs: Mapping[str, Any]) -> bool:
        """Returns whether this prefill call may leave the padding out of a static cache.

        It may if only masked calls will read the cache, or if the padding can be computed later for a user who gets the
        cache back.
        """
        self._note_owner(cache := cache_in(kwargs), loop["generation_config"])
        is_own = options.pad_rows == "auto" and self._obeys_its_mask and not (self._has_users_cache or self._is_hooked)
        if is_own and self._hands_out and can_prefill_again(self.model, cache) and can_hand_out_partials():
            name = next(name for name in _CACHE_NAMES if kwargs.get(name) is cache)
            self._prefill = self._prefill or PrefillRecord(self.model, cache, name, ledger)
            self._prefill.add(kwargs)
        self._masks_its_cache = is_own and (not self._hands_out or self._prefill is not None)
        if self._masks_its_cache:
            take_static_drafts(cache)
        return self._masks_its_cache

    def _why_finished_rows_count(self, loop: Mapping[str, Any]) -> str | None:
        """Returns why the user could see the results of finished sequences, or None if nothing can."""
        if self._is_hooked:
            return "the model has a hook, or a method of your own that generate calls"
        if self._hands_out:
            return "generate hands out its cache or its scores"
        return None if _are_the_librarys(loop["logits_processor"]) else "a logits processor of your own sees them"

    def _live(self, loop: Mapping[str, Any], options: Options) -> Tensor | None:
        """Returns flags for the sequences that this step must compute, or None for all of them."""
        if (live := _live_sequences(loop, options)) is None:
            return None
        if not (why := self._why_finished_rows_count(loop)):
            return live
        if options.pad_rows == "zero":  # A sequence that has just finished still has a real token to cache.
            return live | (loop["input_ids"][:, -2:] != loop["pad_token_id"]).any(1)
        _note_finished(live, why)
        return None

    def step(self, loop: Mapping[str, Any], options: Options, kwargs: Mapping[str, Any]) -> StepOffer | None:
        """Returns the offer for one decode step: its live sequences and, where that is safe, the cache's rooms."""
        config, cache = loop["generation_config"], cache_in(kwargs)
        if cache is None:
            return None
        self._note_owner(cache, config)
        step = StepOffer(self._live(loop, options))
        if self._is_hooked:  # A hook may keep or change the cache's tensors.
            return step
        if self._has_users_cache and not _are_the_librarys([*loop["logits_processor"], *loop["stopping_criteria"]]):
            return step  # The user's processors or criteria may read or change the cache between two steps.
        if cache is not self._cache:
            self._leave_rooms()
            if self._masks_its_cache:
                take_static_drafts(cache)
            self._cache, self._roomy = cache, RoomyCache(cache, config.num_beams or 1, self._hands_out)
            # In a user's cache, beams may differ in their padding, which beam search then reorders.
            if self._obeys_its_mask and not (self._has_users_cache and (config.num_beams or 1) > 1):
                self._roomy.take_drafts(kwargs.get("attention_mask"))
            self._roomy = None if self._roomy.is_partial else self._roomy
        if self._roomy is None:
            return step
        is_one_graph = cuda.of(loop["input_ids"].device) and options.captures_whole_steps
        self._roomy.offer(step, kwargs.get("attention_mask"), not is_one_graph)
        return step

    def held_in(self, frame: types.FrameType, cache: Any) -> dict[Any, Any] | None:
        """Returns the checks that one run of a loop holds, or None if code between its steps may change the model."""
        if frame is not self._loop:  # Anything may have happened since another loop of the same `generate`.
            loop, names = frame.f_locals, (*frame.f_code.co_names, "__call__")
            helpers = [self.model, cache, loop.get("streamer"), *loop["logits_processor"], *loop["stopping_criteria"]]
            is_known = all(_runs_known_code(helper, names) for helper in helpers if helper is not None)
            self._loop, self._held = frame, {} if is_known and not self._is_hooked and _runs_alone() else None
        return self._held

    def _leave_rooms(self) -> None:
        if self._roomy:
            self._roomy.move_out()

    def end(self) -> None:
        """Leaves the cache fit for the user, once `generate` has returned or raised."""
        self._loop = None  # That frame leads back here, and the cycle would keep the cache alive.
        self._leave_rooms()
        if self._prefill:
            self._prefill.hand_out()


_running: contextvars.ContextVar[_Generation | None] = contextvars.ContextVar("ragged_generation", default=None)


def _generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    token = _running.set(generation := _Generation(model, kwargs))
    try:
        result = type(model).generate(model, *args, **kwargs)
    finally:
        _running.reset(token)
        generation.end()
    for function, ledger in generation.afterwards.items():
        after_generating(function, ledger)
    return result


def after_generating(function: Callable[[Ledger], None], ledger: Ledger) -> None:
    """Calls the function once the running `generate` has returned, or at once if none is running."""
    if generation := _running.get():
        generation.afterwards[function] = ledger
    else:
        function(ledger)


def watch_generate(model: Any) -> list[StandIn]:
    """Wraps the model's `generate`, so that `prepare_call` knows when it runs. Returns the stand-ins installed."""
    return StandIn.override(model, "generate", _generate) if hasattr(type(model), "generate") else []


def _with_the_dropped_mask(loop: Mapping[str, Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the prefill's keywords, with a mask of ones added on a CPU where that pays.

    `generate` drops a mask that hides nothing. But only a masked call runs on our kernels, and shares prefixes.
    """
    ids, config = kwargs.get("input_ids"), loop["generation_config"]
    if not (isinstance(ids, Tensor) and ids.is_cpu and ids.ndim == 2 and kwargs.get("attention_mask") is None):
        return kwargs
    is_whole = ids.shape[1] == getattr(config, "_mask_length", None) and config.cache_implementation is None
    # The cache may hold tokens already, as in prefix tuning.
    if not is_whole or ((cache := cache_in(kwargs)) is not None and cache.get_seq_length()):
        return kwargs
    # A mask could change the result. Without one, positions that start again begin a new document, and a model that
    # isn't the library's own may do anything.
    positions = kwargs.get("position_ids")
    if (positions is not None and (positions.diff(dim=-1) != 1).any()) or not _are_the_librarys([type(loop["self"])]):
        return kwargs
    if running.is_warming_up():  # A warm-up makes masked calls too, and must also compile the unmasked kind.
        return kwargs
    if ids.shape[1] > _LONGEST_MASKED and not begin_alike(ids):
        return kwargs
    return {**kwargs, "attention_mask": torch.ones(ids.shape, dtype=torch.int64, device=ids.device)}


def begin_alike(ids: Tensor) -> bool:
    """Tells whether two sequences share a prefix, which leaves work to skip even with no padding."""
    return ids.shape[1] >= _SHORTEST_PREFIX and len(ids[:, :_SHORTEST_PREFIX].unique(dim=0)) < len(ids)


def prepare_call(forward: Any, options: Options, ledger: Ledger, kwargs: dict[str, Any]) -> tuple[Any, Promises]:
    """Returns the keywords with which to call `forward`, and what `generate` vouches for if it is the caller."""
    if (generation := _running.get()) is None:
        return kwargs, Promises()
    frame, between = _calling_loop()
    # accelerate's `forward` is a `functools.partial`, whose first argument is the module.
    owner = getattr(forward, "__self__", None) or next(iter(getattr(forward, "args", ())), None)
    loop = frame.f_locals if frame else {}
    if not (frame and owner is generation.model is loop.get("self") and "generation_config" in loop):
        return kwargs, Promises()
    if between:
        _note_finished(_live_sequences(loop, options), f"{between} stands between generate and the model")
        return kwargs, Promises()
    if frame.f_code.co_name == _PREFILL:
        promises = Promises(masks_its_caches=generation.prefill(loop, options, ledger, kwargs))
        return _with_the_dropped_mask(loop, kwargs), promises
    is_known_loop = all(name in loop for name in ("logits_processor", "stopping_criteria", "input_ids"))
    if not is_known_loop:
        return kwargs, Promises()
    held = generation.held_in(frame, cache_in(kwargs))
    return kwargs, Promises(step=generation.step(loop, options, kwargs), held=held)
