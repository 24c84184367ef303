"""Gives each text of a vision-language family an image, in whichever of the usual forms the family takes."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

Batches = Callable[[Tensor], dict[str, Any]]
_TOKEN_COUNTS = 4, 1, 5, 2, 6, 3  # that an image may become


def _forms(config: Any, names: Any, rows: int) -> Iterator[dict[str, Any]]:
    patch = getattr(config, "patch_size", 16)
    if "image_grid_thw" in names:
        side = 2 * getattr(config, "spatial_merge_size", 1)
        grid = torch.tensor([[1, side, side]] * rows)
        for features in ([3 * getattr(config, "temporal_patch_size", 1) * patch**2], [3, patch, patch]):
            yield {"pixel_values": torch.randn(rows * side**2, *features), "image_grid_thw": grid}
    size = getattr(config, "image_size", 2 * patch)
    size = [size] * 2 if isinstance(size, int) else list(size)
    sizes = {"image_sizes": torch.tensor([size] * rows)} if "image_sizes" in names else {}
    for leading, extra in itertools.product(([rows], [rows, 1]), (sizes, {})):
        yield {"pixel_values": torch.randn(*leading, 3, *size)} | extra


def _with_image(batches: Batches, image: dict[str, Any], model: Any, count: int, keep: Tensor) -> dict[str, Any]:
    """It follows each text's first token."""
    batch, place = batches(keep), keep.cumsum(1)
    marks = keep & (place > 1) & (place <= count + 1)
    batch["input_ids"] = batch["input_ids"].masked_fill(marks, model.config.image_token_id)
    types = {"mm_token_type_ids", "token_type_ids"}.intersection(inspect.signature(model.forward).parameters)
    return batch | image | dict.fromkeys(types, marks.long())


def added_to(batches: Batches, model: Any, keep: Tensor) -> Batches | None:
    """None if the model takes no image, or none of these forms."""
    names = inspect.signature(model.forward).parameters
    if "pixel_values" in names and hasattr(model.config, "image_token_id"):
        with contextlib.suppress(AttributeError, TypeError):  # its configuration has other names
            for image in _forms(model.config.vision_config, names, len(keep)):
                for count in _TOKEN_COUNTS:
                    with_image = functools.partial(_with_image, batches, image, model, count)
                    with contextlib.suppress(Exception):
                        model(**with_image(keep))
                        return with_image
    return None
