"""Models from outside transformers: installed from their packages, built small, and called as their own docs show."""

import contextlib
import importlib
from typing import Any

from benchmarks.coverage.judge import Result, Subject, judge, perturbed
from benchmarks.coverage.outside import diffusion, sequences, speech, text, vision
from benchmarks.coverage.outside.calls import MODELS, Batch
from ragged_compile.core.remarks import first_line
from tests.support.models import keep_of

LISTS = text, speech, vision, diffusion, sequences  # importing them fills MODELS


def names() -> list[str]:
    return list(MODELS)


def preload() -> None:
    """The sweep's processes then inherit the slow imports."""
    for name in ("timm", "diffusers.models", "x_transformers", "torchaudio", "litgpt", "torchtune.modules"):
        with contextlib.suppress(ImportError):  # its models will say so
            importlib.import_module(name)


def measure(name: str) -> Result:
    listed = MODELS[name]
    try:
        model, call, inputs = listed.build()
    except Exception as error:
        return Result(name, listed.kind, "not built", note=first_line(error)[:120])
    perturbed(model)

    def run(**batch: Any) -> Any:
        return call(model, **batch)

    keeps = [keep_of(lengths, side=listed.side) for lengths in ((48, 8, 16), (12, 48, 12))]
    return judge(Subject(name, listed.kind, run, lambda keep: inputs(Batch(keep)), keeps, listed.is_subsampled))
