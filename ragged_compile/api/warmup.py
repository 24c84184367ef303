"""`warmup`, which compiles graphs and captures CUDA graphs before traffic arrives, from variations of one call."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.api.compile import stats
from ragged_compile.api.model_state import keeping_state, modules_of
from ragged_compile.api.recipes import recipe_of
from ragged_compile.core.random_state import RandomState
from ragged_compile.core.running import unrecorded, warming_up
from ragged_compile.frontend.model import find
from ragged_compile.integrations.libraries import usual_call

log = logging.getLogger("ragged_compile")

# Three tokens cover the prefill, a decode step on a cache of the prompt's length, and a later step.
_STEPS = 3
_LENGTH_SETTINGS = ("max_length", "min_length", "max_new_tokens", "min_new_tokens")


def _resized(example: Any, old: tuple[int, int], new: tuple[int, int], sliced: bool = False) -> Any:
    """Returns the example with its tensors repeated or cut from `old` to `new`, each (sequences, columns).

    It keeps the last columns if the batch is padded on the left, and else the first, so that the real tokens stay. With
    `sliced`, floating-point tensors come back as slices of wider ones.
    """

    def resize(tensor: Tensor) -> Tensor:
        if tensor.shape[:1] != old[:1]:
            return tensor
        has_columns = tensor.shape[1:2] == old[1:]
        tensor = torch.cat([tensor] * -(-new[0] // old[0]))[: new[0]]
        if has_columns:
            tensor = torch.cat([tensor] * -(-new[1] // old[1]), 1)
            tensor = tensor[:, -new[1] :] if is_left_padded else tensor[:, : new[1]]
        if sliced and has_columns and tensor.is_floating_point():
            return torch.cat([tensor, tensor], 1)[:, : new[1]]
        return tensor.new_empty(tensor.shape).copy_(tensor)

    mask = example[1].get("attention_mask")
    is_left_padded = isinstance(mask, Tensor) and mask.ndim == 2 and not mask[:, 0].all()
    return _compat.tree_map_only(Tensor, resize, example)


def _other_texts(args: Any, kwargs: Any) -> Iterator[Any]:
    """Yields variations of a call that takes texts: other numbers of texts, and single short ones."""
    texts = [args[0]] if isinstance(args[0], str) else list(args[0])
    for count in {1, 2, min(4, len(texts)), -(-len(texts) // 3)} - {len(texts)}:
        yield ((texts * 2)[:count], *args[1:]), kwargs
    if isinstance(texts[0], str):
        for words in (1, 8):
            yield ([" ".join(texts[0].split()[:words])], *args[1:]), kwargs


def _first_batch(leaves: list[Any]) -> Tensor | None:
    """Returns the first tensor with two or more axes, which are taken to be the sequences and the columns."""
    return next((leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim > 1), None)


def _are_plain(leaves: list[Any]) -> bool:
    """Returns whether the arguments hold no object, such as a cache, that each extra call could change."""
    return all(isinstance(leaf, Tensor | int | float | str | None) for leaf in leaves)


def _other_calls(example: Any) -> Iterator[Any]:
    """Yields the variations of the example for which Dynamo would compile again.

    It compiles separately for one sequence, for one column, and for floating-point inputs that are slices.
    """
    (args, kwargs), leaves = example, _compat.tree_leaves(example)
    if not _are_plain(leaves):
        return
    first = _first_batch(leaves)
    if first is None or not first.numel():
        if args and isinstance(args[0], list | tuple | str) and args[0]:
            yield from _other_texts(args, kwargs)
        return
    old = sequences, columns = first.shape[0], first.shape[1]
    has_floats = any(isinstance(x, Tensor) and x.is_floating_point() and x.shape[:2] == old for x in leaves)
    for sliced in (False, True) if has_floats else (False,):
        for new in ((max(sequences, 2), max(columns, 2)), (1, max(columns, 2)), (max(sequences, 2), 1), (1, 1)):
            if new != old or has_floats:
                yield _resized(example, old, new, sliced)


def _smaller_calls(example: Any) -> Iterator[Any]:
    """Yields ever smaller versions of an example on the CPU.

    These compile nothing, but kernels are checked and timed once for each class of sizes.
    """
    leaves = _compat.tree_leaves(example)
    first = _first_batch(leaves)
    if first is not None and first.is_cpu and _are_plain(leaves):
        old = sequences, columns = first.shape[0], first.shape[1]
        while sequences * columns > 16:
            sequences, columns = (-(-sequences // 3), columns) if sequences > 1 else (1, -(-columns // 3))
            yield _resized(example, old, (sequences, columns))


def _with_and_without_padding(example: Any) -> Iterator[Any]:
    """Yields the example under a mask that hides nothing, and under one with padding.

    `generate` drops a mask that hides nothing, so the two compile separately.
    """
    args, kwargs = example
    if not (isinstance(mask := kwargs.get("attention_mask"), Tensor) and mask.ndim == 2 and mask.shape[1] > 1):
        yield example
        return
    full, padded = torch.ones_like(mask), torch.ones_like(mask)
    padded[0, 0] = 0
    for own in (full, padded if mask.all() else mask):
        yield args, kwargs | {"attention_mask": own}


def _generating(model: Any, settings: Any) -> Callable[..., Any]:
    """Returns `model.generate` with these settings, cut to a few tokens unless the cache is static."""
    if not isinstance(settings, Mapping):
        raise TypeError(f"generate= takes a dict of the settings that traffic will use, not {settings!r}")
    if settings.get("cache_implementation") == "static":  # The cache's length is compiled in, so it must stay.
        return functools.partial(model.generate, **settings)
    kept = {name: value for name, value in settings.items() if name not in _LENGTH_SETTINGS}
    return functools.partial(model.generate, **kept, min_new_tokens=_STEPS, max_new_tokens=_STEPS)


def warmup(model: Any, /, *args: Any, **kwargs: Any) -> None:
    """Compiles a compiled model's graphs, and on CUDA captures every token bucket, from one example call.

    Call it under the autocast or inference mode that traffic will use. It calls the model several times, without
    gradients: on the example, and on the example resized. With `generate={...}`, it calls `model.generate` with
    those settings, for a few tokens.
    """
    stats(model)  # This raises if the model isn't compiled.
    recipe, compiled = recipe_of(args, kwargs), find(model)
    generates = "generate" in kwargs and hasattr(model, "generate")
    call = _generating(model, kwargs.pop("generate")) if generates else usual_call(model, args, kwargs)
    others = list(_other_calls((args, kwargs)))
    if generates:
        others = [each for other in ((args, kwargs), *others) for each in _with_and_without_padding(other)]
    with torch.no_grad(), warming_up(), RandomState(_compat.tree_leaves((args, kwargs))):
        call(*args, **kwargs)
        with keeping_state(modules_of(model)):
            for other in others:
                _try(call, *other)
            with unrecorded():
                for other in _smaller_calls((args, kwargs)):
                    _try(call, *other)
    if compiled and recipe and recipe not in compiled.store.warmups:
        compiled.store.warmups.append(recipe)


def _try(call: Callable[..., Any], args: Any, kwargs: Any) -> None:
    try:
        call(*args, **kwargs)
    except Exception as error:  # The shape was our guess, and this model may not accept it.
        log.info("warm-up skipped a resized example (%s: %s)", type(error).__name__, error)
