"""The subcommands of `ragged-compile`, and their exit codes."""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import ragged_compile
from ragged_compile import _compat
from ragged_compile.api.compile import options_of
from ragged_compile.cli import UsageError, arguments, bench, models, texts
from ragged_compile.cli.workload import Loading, working_batches
from ragged_compile.core.remarks import UnavailableError, first_line
from ragged_compile.debug.diff import wants_color
from ragged_compile.debug.render_text import counted, printable
from ragged_compile.debug.report import Report
from ragged_compile.debug.verify import NothingToCompare, Verification
from ragged_compile.frontend.saving.cache import Cache
from ragged_compile.kernels import disk_cache

DONE, DIFFERS, MISTAKE, NOT_PACKED, CRASHED, INTERRUPTED = 0, 1, 2, 3, 4, 130


class _Reply(NamedTuple):
    """A subcommand's exit code and output."""

    code: int
    text: str
    data: Any  # This is printed instead of the text under `--json`.


def _tell(message: str) -> None:
    print(printable(message), file=sys.stderr)


def _device(name: str) -> torch.device:
    """Returns the named device, after checking that a tensor can be made there and read back."""
    try:
        return torch.ones(1, device=name).cpu().to(name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"can't use --device {name} ({first_line(error)})") from None


class _Setup:
    """The model, compile options and input batches that the flags name."""

    def __init__(self, flags: argparse.Namespace) -> None:
        if flags.column and not flags.texts:
            raise UsageError("--column needs --texts")
        found = texts.read(flags.texts, flags.column, _tell) if flags.texts else texts.samples()
        self.texts = found[: flags.limit]
        if flags.command in ("explain", "diff", "build"):  # These make only one call.
            self.texts = self.texts[: flags.batch_size]
        settings = _device(flags.device), getattr(torch, flags.dtype), flags.max_length, flags.trust_remote_code
        _tell(f"loading {flags.model}")
        self.workload = models.load(flags.model, Loading(*settings))
        given = {name: getattr(flags, name) for name in ("pad_rows", "compiler", "kernel") if getattr(flags, name)}
        self.options = dataclasses.asdict(options_of(self.workload.model)) | given | {"strict": False}
        if self.workload.tokenize:
            source = f"{len(self.texts)} of {counted(len(found), 'text')} from {flags.texts or 'the samples'}"
            _tell(f"running a {type(self.workload.model).__name__}, using {source}")
        elif flags.texts:
            raise UsageError("the factory gives its own inputs; return (model, tokenizer) to use --texts")
        self.batches = working_batches(self.workload, self.texts, flags.batch_size)

    def compiled(self) -> Any:
        return ragged_compile.compile(self.workload.model, **self.options)


def _load_report(path: str) -> Report:
    try:
        return Report.load(path)
    except OSError as error:
        raise UsageError(f"can't read the report {path}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(str(error)) from None


def _report(flags: argparse.Namespace) -> Report:
    """Loads the report if MODEL is a saved one, and else runs `explain` on the first batch."""
    if flags.model.endswith(".json"):
        report = _load_report(flags.model)
    else:
        job = _Setup(flags)
        for batch in _compat.progress(job.batches[:1], "tracing"):
            report = ragged_compile.explain(job.compiled(), *batch.args, **batch.kwargs)
    return report


def _status_of(report: Report) -> int:
    return DONE if report._record.padded_tokens else NOT_PACKED


def _require_writable(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise UsageError(f"can't write {path}: {'it is a folder' if path.is_dir() else 'no such folder'}")


def _explain(flags: argparse.Namespace) -> _Reply:
    if flags.html:
        _require_writable(flags.html)
    report = _report(flags)
    if flags.html:
        try:
            report.to_html(flags.html)
        except OSError as error:
            raise UsageError(f"can't write {flags.html}: {error.strerror}") from None
        _tell(f"wrote {flags.html}")
    return _Reply(_status_of(report), str(report), json.loads(report.to_json()))


def _diff(flags: argparse.Namespace) -> _Reply:
    color = flags.color and not flags.json
    if flags.newer:
        changes = _load_report(flags.model).compare(_load_report(flags.newer), color=color)
        return _Reply(DIFFERS if changes else DONE, changes or "The reports agree.", {"diff": changes})
    report = _report(flags)
    changes = report.diff(flags.before, flags.after, color=color)
    return _Reply(_status_of(report), changes or "No change.", {"diff": changes})


def _verify(flags: argparse.Namespace) -> _Reply:
    job, total = _Setup(flags), Verification()
    model = job.compiled()
    try:
        for batch in _compat.progress(job.batches, "verifying"):
            total += ragged_compile.verify(model, *batch.args, **batch.kwargs)
    except ragged_compile.MismatchError as mismatch:
        return _Reply(DIFFERS, str(mismatch), {"matches": False, "mismatch": str(mismatch)})
    return _Reply(DONE if total.packed else NOT_PACKED, str(total), {"matches": True, **dataclasses.asdict(total)})


def _bench(flags: argparse.Namespace) -> _Reply:
    job = _Setup(flags)
    plan = bench.Plan(flags.rounds, flags.torch_compile)
    result = bench.measure(job.workload, job.texts, flags.batch_size, job.options, plan)
    return _Reply(NOT_PACKED if result["real_token_share"] is None else DONE, printable(bench.render(result)), result)


def _build(flags: argparse.Namespace) -> _Reply:
    _require_writable(flags.output)
    job = _Setup(flags)
    job.options["freeze"] |= flags.freeze
    model = job.compiled()
    if flags.generate and not getattr(model, "can_generate", lambda: hasattr(model, "generate"))():
        raise UsageError(f"--generate needs a language model, and this is a {type(model).__name__}")
    for args, kwargs in _compat.progress(job.batches, "warming up"):
        if job.workload.tokenize:  # We add `logits_to_keep` when we tokenise, but real traffic won't pass it.
            kwargs = {name: value for name, value in kwargs.items() if name != "logits_to_keep"}
        if flags.generate:
            ragged_compile.warmup(model, *args, **kwargs, generate={})
        elif job.workload.takes_texts:
            ragged_compile.warmup(model, job.workload.takes_texts(job.texts))
        else:
            ragged_compile.warmup(model, *args, **kwargs)
    # The library calls its backbone with other arguments than a direct caller does, so the program gets both kinds.
    if (whole := models.in_its_library(os.path.expanduser(flags.model), job.workload)) and whole.takes_texts:
        ragged_compile.warmup(whole.model, whole.takes_texts(job.texts))
    try:
        ragged_compile.save(model, flags.output)
    except OSError as error:
        raise UsageError(f"can't write {flags.output}: {error.strerror or error}") from None
    stats, size = ragged_compile.stats(model), flags.output.stat().st_size
    text = printable(f"wrote {flags.output}: {counted(stats.graphs, 'graph')}, {size / 2**20:.1f} MiB")
    data = {"file": str(flags.output), "graphs": stats.graphs, "bytes": size}
    return _Reply(DONE if stats.packed_calls else NOT_PACKED, text, data)


def _cache(flags: argparse.Namespace) -> _Reply:
    cache = Cache.named(flags.folder or True) or Cache(disk_cache.folder())  # It may be off, and still hold files.
    entries, clears = cache.entries(), flags.action == "clear"
    total = f"{counted(len(entries), 'graph')}, {sum(each['bytes'] for each in entries) / 2**20:.1f} MiB"
    data = {"folder": str(cache.folder), "removed" if clears else "entries": entries}
    if clears:
        for each in entries:
            cache.remove(each["file"])
        if cache.files():
            raise UsageError(f"can't remove all the files in {cache.folder}")
        return _Reply(DONE, printable(f"removed {total}, from {cache.folder}"), data)
    lines = [f"{time.ctime(each['used'])}{each['bytes'] >> 10:8} KiB  {each['model']}" for each in entries]
    return _Reply(DONE, "\n".join(map(printable, [*lines, f"{total}, in {cache.folder}"])), data)


_COMMANDS = {"explain": _explain, "diff": _diff, "verify": _verify, "bench": _bench, "build": _build, "cache": _cache}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit code."""
    flags = arguments.parser().parse_args(argv)
    flags.color = wants_color()
    try:
        # A model's own prints go to stderr, so that stdout holds only the result.
        with torch.no_grad(), contextlib.redirect_stdout(sys.stderr):
            outcome = _COMMANDS[flags.command](flags)
    except (UsageError, UnavailableError, NothingToCompare) as error:
        _tell(f"ragged-compile: error: {error}")
        return MISTAKE
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception:  # Python would exit with status 1, which here means a mismatch.
        traceback.print_exc()
        return CRASHED
    result = json.dumps(outcome.data, indent=1) if flags.json else outcome.text
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(result.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # The reader has gone, as under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return outcome.code
