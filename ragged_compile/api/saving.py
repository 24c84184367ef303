"""`save` and `load`, which carry a model's compiled graphs to another process, so that it needn't trace again."""

import contextlib
import dataclasses
import logging
import os
import pickle
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ragged_compile import _compat
from ragged_compile.api import recipes
from ragged_compile.api.compile import compile
from ragged_compile.api.model_state import keeping_state, modules_of
from ragged_compile.api.warmup import warmup
from ragged_compile.core import availability, running
from ragged_compile.core.options import Options, parse_options
from ragged_compile.core.remarks import FallbackWarning, Reason, Remark, first_line
from ragged_compile.frontend.model import find
from ragged_compile.frontend.saving import archive, setting
from ragged_compile.frontend.saving.bundle import Bundle
from ragged_compile.integrations.libraries import targets_of
from ragged_compile.kernels.attention.dispatch import KERNEL_NAMES

log = logging.getLogger("ragged_compile")

Model = TypeVar("Model", bound=Callable[..., Any])


def _structure(model: Any) -> dict[str, str]:
    return setting.structure(targets_of(_compat.original_module(model)))


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Writes all that `model` has compiled so far to one file, without its weights. Call `warmup` first."""
    if not (compiled := find(model)):
        raise ValueError(
            f"save takes a model from ragged_compile.compile or load, which this {type(model).__name__} isn't"
        )
    availability.require(_compat.features.SAVING)
    store = compiled.store
    frames, causes = store.export()
    if not (frames or causes):
        raise ValueError(
            "this model has compiled nothing yet; call ragged_compile.warmup first, or ask explain why not"
        )
    manifest = {
        "options": {name: x for name, x in dataclasses.asdict(store.options).items() if name != "cache"},
        "software": setting.software(package for each in frames for package in each.packages),
        "machine": setting.machine(),
        "model": _structure(model),
        "graphs": len(frames),
        "left out": causes,
        "warmups": store.warmups,
    }
    archive.write(Path(path), manifest, pickle.dumps(Bundle.of(frames)))
    if causes:
        total = len(frames) + len(causes)
        detail = f"{len(causes)} of {total} graphs can't be saved, so load will trace them: {causes[0]}"
        warnings.warn(f"ragged_compile: [{Reason.NOT_SAVED.code}] {detail}", FallbackWarning, stacklevel=2)


def _why_stale(manifest: dict[str, Any], model: Any, options: Options) -> str | None:
    """Returns why a saved program doesn't fit this software, machine, model or options, or None if it fits."""
    if manifest["version"] != archive.VERSION:
        return f"its format is version {manifest['version']}, and this release reads version {archive.VERSION}"
    if not _compat.features.SAVING.is_on:
        return str(_compat.features.SAVING)
    if options.check:
        return "check needs the traced graphs"
    software, structure = setting.software(manifest["software"]), _structure(model)
    return (
        setting.first_difference(manifest["software"], software, software)
        or setting.first_difference(manifest["machine"], setting.machine(), manifest["machine"])
        or setting.first_difference(manifest["options"], options.for_programs, options.for_programs)
        or setting.first_difference(manifest["model"], structure, structure | manifest["model"])
    )


def _options_of(manifest: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Returns the saved options that this release accepts, overridden by those that are given.

    A given `mode` replaces the saved `cudagraphs`.
    """
    kept = {}
    for name, value in manifest.get("options", {}).items():
        with contextlib.suppress(TypeError, ValueError):
            parse_options({name: value}, None, KERNEL_NAMES)
            kept[name] = value
    return {name: value for name, value in kept.items() if name != "cudagraphs" or "mode" not in given} | given


def _warm_again(model: Any, warmups: Any) -> None:
    """Repeats the saved warm-ups on dummy inputs, to compile what the file couldn't supply."""
    for recipe in warmups:
        try:
            modes, args, kwargs = recipes.call_of(recipe)
            with modes.entered(), running.unrecorded(), keeping_state(modules_of(model)):
                warmup(model, *args, **kwargs)
        except Exception as error:  # The dummy values may not suit the model. The first real call will compile it.
            log.info("a saved warm-up couldn't be repeated (%s)", first_line(error))


def load(model: Model, path: str | os.PathLike[str], /, **options: Any) -> Model:
    """Compiles `model` as `compile` does, but starts from a saved program. Given options override the saved ones.

    A program holds code, so load only one that you trust. If it no longer fits, this warns and the model is compiled
    again.
    """
    manifest, bundle = archive.read(Path(path))
    compiled = compile(model, **_options_of(manifest, options))
    state = find(compiled)
    assert state
    store = state.store
    try:
        if not (cause := _why_stale(manifest, compiled, store.options)):
            pickle.loads(bundle).install(store)
            store.warmups, store.reports_changes = manifest["warmups"], True
    except Exception as error:
        cause = f"it can't be read ({first_line(error)})"
    if cause:
        remark = Remark(Reason.STALE_PROGRAM, f"{path} doesn't fit, so the model compiles again: {cause}")
        warnings.warn(f"ragged_compile: {remark}", FallbackWarning, stacklevel=2)
    if (cause or manifest["left out"]) and not store.options.background:
        _warm_again(compiled, list(manifest.get("warmups", ())))
    return compiled
