"""`warmup`: compiles and captures ahead of traffic."""

import functools
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.api.compile import stats
from ragged_compile.core.stats import warming_up
from ragged_compile.integrations.libraries import usual_call

log = logging.getLogger("ragged_compile")


def _other_shapes(example: Any) -> Iterator[Any]:
    """Dynamo compiles apart for one sequence and for one column. These are the example, resized to the other cases."""
    leaves = _compat.tree_leaves(example)
    if not all(isinstance(leaf, Tensor | int | float | str | None) for leaf in leaves):
        return  # such as a cache, which each extra call would change
    first = next((leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim > 1), None)
    if first is None:
        args, kwargs = example
        if args and isinstance(args[0], list) and args[0]:  # texts
            yield (args[0][:1] * (1 if args[0][1:] else 2), *args[1:]), kwargs
        return
    rows, columns = first.shape[:2]

    def resized(one_row: bool, one_column: bool, tensor: Tensor) -> Tensor:
        if tensor.shape[:1] != (rows,):
            return tensor
        if one_column and tensor.shape[1:2] == (columns,):
            tensor = tensor[:, :1]
        if one_row or rows == 1:
            tensor = torch.cat([tensor[:1]] * (1 if one_row else 2))
        return tensor.clone(memory_format=torch.contiguous_format)

    for case in ((False, False), (True, False), (False, True), (True, True)):
        if case != (rows == 1, columns == 1) and (case[1] or columns > 1):
            yield _compat.tree_map_only(Tensor, functools.partial(resized, *case), example)


def warmup(model: Any, /, *args: Any, **kwargs: Any) -> None:
    """Compiles a compiled model's graphs, and on CUDA captures every token bucket, from one example call.

    Call it under the autocast or inference mode that traffic will use. It calls the model a few times,
    without gradients: on the example, and on the example cut to one sequence and to one column.
    """
    stats(model)  # raises if the model isn't compiled
    model = usual_call(model, args, kwargs)
    with torch.no_grad(), warming_up():
        model(*args, **kwargs)
        for other_args, other_kwargs in _other_shapes((args, kwargs)):
            try:
                model(*other_args, **other_kwargs)
            except Exception as error:  # the shape was our guess, and this model doesn't take it
                log.info("warm-up skipped a resized example (%s: %s)", type(error).__name__, error)
